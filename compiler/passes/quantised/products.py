"""Turns products of dequantised bytes into integer products, which are then dequantised."""

from collections.abc import Collection
from typing import NamedTuple

from mortise.compiler.dtypes import F32, I32
from mortise.compiler.ir.anchors import Conv, MatMul
from mortise.compiler.ir.movement import reshape
from mortise.compiler.ir.quantisation import BYTES, Dequantize, dequantise, element_of, parameter
from mortise.compiler.ir.quantised_anchors import integer_convolve, integer_matmul
from mortise.compiler.ir.scalar import Expr, Load
from mortise.compiler.ir.tensor import Map, Tensor, full
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size


class Parts(NamedTuple):
    """What a dequantised element is made of."""

    value: Expr
    zero: Expr
    scale: Expr


def parts_of(expr: Expr) -> Parts | None:
    if not isinstance(expr, Load) or not isinstance(form := expr.tensor.form, Dequantize):
        return None
    tensors = form.quantised, form.zero, form.scale
    value, zero, scale = (element_of(x, expr.tensor, expr.sizes) for x in tensors)
    return Parts(value, zero, scale.cast(F32))


def compact(expr: Expr, like: Tensor, keep: Collection[Size] = ()) -> Tensor:
    """A map over `like`'s position, whose other axes have length 1 unless `expr` needs them."""
    used = {*expr.indices, *keep}
    shape = [n if index in used else 1 for index, n in zip(like.position, like.shape, strict=True)]
    return Tensor(shape, expr.dtype, Map(expr))


def _factor(x: Tensor, summed: Shape, keep: Shape) -> tuple[Tensor, Tensor, Tensor] | None:
    """Values, zero points and scales, if the last two are constant along the `summed` indices."""
    parts = parts_of(x[x.position])
    if parts is None or parts.value.dtype not in BYTES or parts.zero.dtype != parts.value.dtype:
        return None
    if not (parts.zero.indices | parts.scale.indices).isdisjoint(summed):
        return None
    return compact(parts.value, x, keep), compact(parts.zero, x), compact(parts.scale, x)


def _scaled(sums: Tensor, unit: Tensor) -> Tensor:
    return dequantise(sums, parameter(unit), full((), 0, I32))


def integer_product(form: MatMul) -> Tensor | None:
    a, b = form.operands
    left = _factor(a, a.position[-1:], a.position)
    right = _factor(b, b.position[-2:-1], b.position[-2:])
    if left is None or right is None:
        return None
    return _scaled(integer_matmul(*left[:2], *right[:2]), left[2] * right[2])


def integer_convolution(form: Conv, shape: Shape) -> Tensor | None:
    x, weights = form.operands
    left = _factor(x, x.position, x.position)
    right = _factor(weights, weights.position[1:], weights.position)
    if left is None or right is None:
        return None
    zero = reshape(left[1], ())
    sums = integer_convolve(left[0], zero, *right[:2], form.windows, shape[2:], form.groups)
    return _scaled(sums, left[2] * reshape(right[2], right[2].shape[:-1]))
