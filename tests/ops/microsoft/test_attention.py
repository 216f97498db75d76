from functools import partial

import numpy as np
import pytest

import mortise
from tests.harness import SIMD, check, node_case, open_session, oracle, seeded
from tests.ops.checking import check_each, refused

microsoft = partial(node_case, domain="com.microsoft")
BATCH, TOKENS, HEADS, FEATURES = 2, 5, 3, 8
HIDDEN = HEADS * FEATURES
Q, K, V = (seeded(BATCH, TOKENS, HIDDEN, seed=n) for n in range(3))
PADDING = np.int32([[1, 1, 1, 1, 1], [0, 1, 1, 0, 0]])


def projected(*optional, width=3 * HIDDEN, **attributes):
    weights = seeded(HIDDEN, width) / 4, seeded(width)
    return microsoft(
        "Attention", Q, *weights, *optional, constants=[1, 2], num_heads=HEADS, **attributes
    )


def multi_head(*inputs, **attributes):
    return microsoft("MultiHeadAttention", *inputs, num_heads=HEADS, **attributes)


def test_attention_with_a_past_and_padding(provider):
    past, padding = seeded(2, BATCH, HEADS, 2, FEATURES), np.pad(PADDING, [(0, 0), (2, 0)], "edge")
    padding[:, 0] = 1
    check(provider, projected(padding, past, unidirectional=1, outputs=2))


def test_attention_takes_every_form_of_mask():
    check_each(
        SIMD,
        projected(scale=0.1),
        projected(np.int32([5, 2])),
        projected(np.int32([5, 4, 0, 2])),
        projected(np.int32([0, 3]), mask_filter_value=-2.0),
        projected(
            seeded(BATCH, TOKENS, TOKENS, dtype=bool).astype(np.int32) | np.eye(5, dtype="i4")
        ),
        projected(None, None, seeded(1, HEADS, TOKENS, TOKENS)),
        projected(width=54, qkv_hidden_sizes=[12, 12, 30]),
    )


def test_a_mask_with_one_value_for_all_keys_changes_nothing():
    check(SIMD, projected(np.int32([[0], [1]]), mask_filter_value=-3e38), *oracle(projected()))


def test_attention_with_a_quantised_projection(provider):
    random, width = np.random.default_rng(0), 3 * HIDDEN
    x = random.integers(0, 256, Q.shape, np.uint8)
    weights, step = random.integers(-60, 60, (HIDDEN, width), np.int8), np.float32(0.01)
    scales, zeros = np.float32(random.uniform(0.001, 0.005, width)), weights[0] // 4
    quantised = partial(microsoft, "QAttention", x, num_heads=HEADS, constants=[1, 2, 4, 7])
    past = seeded(2, BATCH, HEADS, 2, FEATURES)
    check_each(
        provider,
        quantised(weights, seeded(width), step, scales, PADDING, np.uint8(120), zeros),
        quantised(
            np.uint8(weights + 60),
            seeded(width),
            step,
            scales[0],
            None,
            np.uint8(99),
            np.uint8(60),
            past,
            unidirectional=1,
            outputs=2,
        ),
    )


def test_an_attribute_of_the_wrong_type_is_named():
    with pytest.raises(mortise.MortiseError, match="'qkv_hidden_sizes' has the wrong type"):
        open_session(SIMD, projected(qkv_hidden_sizes=24).model)


def test_a_square_mask_for_the_longest_sequence_is_cut_to_size():
    square = np.tril(np.ones((BATCH, 1, 9, 9), np.int32))
    check(SIMD, projected(square), *oracle(projected(unidirectional=1)))


def test_multi_head_attention_with_a_cache(provider):
    past = (seeded(BATCH, HEADS, 3, FEATURES, seed=n) for n in range(2))
    bias = seeded(3 * HIDDEN)
    check(provider, multi_head(Q, K, V, bias, None, None, *past, unidirectional=1, outputs=3))


def test_multi_head_attention_takes_every_layout():
    apart = [x.reshape(BATCH, TOKENS, HEADS, FEATURES) for x in (Q, K, V)]
    plain = oracle(multi_head(Q, K, V))
    check_each(
        SIMD,
        multi_head(Q, seeded(BATCH, 7, HIDDEN), seeded(BATCH, 7, 2 * HIDDEN), scale=0.2),
        multi_head(Q, K, V, None, PADDING, seeded(BATCH, 1, TOKENS, TOKENS)),
        multi_head(Q, K, V, None, np.int32([4, 2])),
        multi_head(Q, *(x.transpose(0, 2, 1, 3) for x in apart[1:]), seeded(3 * HIDDEN)),
        (multi_head(np.stack(apart, 3)), *plain),
        (multi_head(Q, np.stack(apart[1:], 3)), *plain),
    )


def test_the_last_causal_query_sees_every_key():
    check_each(SIMD, *(multi_head(Q[:, :queries], K, V, unidirectional=1) for queries in (1, 3)))


def rotary(x, positions, pairs=FEATURES // 2, **attributes):
    angles = seeded(9, pairs)
    return microsoft("RotaryEmbedding", x, positions, np.cos(angles), np.sin(angles), **attributes)


def test_rotary_embedding(provider):
    positions = seeded(BATCH, TOKENS, dtype=np.int64) % 9
    check_each(
        provider,
        rotary(Q, [3]),
        rotary(seeded(BATCH, HEADS, TOKENS, FEATURES), positions, interleaved=1),
        rotary(Q, positions, 2, num_heads=HEADS, rotary_embedding_dim=4),
    )


def test_a_table_may_be_as_wide_as_the_head_though_fewer_features_turn():
    check(SIMD, rotary(Q, [3], num_heads=HEADS, rotary_embedding_dim=4))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (rotary(Q, [5]), "out of range for (cos|sin)_cache"),
        (projected(np.int32([1, 2, 3])), r"the mask has the shape \[3\]"),
        (projected(PADDING[:, :4]), "do not broadcast"),
        (multi_head(Q, K, V, seeded(HIDDEN)), "the bias has the shape"),
        (multi_head(Q, K, V, None, None, seeded(1, 1, 1, TOKENS)), "attention_bias has the shape"),
        (multi_head(Q, K[:1], V[:1]), "K has the shape"),
        (
            microsoft("Attention", np.uint8([[[1]]]), np.int8([[1] * 3]), seeded(3), num_heads=1),
            "do not go together: 'x0' is uint8, 'x1' is int8, 'x2' is float32",
        ),
    ],
)
def test_inputs_that_do_not_fit_are_named(case, message):
    refused(case, message)
