import numpy as np
import pytest

from mortise import InvalidArgument
from mortise.compiler.dtypes import F16, F32, I32
from mortise.compiler.ir import procedures
from mortise.compiler.ir.anchors import Window, convolve, matmul
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.fourier import fourier
from mortise.compiler.ir.interpreter import interpret, is_static, largest_grid
from mortise.compiler.ir.movement import concatenate, load_or, narrow, reduce, reshape, transpose
from mortise.compiler.ir.scalar import checked_position, when
from mortise.compiler.ir.tensor import Input, Tensor, from_array, tabulate
from tests.harness import seeded


def value_of(tensor):
    return interpret([tensor])[0]


def test_views_compose_as_numpys_do():
    x = seeded(4, 6, 5)
    turned = reshape(transpose(from_array(x), [2, 0, 1]), (10, 12))
    joined = concatenate([narrow(turned, 1, 11, 4, -3), turned], 1)
    wanted = x.transpose(2, 0, 1).reshape(10, 12)
    np.testing.assert_array_equal(value_of(joined), np.hstack([wanted[:, ::-3], wanted]))


def test_a_transposed_weight_is_not_copied():
    x = seeded(30, 40)
    assert np.shares_memory(value_of(transpose(from_array(x), [1, 0])), x)


def test_a_masked_load_pads():
    x = from_array(np.float32([1, 2]))
    assert value_of(tabulate([5], lambda at: load_or(x, [at[0] - 2], 9))).tolist() == [
        9,
        9,
        1,
        2,
        9,
    ]


@pytest.mark.parametrize(("combine", "wanted"), [("add", 0), ("multiply", 1), ("maximum", -np.inf)])
def test_an_empty_reduction_gives_the_identity(combine, wanted):
    assert value_of(reduce(combine, from_array(seeded(2, 0)), [1])).tolist() == [[wanted]] * 2


def test_anchors_have_plain_forms():
    a, b = seeded(2, 3, 9), seeded(9, 4)
    np.testing.assert_allclose(value_of(matmul(from_array(a), from_array(b))), a @ b, atol=1e-5)
    x, weights = from_array(np.float32([[[1, 2, 3, 4, 5]]])), from_array(np.float32([[[1, 10]]]))
    window = Window(2, stride=2, dilation=2, before=1)
    assert value_of(convolve(x, weights, (window,), (3,), 1)).tolist() == [[[20, 42, 4]]]


def test_an_index_is_checked_only_where_it_is_used():
    x, indices = from_array(np.float32([1, 2])), from_array(np.int64([-1, 7]))

    def taken(below):
        def element(at):
            return when(indices[at] < below, x[checked_position(indices[at], 2, "astray"),], 0)

        return value_of(tabulate([2], element))

    assert taken(2).tolist() == [2, 0]
    with pytest.raises(InvalidArgument, match="astray"):
        taken(8)


def test_integer_division_truncates_and_is_defined_everywhere():
    a, b = from_array(np.int32([-7, 7, 5, -(2**31)])), from_array(np.int32([2, -2, 0, -1]))
    assert value_of(a / b).tolist() == [-3, -3, 0, -(2**31)]
    assert value_of(a % b).tolist() == [-1, 1, 0, 0]


def test_simplification_keeps_every_bit():
    x = from_array(np.float32([-0.0, np.inf, 2049]))
    assert not np.signbit(value_of(x + 0)[0])
    assert np.isnan(value_of(x * 0)[1])
    assert value_of(x.cast(F16).cast(F32))[2] == 2048
    assert value_of(where(x > 0, x, x)).tobytes() == value_of(x).tobytes()


@pytest.mark.parametrize(("dtype", "operation"), [(I32, "sqrt"), (I32, "exp"), (F32, "xor")])
def test_an_operation_that_a_type_lacks_is_refused(dtype, operation):
    x = Tensor([3], dtype, Input(0))
    with pytest.raises(InvalidArgument, match=f"{operation} is not defined for {dtype}"):
        x.call(operation, *[x] * (operation == "xor"))


def test_procedures():
    x, places = from_array(np.int64([3, 1, 2, 1])), from_array(np.int64([0, 3, 0, -1]))
    assert value_of(procedures.scan("add", x, 0)).tolist() == [3, 4, 6, 7]
    assert value_of(procedures.scatter(x, places, x, 0, "add")).tolist() == [8, 1, 2, 2]
    assert value_of(procedures.sort_order(reshape(x, (1, 4, 1)), 3)).tolist() == [[1, 3, 2]]


def test_a_transform_of_prime_length_is_a_convolution():
    x = seeded(2, 13, 2, dtype=float)
    spectrum = np.exp(-2j * np.pi * np.outer(range(13), range(13)) / 13) @ (x @ [1, 1j]).T
    np.testing.assert_allclose(value_of(fourier(from_array(x))) @ [1, 1j], spectrum.T, atol=1e-12)


def test_what_can_be_folded_and_at_what_cost():
    weights = from_array(seeded(20, 30))
    square = matmul(weights, transpose(weights, [1, 0]))
    assert is_static(square)
    assert not is_static(square + Tensor([1], F32, Input(0)))
    assert largest_grid([square]) == 30 * 20, "NumPy multiplies, so the largest is an operand"
    differences = reshape(weights, (20, 1, 30)) - weights
    assert largest_grid([reduce("sum", differences, [2])]) == 20 * 20 * 30
