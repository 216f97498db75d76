from functools import partial

import numpy as np
import pytest
from onnx import helper

from tests.harness import SIMD, check, node_case, run
from tests.ops.checking import check_each, refused
from tests.ops.test_quantisation import codes

microsoft = partial(node_case, domain="com.microsoft")
SCALE = np.float32(1 / 16)


def layer(name, *tensors, scale=SCALE, **attributes):
    """All zero points are odd, so a tie shows whether they are added before rounding or after."""
    zero = tensors[0].dtype.type(101)
    inputs = [part for x in tensors for part in (x, SCALE, zero)]
    constants = [n for n, x in enumerate([*inputs, scale, zero]) if not x.ndim]
    return microsoft(name, *inputs, scale, zero, constants=constants, **attributes)


def test_ties_in_a_sum_go_the_way_of_onnxruntimes(provider):
    a, b = (codes(200, dtype=np.uint8, seed=n) for n in range(2))
    check(provider, layer("QLinearAdd", a, b, scale=2 * SCALE))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_ties_in_products_and_means_go_the_way_of_onnxruntimes(dtype):
    a, b = (codes(1, 30, 5, 2, dtype=dtype, seed=n) for n in range(2))
    overhanging = {"strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}
    check_each(
        SIMD,
        layer("QLinearMul", a, b, scale=np.float32(0.5)),
        layer("QLinearAveragePool", a, kernel_shape=[2, 2]),
        layer("QLinearAveragePool", a, kernel_shape=[2, 2], **overhanging),
        layer("QLinearAveragePool", a, kernel_shape=[5, 2]),
        layer("QLinearGlobalAveragePool", a),
    )


def test_softmax_has_a_whole_number_of_steps():
    case = layer("QLinearSoftmax", codes(50, 3, dtype=np.uint8), scale=np.float32(1 / 100.9))
    case.model.graph.node[0].attribute.append(helper.make_attribute("opset", 13))
    check(SIMD, case)


A, B = codes(3, 5, dtype=np.uint8), codes(5, 3, dtype=np.uint8)
SCALES = np.float32([0.5, 0.25, 2])
SUMS = np.float32(A.astype(np.int32) @ B)


def test_the_scales_of_a_product_broadcast_against_its_result():
    product = partial(microsoft, "MatMulIntegerToFloat", A, B)
    check_each(
        SIMD,
        product(SCALES, SCALE, None, None, SCALES),
        product(SCALES, SCALES),
        product(SCALE, SCALES[:, None]),
        (product(SCALES[:, None], SCALE, None, None, SCALES), SUMS * SCALES[:, None] / 16 + SCALES),
    )


def test_a_vector_of_scales_has_to_fit_the_columns():
    refused(microsoft("MatMulIntegerToFloat", A, B[:, :2], SCALES, SCALE), "do not broadcast")


def test_the_kernel_shape_has_to_be_that_of_the_filters():
    x, w = codes(1, 1, 5, dtype=np.uint8), codes(1, 1, 3, dtype=np.uint8)
    refused(node_case("ConvInteger", x, w, kernel_shape=[2]), "the filters")


@pytest.mark.parametrize(("axes", "keep"), [((1,), 1), ((-1, 1), 0)])
def test_a_quantised_mean_is_the_rounded_mean(axes, keep):
    x = codes(4, 7, 5, dtype=np.uint8)  # An odd number of terms leaves no ties.
    (y,) = run(SIMD, layer("QLinearReduceMean", x, axes=axes, keepdims=keep))
    wanted = np.rint(x.mean(axes, keepdims=bool(keep))).astype(np.uint8)
    np.testing.assert_array_equal(y, wanted, strict=True)
