import numpy as np

from tests.harness import SIMD, check, node_case, open_session, text_model
from tests.ops.checking import refused

COUNT = 20_000
ERROR = 5 / COUNT**0.5
"""Five standard errors, for a variate whose deviation is 1."""


def test_each_operator_draws_from_its_distribution(provider):
    model = text_model(
        f"""(float[n] p, float[1, 3] logits) => (uniform, normal, coin, choice) {{
            uniform = RandomUniformLike<low = -1.0, high = 3.0, seed = 1.0>(p)
            normal = RandomNormalLike<mean = 2.0, scale = 0.5, seed = 2.0>(p)
            coin = Bernoulli<seed = 3.0>(p)
            choice = Multinomial<sample_size = {COUNT}, seed = 4.0>(logits)
        }}"""
    )
    shares = np.array([[0.2, 0.5, 0.3]], np.float32)
    feeds = {"p": np.full(COUNT, 0.25, np.float32), "logits": np.log(shares) + 90}
    uniform, normal, coin, choice = open_session(provider, model).run(None, feeds)
    assert -1 <= uniform.min() < uniform.max() < 3
    np.testing.assert_allclose(np.histogram(uniform, 4, (-1, 3))[0] / COUNT, 0.25, 0, ERROR / 2)
    np.testing.assert_allclose([normal.mean(), normal.std()], [2, 0.5], 0, ERROR / 2)
    assert abs(np.corrcoef(uniform[1:], uniform[:-1])[0, 1]) < ERROR
    assert abs(coin.mean() - 0.25) < ERROR / 2
    np.testing.assert_allclose(np.bincount(choice[0]) / COUNT, shares[0], 0, ERROR / 2)


def test_a_seed_repeats_between_sessions_but_not_between_runs(provider):
    model = text_model(
        """() => (seeded, free) {
            seeded = RandomUniform<shape = [8], seed = 5.0>()
            free = RandomUniform<shape = [8]>()
        }"""
    )
    one, other = (open_session(provider, model) for _ in range(2))
    first, second, again = one.run(None, {}), one.run(None, {}), other.run(None, {})
    np.testing.assert_array_equal(first[0], again[0])
    assert not np.array_equal(first[0], second[0])
    assert not np.array_equal(first[1], again[1])


def test_dropout_drops_only_in_training(provider):
    model = text_model(
        "(float[n] x, bool training) => (y, kept) { y, kept = Dropout<seed = 1>(x, r, training) }",
        r=np.float32(0.75),
    )
    session, x = open_session(provider, model), np.arange(COUNT, dtype=np.float32)
    y, kept = session.run(None, {"x": x, "training": np.array(True)})
    assert abs(kept.mean() - 0.25) < ERROR / 2
    np.testing.assert_array_equal(y, 4 * x * kept)
    y, kept = session.run(None, {"x": x, "training": np.array(False)})
    assert kept.all()
    np.testing.assert_array_equal(y, x)


def test_dropout_refuses_to_drop_everything():
    refused(node_case("Dropout", np.float32([1, 2]), np.float32(1), True), "below 1")


def test_the_mask_of_an_old_dropout_is_that_of_onnxruntime():
    for opset in (7, 10, 12):
        check(SIMD, node_case("Dropout", np.float32([1, 2]), outputs=2, opset=opset))
