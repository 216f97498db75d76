"""onnxruntime's operators on codes, which its quantiser and its optimiser write.

All but the products are an ordinary operator between a dequantisation and a quantisation.
"""

from collections.abc import Sequence

from mortise.compiler.dtypes import F32, U8
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.codes import decode, encode
from mortise.compiler.ir.movement import concatenate, swap_last_axes, transpose
from mortise.compiler.ir.tensor import Tensor, full
from mortise.ops.arguments import axis_of, broadcast_one_way, require_rank, scalar_of
from mortise.ops.foreign import foreign_op
from mortise.ops.quantisation import dequantise, quantise, quantise_by_range, zero_for
from mortise.ops.quantised_products import multiply_codes, product_scale, requantised
from mortise.ops.table import find
from mortise.ops.windows import AUTO_PAD

_OPSET = 13
"""That of the ordinary operators which these stand for."""

foreign_op("QuantizeLinear", [(2, U8)])(quantise)
foreign_op("DequantizeLinear", [1], folds=False)(dequantise)


def _ordinary(name: str, *inputs: Tensor, opset: int = _OPSET, **attributes: object) -> Tensor:
    lowering = find("", name, opset)
    if lowering is None:
        raise InvalidArgument(f"there is no {name} at opset {opset}")
    given = {key: value for key, value in attributes.items() if value is not None}
    return lowering.lower(inputs, given, 1)[0]


def _real(codes: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    return decode(codes, scalar_of(scale), scalar_of(zero_for(codes, zero_point)))


def _codes(real: Tensor, scale: Tensor, zero_point: Tensor | None, like: Tensor) -> Tensor:
    return encode(real, scalar_of(scale), scalar_of(zero_for(like, zero_point)))


def _register_binary(name: str) -> None:
    @foreign_op(f"QLinear{name}")
    def binary(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None = None,
        b: Tensor | None = None,
        b_scale: Tensor | None = None,
        b_zero: Tensor | None = None,
        scale: Tensor | None = None,
        zero: Tensor | None = None,
    ) -> Tensor:
        if b is None or b_scale is None or scale is None:
            raise InvalidArgument("B and all three scales have to be given")
        real = _ordinary(name, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
        return _codes(real, scale, zero, a)


_register_binary("Add")
_register_binary("Mul")


def _unary(
    name: str,
    inputs: Sequence[Tensor | None],
    channels_last: int = 0,
    opset: int = _OPSET,
    **attributes: object,
) -> Tensor:
    """The inputs are the codes, then the scale and zero point of each side."""
    x, x_scale, x_zero, scale, zero = (*inputs, *[None] * 5)[:5]
    if x is None or x_scale is None or scale is None:
        raise InvalidArgument("the input and both scales have to be given")
    real = _real(x, x_scale, x_zero)
    if channels_last:
        require_rank(x, "the input", 3)
        real = transpose(real, [0, x.rank - 1, *range(1, x.rank - 1)])
    y = _codes(_ordinary(name, real, opset=opset, **attributes), scale, zero, x)
    return transpose(y, [0, *range(2, y.rank), 1]) if channels_last else y


@foreign_op("QLinearSigmoid")
def sigmoid(*inputs: Tensor | None) -> Tensor:
    return _unary("Sigmoid", inputs)


@foreign_op("QLinearLeakyRelu")
def leaky_relu(*inputs: Tensor | None, alpha: float = 0.01) -> Tensor:
    return _unary("LeakyRelu", inputs, alpha=alpha)


@foreign_op("QLinearSoftmax")
def softmax(*inputs: Tensor | None, opset: int, axis: int = -1) -> Tensor:
    return _unary("Softmax", inputs, opset=opset, axis=axis)


@foreign_op("QLinearReduceMean")
def mean(*inputs: Tensor | None, axes: Sequence[int], keepdims: int) -> Tensor:
    return _unary("ReduceMean", inputs, axes=axes, keepdims=keepdims)


@foreign_op("QLinearGlobalAveragePool")
def global_average_pool(*inputs: Tensor | None, channels_last: int = 0) -> Tensor:
    return _unary("GlobalAveragePool", inputs, channels_last)


@foreign_op("QLinearAveragePool", choices=AUTO_PAD)
def average_pool(
    *inputs: Tensor | None,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    return _unary(
        *("AveragePool", inputs, channels_last),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )


@foreign_op("QLinearConcat", [1])
def concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    if not inputs or len(inputs) % 3:
        raise InvalidArgument("each input needs its scale and its zero point")
    reals = map(_real, inputs[::3], inputs[1::3], inputs[2::3])
    pieces = [_codes(real, scale, zero, zero) for real in reals]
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
    real = _ordinary("Where", condition, _real(x, x_scale, x_zero), _real(y, y_scale, y_zero))
    return _codes(real, scale, zero, x)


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
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require_rank(a, "A", 2, 2)
    require_rank(b, "B", 2, 2)
    a, b = swap_last_axes(a) if transA else a, swap_last_axes(b) if transB else b
    sums = multiply_codes(a, b, a_zero, b_zero)
    if c is not None:
        sums = sums + broadcast_one_way(c, sums.shape, "C")
    unit = product_scale(a, a_scale * alpha, b, b_scale)
    if zero is None:
        return sums.cast(F32) * unit
    return requantised(sums, unit, full((), 1, F32) if scale is None else scale, zero)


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
    y = multiply_codes(a, b, a_zero, b_zero).cast(F32) * product_scale(a, a_scale, b, b_scale)
    if bias is not None:
        y = y + broadcast_one_way(bias.cast(F32), y.shape, "the bias")
    return y.cast(a_scale.dtype)


@foreign_op("DynamicQuantizeMatMul")
def quantise_and_multiply(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = quantise_by_range(a)
    return multiply_to_real(codes, b, scale, b_scale, zero, b_zero, bias)
