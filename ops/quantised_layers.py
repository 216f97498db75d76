"""onnxruntime's quantised operators, which its quantiser and its optimiser write.

Most are an ordinary operator between a dequantisation and a quantisation. Where results often fall
exactly between two integers, the steps are in onnxruntime's order, so that ties go the same way.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mortise.compiler.dtypes import F32, U8
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.movement import concatenate, reduce, reshape, swap_last_axes, transpose
from mortise.compiler.ir.quantisation import (
    BYTES,
    as_signed,
    as_unsigned,
    dequantise,
    parameter,
    quantise,
    rounded,
)
from mortise.compiler.ir.scalar import Expr, size_value
from mortise.compiler.ir.tensor import Tensor, broadcast_shapes, elementwise, full, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.symbolic import product
from mortise.ops import quantised_products
from mortise.ops.arguments import axis_of, scalar_of
from mortise.ops.checks import broadcast_one_way, require_rank
from mortise.ops.foreign import foreign_op
from mortise.ops.pools import pooled
from mortise.ops.products import ProductAttributes
from mortise.ops.quantisation import (
    centred,
    dequantise_linear,
    quantise_by_range,
    quantise_in_float32,
    zero_for,
)
from mortise.ops.table import find
from mortise.ops.windows import AUTO_PAD, PoolAttributes, slide

_OPSET = 13
"""That of the ordinary operators which these stand for."""
_BYTES_AND_SCALES = {*BYTES, F32}

foreign_op("QuantizeLinear", [(2, U8)])(quantise_in_float32)
foreign_op("DequantizeLinear", [1], folds=False)(dequantise_linear)


def _ordinary(name: str, *inputs: Tensor, opset: int = _OPSET, **attributes: object) -> Tensor:
    lowering = find("", name, opset)
    if lowering is None:
        raise InvalidArgument(f"there is no {name} at opset {opset}")
    given = {key: value for key, value in attributes.items() if value is not None}
    return lowering.lower(inputs, given, 1)[0]


def _dequantised(q: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    return dequantise(q, scalar_of(scale), scalar_of(zero_for(q, zero_point)))


def _quantised(real: Tensor, scale: Tensor, zero_point: Tensor | None, like: Tensor) -> Tensor:
    return quantise(real, scalar_of(scale), scalar_of(zero_for(like, zero_point)))


def _nearest(steps: Tensor, like: Tensor) -> Tensor:
    """The quantised values for steps that already include the zero point, in its unsigned form."""
    q = rounded(steps, full((), 0, U8))
    return q if like.dtype == U8 else as_signed(q)


class _Quantisation(NamedTuple):
    """The scale and the zero point of a tensor, in its unsigned form."""

    scale: Tensor
    zero: Tensor

    @classmethod
    def of(cls, q: Tensor, scale: Tensor | None, zero: Tensor | None) -> "_Quantisation":
        if scale is None:
            raise InvalidArgument("every scale has to be given")
        return cls(scalar_of(scale), as_unsigned(scalar_of(zero_for(q, zero))).cast(F32))


def _operands(inputs: Sequence[Tensor | None]) -> tuple[Tensor, Tensor, list[_Quantisation]]:
    """From A and B, each with its scale and zero point, and then those of the result."""
    a, a_scale, a_zero, b, *rest = (*inputs, *[None] * 8)[:8]
    if a is None or b is None:
        raise InvalidArgument("A and B have to be given")
    pairs = (a_scale, a_zero), rest[:2], rest[2:]
    return a, b, [_Quantisation.of(a, *pair) for pair in pairs]


def _combined(steps: Callable[..., Expr], a: Tensor, b: Tensor, *numbers: Tensor) -> Tensor:
    """It is one map, so that the kernel of neither operand takes a part of it and stores floats."""
    operands = as_unsigned(a), as_unsigned(b), *map(parameter, numbers)
    return _nearest(elementwise(steps, *operands), a)


@foreign_op("QLinearAdd", dtypes=_BYTES_AND_SCALES)
def add(*inputs: Tensor | None) -> Tensor:
    a, b, (left, right, result) = _operands(inputs)
    first, second = left.scale / result.scale, right.scale / result.scale
    offset = result.zero - (first * left.zero + second * right.zero)

    def steps(x: Expr, y: Expr, x_factor: Expr, y_factor: Expr, rest: Expr) -> Expr:
        return x.cast(F32) * x_factor + (y.cast(F32) * y_factor + rest)

    return _combined(steps, a, b, first, second, offset)


@foreign_op("QLinearMul", dtypes=_BYTES_AND_SCALES)
def multiply(*inputs: Tensor | None) -> Tensor:
    a, b, (left, right, result) = _operands(inputs)
    factor = left.scale * right.scale / result.scale

    def steps(x: Expr, y: Expr, x_zero: Expr, y_zero: Expr, unit: Expr, zero: Expr) -> Expr:
        return (x.cast(F32) - x_zero) * (y.cast(F32) - y_zero) * unit + zero

    return _combined(steps, a, b, left.zero, right.zero, factor, result.zero)


def _parts(inputs: Sequence[Tensor | None]) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The input, and then the scale and zero point of each side as scalars."""
    x, x_scale, x_zero, scale, zero = (*inputs, *[None] * 5)[:5]
    if x is None or x_scale is None or scale is None:
        raise InvalidArgument("the input and both scales have to be given")
    x_zero, zero = scalar_of(zero_for(x, x_zero)), scalar_of(zero_for(x, zero))
    return x, scalar_of(x_scale), x_zero, scalar_of(scale), zero


