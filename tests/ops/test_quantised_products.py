"""Products of bytes are exact, whatever the instructions. NumPy's int64 gives the expected sums."""

import numpy as np
import pytest

from mortise.providers.simd.native.target import host_targets
from tests.harness import (
    OUR_PROVIDERS,
    SIMD,
    Case,
    check,
    node_case,
    open_session,
    text_model,
    together,
)
from tests.ops.test_quantisation import codes

U8, I8 = np.uint8, np.int8
EVERY_TARGET = pytest.mark.parametrize(
    "provider",
    [*OUR_PROVIDERS, *((SIMD, {"isa": isa}) for isa in list(host_targets())[1:])],
    ids=lambda p: p[1]["isa"] if isinstance(p, tuple) else p[:-17].lower(),
)


def product(a_shape, b_shape, left=U8, right=I8, constants=(1, 2, 3), static=False):
    a, b = codes(*a_shape, dtype=left), codes(*b_shape, dtype=right, seed=1)
    a_zero, b_zero = left(7), right(0 if right is I8 else 131)
    case = node_case("MatMulInteger", a, b, a_zero, b_zero, constants=constants, static=static)
    return case, ((a.astype(np.int64) - 7) @ (b.astype(np.int64) - b_zero)).astype(np.int32)


def convolution(shape, filters, left=U8, right=I8, constants=(1, 2, 3), static=True, **attributes):
    x, w = codes(*shape, dtype=left), codes(*filters, dtype=right, seed=1)
    w_zero = np.zeros(len(w), I8) if right is I8 else codes(len(w), dtype=U8)
    rank, groups = len(shape) - 2, attributes.get("group", 1)
    pads = attributes.get("pads", [0] * 2 * rank)
    strides, dilations = (attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    padded = np.pad(x.astype(np.int64) - 9, [(0, 0), (0, 0), *np.reshape(pads, (2, -1)).T])
    reach = [(n - 1) * d + 1 for n, d in zip(filters[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, tuple(range(2, len(shape))))
    windows = windows[:, :, *(slice(None, None, n) for n in (*strides, *dilations))]
    lengths = windows.shape[2 : 2 + rank]
    y = np.einsum(
        "ngcpt,gfct->ngfp",
        windows.reshape(shape[0], groups, filters[1], np.prod(lengths), -1),
        (w.astype(np.int64).T - w_zero).T.reshape(groups, len(w) // groups, filters[1], -1),
    )
    inputs = x, w, left(9), w_zero
    case = node_case("ConvInteger", *inputs, constants=constants, static=static, **attributes)
    return case, y.reshape(shape[0], len(w), *lengths).astype(np.int32)


def check_all(provider, *pairs):
    cases, expected = zip(*pairs, strict=True)
    check(provider, together(*cases), *expected)


@EVERY_TARGET
def test_products_of_extreme_bytes_do_not_saturate_in_16_bits(provider):
    a = np.full((5, 64), 255, U8)
    b = np.tile(np.array([127, -128], I8), (64, 9))
    expected = np.tile(np.array([64 * 255 * 127, 64 * 255 * -128], np.int32), (5, 9))
    filters, image = b.T.reshape(18, 64, 1).copy(), a.T[None].copy()
    squares, plane = filters[:, :9].reshape(18, 1, 3, 3), np.full((1, 18, 3, 3), 255, U8)
    check_all(
        provider,
        (node_case("MatMulInteger", a, b, constants=[1]), expected),
        (node_case("ConvInteger", image, filters, constants=[1]), expected.T[None]),
        (
            node_case("ConvInteger", plane, squares, constants=[1], group=18),
            (expected[0] // 64 * 9).reshape(1, 18, 1, 1),
        ),
    )


@EVERY_TARGET
def test_one_session_multiplies_any_number_of_rows(provider):
    def short_and_long(rows):
        return zip(product((rows, 36), (36, 70)), product((rows, 76), (76, 70)), strict=True)

    session = open_session(provider, together(*next(short_and_long(2))).model)
    for rows in (2, 1, 3, 4, 5, 6, 7, 8, 9, 53, 400):
        cases, expected = short_and_long(rows)
        np.testing.assert_array_equal(session.run(None, together(*cases).feeds), expected)


def test_every_pairing_of_types_with_ragged_depths_batches_and_vectors(provider):
    check_all(
        provider,
        product((3, 5, 7), (7, 33), I8, I8),
        product((2, 1, 5, 18), (3, 18, 5), U8, U8, constants=()),
        product((9, 1), (1, 1), I8, U8, static=True),
        product((13,), (13, 17)),
        product((4, 12), (12,), constants=(2, 3)),
        product((13, 1100), (1100, 260), static=True),
    )


@EVERY_TARGET
def test_depthwise_windows(provider):
    check_all(
        provider,
        convolution((2, 19, 7, 9), (19, 1, 3, 3), group=19, pads=[1, 1, 1, 1], static=False),
        convolution((1, 16, 9, 12), (16, 1, 5, 3), I8, group=16, pads=[2, 0, 1, 3], strides=[2, 2]),
    )


def test_unusual_depthwise_windows(provider):
    check_all(
        provider,
        convolution((1, 5, 20), (5, 1, 3), U8, U8, group=5, pads=[4, 4], dilations=[3]),
        convolution((1, 4, 3, 4, 9), (4, 1, 2, 3, 2), group=4, strides=[1, 1, 3], constants=()),
        convolution((1, 3, 4, 3), (3, 1, 1, 3), group=3),
        convolution((1, 2, 90), (2, 1, 70), group=2),
    )


def test_dense_and_grouped_windows(provider):
    check_all(
        provider,
        convolution((2, 3, 11, 10), (9, 3, 3, 3), pads=[1, 0, 1, 2], strides=[2, 2], static=False),
        convolution((1, 12, 6, 7), (70, 12, 3, 2), I8, pads=[2, 1, 2, 1], dilations=[2, 1]),
        convolution((1, 10, 9), (6, 5, 2), U8, U8, group=2, pads=[1, 1]),
        convolution((1, 3, 5, 5), (6, 1, 2, 2), group=3, constants=()),
        convolution((1, 8, 3, 4, 5), (4, 4, 2, 1, 3), group=2),
    )


@EVERY_TARGET
def test_requantised_sums_round_to_even_and_saturate(provider):
    a, b = codes(11, 8, dtype=U8), codes(8, 91, dtype=I8)
    units = np.float32(2.0) ** np.resize([-9, -1, -7, 25, -8], 91).astype(np.float32)
    b[:, 1::5] //= 64
    inputs = a, np.float32(1), U8(128), b, units, np.zeros(91, I8), np.float32(1), U8(77)
    steps = np.rint(((a.astype(np.int64) - 128) @ b) * units.astype(float))
    case = node_case("QLinearMatMul", *inputs, constants=range(1, 8))
    check(provider, case, np.clip(steps + 77, 0, 255).astype(U8))


def test_rows_are_gathered_straight_into_the_product(provider):
    table, b, indices = codes(9, 80, dtype=U8), codes(80, 3, dtype=I8), np.array([8, -9, 3])
    graph = "(int64[n] i) => (y) { a = Gather(table, i) y = MatMulInteger(a, b) }"
    case = Case(text_model(graph, table=table, b=b), {"i": indices})
    check(provider, case, table[indices].astype(np.int32) @ b)
