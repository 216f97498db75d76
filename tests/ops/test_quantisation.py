import numpy as np
import pytest

import mortise
from tests.harness import SIMD, check, node_case, run, seeded


def codes(*shape, dtype, seed=0):
    """Values from the type's whole range."""
    info = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(info.min, info.max, shape, dtype, True)


def test_ties_go_to_even_before_an_odd_zero_point_is_added(provider):
    x = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 1e9, -1e9, np.inf], np.float32)
    case = node_case("QuantizeLinear", x, np.float32(1), np.uint8(3))
    check(provider, case, np.array([3, 5, 5, 3, 1, 255, 0, 255], np.uint8))


@pytest.mark.parametrize("opset", [21, 23])
def test_a_float16_quotient_is_rounded_as_onnxruntime_does_at_that_opset(opset):
    x = seeded(2000, dtype=np.float16)
    check(SIMD, node_case("QuantizeLinear", x, np.float16(0.023), np.int8(3), opset=opset))


def test_a_constant_left_operand_may_be_a_single_word():
    a, b = codes(1, 4, dtype=np.uint8), codes(4, 5, dtype=np.int8)
    check(SIMD, node_case("MatMulInteger", a, b, constants=[0]), a.astype(np.int32) @ b)


def test_the_last_block_may_be_short(provider):
    x, scale, zero = codes(3, 37, dtype=np.int8), seeded(3, 3), codes(3, 3, dtype=np.int8)
    spread = [np.repeat(values, 16, 1)[:, :37] for values in (zero.astype(np.float32), scale)]
    case = node_case("DequantizeLinear", x, scale, zero, axis=1, block_size=16)
    check(provider, case, (x - spread[0]) * spread[1], rtol=0, atol=0)


def test_a_scale_of_the_wrong_length_is_named(provider):
    case = node_case("DequantizeLinear", codes(2, 5, dtype=np.int8), seeded(4), axis=1)
    with pytest.raises(mortise.InvalidArgument, match=r"the scale has the shape \[4\].*\[5\]"):
        run(provider, case)


@pytest.mark.parametrize("x", [seeded(5, 67), np.abs(seeded(33)), np.zeros(3, np.float32)])
def test_dynamic_quantisation_is_exactly_onnxruntimes(provider, x):
    check(provider, node_case("DynamicQuantizeLinear", x, outputs=3), rtol=0, atol=0)


@pytest.mark.parametrize("constants", [[], [1, 3]])
@pytest.mark.parametrize(("left", "right"), [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_zero_points_for_each_row_and_column(provider, left, right, constants):
    a, b = codes(7, 35, dtype=left), codes(35, 19, dtype=right)
    a_zero, b_zero = codes(7, dtype=left), codes(19, dtype=right)
    expected = (a.astype(np.int32) - a_zero[:, None]) @ (b.astype(np.int32) - b_zero)
    check(provider, node_case("MatMulInteger", a, b, a_zero, b_zero, constants=constants), expected)


def test_an_empty_sum_of_codes_is_zero(provider):
    case = node_case("MatMulInteger", np.zeros((3, 0), np.uint8), np.zeros((0, 2), np.int8))
    check(provider, case, np.zeros((3, 2), np.int32))


def test_padding_stands_for_the_zero_point(provider):
    x, w = np.full((1, 1, 3), 12, np.uint8), np.ones((1, 1, 3), np.uint8)
    case = node_case("ConvInteger", x, w, np.uint8(10), pads=[1, 1])
    check(provider, case, np.array([[[4, 6, 4]]], np.int32))