def _unary(
    name: str, inputs: Sequence[Tensor | None], opset: int = _OPSET, **attributes: object
) -> Tensor:
    x, x_scale, x_zero, scale, zero = _parts(inputs)
    real = _ordinary(name, dequantise(x, x_scale, x_zero), opset=opset, **attributes)
    return quantise(real, scale, zero)


@foreign_op("QLinearSigmoid")
def sigmoid(*inputs: Tensor | None) -> Tensor:
    return _unary("Sigmoid", inputs)


@foreign_op("QLinearLeakyRelu")
def leaky_relu(*inputs: Tensor | None, alpha: float = 0.01) -> Tensor:
    return _unary("LeakyRelu", inputs, alpha=alpha)


@foreign_op("QLinearSoftmax")
def softmax(*inputs: Tensor | None, opset: int, axis: int = -1) -> Tensor:
    """As in onnxruntime, the reciprocal of the result's scale is rounded down to a whole number."""
    x, x_scale, x_zero, scale, zero = _parts(inputs)
    real = _ordinary("Softmax", dequantise(x, x_scale, x_zero), opset=opset, axis=axis)
    return rounded(real * parameter((1 / scale).call("floor")), zero)


@foreign_op("QLinearReduceMean")
def mean(*inputs: Tensor | None, axes: Sequence[int], keepdims: int) -> Tensor:
    return _unary("ReduceMean", inputs, axes=axes, keepdims=keepdims)


@foreign_op("QLinearGlobalAveragePool", dtypes=_BYTES_AND_SCALES)
def global_average_pool(*inputs: Tensor | None, channels_last: int = 0) -> Tensor:
    x, x_scale, x_zero, scale, zero = _parts(inputs)
    require_rank(x, "the input", 3)
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    count = tabulate((), lambda _: size_value(product(x.shape[axis] for axis in axes)).cast(F32))
    sums = reduce("add", centred(as_unsigned(x), parameter(as_unsigned(x_zero))), axes)
    return quantised_products.requantised(sums, x_scale, scale * count, zero)


