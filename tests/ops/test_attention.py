import numpy as np
import pytest

import mortise
from tests.harness import SIMD, check, node_case, open_session, run, seeded
from tests.ops.checking import check_each, refused


def attention(q, k, v, visible):
    k, v = (x.repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))
    powers = np.exp(q @ k.swapaxes(2, 3) / q.shape[3] ** 0.5) * visible
    return powers / np.maximum(powers.sum(3, keepdims=True), 1e-30) @ v


def test_one_session_serves_a_growing_cache_with_shared_heads(provider):
    def inputs(new, old):
        q, k, v = seeded(2, 4, new, 8), seeded(2, 2, new, 8), seeded(2, 2, new, 5)
        return q, k, v, None, seeded(2, 2, old, 8, seed=1), seeded(2, 2, old, 5, seed=1)

    def case(new, old):
        return node_case("Attention", *inputs(new, old), outputs=3, is_causal=1, opset=24)

    session = open_session(provider, case(1, 1).model)
    for new, old in [(3, 7), (1, 10), (19, 33)]:
        q, k, v, _, past_k, past_v = inputs(new, old)
        k, v = np.concatenate([past_k, k], 2), np.concatenate([past_v, v], 2)
        y, *present = session.run(None, case(new, old).feeds)
        np.testing.assert_allclose(y, attention(q, k, v, np.tri(new, old + new, old)), atol=1e-5)
        np.testing.assert_array_equal(present[0], k)


def test_a_query_that_sees_no_key_gets_zeros(provider):
    q, k, v = (seeded(1, 2, 3, 4, seed=n) for n in range(3))
    mask = np.tri(3, k=-1, dtype=bool)
    check(provider, node_case("Attention", q, k, v, mask, opset=23), attention(q, k, v, mask))


@pytest.mark.parametrize(("opset", "dtype"), [(24, np.float32), (25, np.float32), (24, np.float64)])
def test_where_onnxruntime_changes_its_mind_between_opsets_and_types(opset, dtype):
    given = seeded(1, 2, 1, 4), seeded(1, 2, 3, 4), seeded(1, 2, 3, 4, seed=1)
    q, k, v = (x.astype(dtype) for x in given)
    lowest = np.full((1, 3), np.finfo(dtype).min)
    check_each(
        SIMD,
        node_case("Attention", q, k, v, lowest, opset=opset),
        node_case("Attention", q, k, v, None, v, k, outputs=3, is_causal=1, opset=opset),
    )


@pytest.mark.parametrize("length", [-1, 4])
def test_a_used_length_has_to_fit_the_keys(length):
    x = seeded(1, 2, 3, 4)
    refused(node_case("Attention", x, x, x, None, None, None, [length], opset=24), "nonpad_kv")


def test_a_negative_rotary_position_is_an_error():
    table = seeded(5, 2)
    case = node_case("RotaryEmbedding", seeded(1, 1, 2, 4), table, table, [[0, -1]], opset=23)
    refused(case, "out of range")


def test_heads_that_cannot_be_shared_are_refused(provider):
    case = node_case("Attention", seeded(1, 3, 2, 4), *[seeded(1, 2, 2, 4)] * 2, opset=23)
    with pytest.raises(mortise.InvalidArgument, match="3 heads cannot share 2"):
        run(provider, case)


def test_a_position_beyond_the_rotary_table_is_an_error(provider):
    table = seeded(5, 2)
    case = node_case("RotaryEmbedding", seeded(1, 1, 2, 4), table, table, [[0, 5]], opset=23)
    with pytest.raises(mortise.InvalidArgument, match=r"RotaryEmbedding 'node'.*out of range"):
        run(provider, case)


def test_linear_attention_follows_its_recurrence_for_any_number_of_tokens(provider):
    def case(tokens):
        q, k, v = (seeded(2, tokens, n, seed=n) / 2 for n in (4 * 3, 2 * 3, 2 * 19))
        inputs = q, k, v, seeded(2, 2, 3, 19), -abs(seeded(2, tokens, 6)), seeded(2, tokens, 1) / 2
        return node_case(
            "LinearAttention", *inputs, q_num_heads=4, kv_num_heads=2, outputs=2, opset=29
        )

    session = open_session(provider, case(5).model)
    for tokens in (5, 1, 0):
        q, k, v, state, decay, beta = case(tokens).feeds.values()
        outputs = np.zeros((2, tokens, 4 * 19))
        for t in range(tokens):
            key, state = (
                k[:, t].reshape(2, 2, 3, 1),
                state * np.exp(decay[:, t]).reshape(2, 2, 3, 1),
            )
            error = v[:, t].reshape(2, 2, 1, 19) - key.swapaxes(2, 3) @ state
            state = state + key * error * beta[:, t, None, None]
            outputs[:, t] = (q[:, t].reshape(2, 2, 2, 3) @ state).reshape(2, -1) / 3**0.5
        for found, wanted in zip(
            session.run(None, case(tokens).feeds), (outputs, state), strict=True
        ):
            np.testing.assert_allclose(found, wanted, atol=1e-5)
