import numpy as np
import pytest
from numpy.testing import assert_allclose

import mortise
from tests.harness import SIMD, open_session, seeded, text_model

MASKED = text_model(
    """(int64[batch, length] ids, float[batch, length] mask) => (y) {
        rows = Gather(table, ids)  weights = Unsqueeze(mask, last)  y = Mul(rows, weights) }""",
    table=seeded(9, 20),
    last=[2],
)

DECODER = text_model(
    """(float[batch, past, 4] cache, float[batch, new, 4] x, float[batch, "past + new", 1] mask)
        => (y) { all = Concat<axis = 1>(cache, x)  y = Mul(all, mask) }"""
)


def compilations_for(session, **feeds):
    before = session.get_compile_counts()["compilations"]
    session.run(None, feeds)
    return session.get_compile_counts()["compilations"] - before


def test_later_sizes_compile_nothing(provider):
    session = open_session(provider, MASKED)
    session.warm_up()
    for shape in [(1, 1), (1, 7), (5, 5), (3, 200)]:
        assert not compilations_for(session, ids=np.ones(shape, int), mask=seeded(*shape))
    (y,) = session.run(None, {"ids": np.array([[3]]), "mask": np.float32([[2]])})
    assert_allclose(y[0, 0], 2 * seeded(9, 20)[3])


@pytest.mark.parametrize("empty", [{"past": 0}, {"cache": (3, 0, 4)}, {"cache": seeded(2, 0, 4)}])
def test_each_example_prepares_a_variant(empty):
    session = open_session(SIMD, DECODER)
    session.warm_up(empty, {})
    for past, new in [(0, 9), (9, 1), (10, 1)]:
        cache, x, mask = seeded(1, past, 4), seeded(1, new, 4), seeded(1, past + new, 1)
        assert not compilations_for(session, cache=cache, x=x, mask=mask)


@pytest.mark.parametrize("example", [{"size": 3}, {"batch": -1}, {"ids": 4}, {"ids": (2, 0.5)}])
def test_a_wrong_example_is_told_what_it_may_have(example):
    with pytest.raises(mortise.InvalidArgument, match=r"\['ids', 'mask'\].*\['batch', 'length'\]"):
        open_session(SIMD, MASKED).warm_up(example)


def test_an_error_names_the_inputs_that_were_made_up():
    session = open_session(SIMD, text_model("(float[n] x) => (y) { y = Reshape(x, to) }", to=[7]))
    with pytest.raises(mortise.InvalidArgument, match=r"reshape.*\{'x': \[64\]\} was made up"):
        session.warm_up()
    session.warm_up({"n": 7})


def test_an_example_may_hold_any_value_that_a_run_takes():
    model = text_model(
        """(seq(float[n]) items, optional(float[1]) extra, bool on, float[1] k) => (y, has, off) {
            all = ConcatFromSequence<axis = 0>(items)  y = Mul(all, k)
            has = OptionalHasElement(extra)  off = Not(on) }""",
        k=np.float32([2]),
    )
    session = mortise.InferenceSession(model.SerializeToString())
    x = np.ones(3, np.float32)
    session.warm_up({"items": [x, x], "extra": None, "on": np.bool_(False), "k": x[:1]})
    assert session.get_compile_counts()["compilations"]