@foreign_op("QLinearAveragePool", dtypes=_BYTES_AND_SCALES, choices={**AUTO_PAD, "dilations": ()})
def average_pool(
    *inputs: Tensor | None,
    window: PoolAttributes,
    channels_last: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    x, x_scale, x_zero, scale, zero = _parts(inputs)
    require_rank(x, "the input", 3)
    real = dequantise(x, x_scale, x_zero)
    if channels_last:
        real = transpose(real, [0, x.rank - 1, *range(1, x.rank - 1)])
    image, kernel_shape = real.shape[2:], window.kernel_shape
    sliding = slide(image, kernel_shape, window)
    if all(map(guards.is_equal, image, kernel_shape)):
        padding = (*(axis.before for axis in sliding.windows), *sliding.afters)
        if all(guards.is_equal(length, 0) for length in padding):
            return global_average_pool(*inputs, channels_last=channels_last)
    if count_include_pad:  # Unlike in AveragePool, what `ceil_mode` adds counts as padding too.
        means = pooled("add", real, sliding) / math.prod(kernel_shape)
    else:
        means = _ordinary("AveragePool", real, **vars(window))
    y = _nearest(means / scale + parameter(as_unsigned(zero).cast(F32)), x)
    return transpose(y, [0, *range(2, y.rank), 1]) if channels_last else y


@foreign_op("QLinearConcat", [1])
def concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    if not inputs or len(inputs) % 3:
        raise InvalidArgument("each input needs its scale and its zero point")
    reals = map(_dequantised, inputs[::3], inputs[1::3], inputs[2::3])
    pieces = [_quantised(real, scale, zero, zero) for real in reals]
    return concatenate(pieces, axis_of(axis, pieces[0].rank))


@foreign_op("QLinearWhere", [1])
def choose(
    condition: Tensor,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    real = _ordinary(
        "Where", condition, _dequantised(x, x_scale, x_zero), _dequantised(y, y_scale, y_zero)
    )
    return _quantised(real, scale, zero, x)


@foreign_op("QGemm", [(8, F32)])
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    given: ProductAttributes,
) -> Tensor:
    require_rank(a, "A", 2, 2)
    require_rank(b, "B", 2, 2)
    a, b = swap_last_axes(a) if given.transA else a, swap_last_axes(b) if given.transB else b
    sums = quantised_products.matmul_integer(a, b, a_zero, b_zero)
    if c is not None:
        sums = sums + broadcast_one_way(c, sums.shape, "C")
    unit = quantised_products.product_scale(a, a_scale * given.alpha, b, b_scale)
    if zero is None:
        return sums.cast(F32) * unit
    return quantised_products.requantised(
        sums, unit, full((), 1, F32) if scale is None else scale, zero
    )


def _result_scale(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    """Both scales broadcast against the result, so a vector goes with its columns, even for A.

    onnxruntime's optimiser takes them from a `Mul`, and does not know whose each is.
    """
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2] if a.rank > 1 else 1, b.shape[-1] if b.rank > 1 else 1)
    first, second = (
        scalar_of(x) if guards.is_equal(x.size, 1) else broadcast_one_way(x, shape, what)
        for x, what in ((a_scale, "a_scale"), (b_scale, "b_scale"))
    )
    return quantised_products.without_vector_axes(first.cast(F32) * second.cast(F32), a, b)


@foreign_op("MatMulIntegerToFloat", [2])
def multiply_to_real(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = quantised_products.matmul_integer(a, b, a_zero, b_zero)
    y = sums.cast(F32) * _result_scale(a, a_scale, b, b_scale)
    if bias is not None:
        columns = b.shape[1:][-1:]
        guards.require_equal(bias.size, product(columns), "the lengths of the bias and of B's rows")
        y = y + reshape(bias, columns).cast(F32)
    return y.cast(a_scale.dtype)


@foreign_op("DynamicQuantizeMatMul")
def quantise_and_multiply(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    q, scale, zero = quantise_by_range(a)
    return multiply_to_real(q, b, scale, b_scale, zero, b_zero, bias)
