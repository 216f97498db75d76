"""Turns products with dequantised constants into weight-only products, which keep them packed."""

from functools import partial, reduce
from operator import or_

import numpy as np

from mortise.compiler.dtypes import F32, FLOATS, U8, Array, DType, bit_width, lowest
from mortise.compiler.ir.anchors import MatMul
from mortise.compiler.ir.interpreter import is_static
from mortise.compiler.ir.quantisation import definition
from mortise.compiler.ir.quantised_anchors import weight_only_matmul
from mortise.compiler.ir.scalar import Expr, Load, substitute, walk
from mortise.compiler.ir.tensor import Constant, Tensor, from_weight, tabulate
from mortise.compiler.passes.quantised.products import Parts, parts_of
from mortise.compiler.sizes.symbolic import Index, Quotient, ceil_div, indices_of
from mortise.compiler.weights import Weight

_LEAST_BLOCK = 16
_PLAIN_BLOCK = 128
"""For scales that hold for a whole column: repeating them this often adds 3% to int8 weights."""


def weight_only_product(form: MatMul) -> Tensor | None:
    left, right = form.operands
    step, column = right.position[-2:]
    parts = parts_of(_without_casts(right[right.position]))
    if parts is None or not (isinstance(step, Index) and isinstance(column, Index)):
        return None
    value, bits = parts.value, bit_width(parts.value.dtype)
    if not isinstance(value, Load) or not isinstance(value.tensor.form, Constant) or bits > 8:
        return None
    weight, block = value.tensor.form.weight, _block_size(parts, step)
    transposed = value.sizes == (step, column)
    order = (step, column) if transposed else (column, step)
    whole = value.sizes == order and weight.shape == tuple(index.extent for index in order)
    if not whole or block is None or not parts.zero.indices | parts.scale.indices <= {step, column}:
        return None

    def per_block(expr: Expr) -> Tensor:
        shape = column.extent, ceil_div(step.extent, block)
        return tabulate(shape, lambda at: substitute(expr, (column, step), (at[0], at[1] * block)))

    scales, zeros = per_block(parts.scale), per_block(parts.zero.cast(F32) - lowest(value.dtype))
    if not (is_static(scales) and is_static(zeros)):
        return None
    key = "blocks", transposed, block
    packed = weight.derived(key, partial(_pack, weight, transposed, block))
    return weight_only_matmul(left, from_weight(packed), scales, zeros, bits, may_round_left=False)


def _without_casts(expr: Expr) -> Expr:
    """A model of half precision rounds dequantised weights, and the product widens them."""
    while (inner := definition(expr)).operation == "cast" and inner.dtype in FLOATS:
        expr = inner.operands[0]
    return expr


def _block_size(parts: Parts, step: Index) -> int | None:
    """For how many steps in a row the scale and the zero point stay the same."""
    sizes = {size for part in walk(parts.zero, parts.scale) for size in part.sizes}
    moving = {size for size in sizes if step in indices_of(size)}
    if not moving:
        return _PLAIN_BLOCK
    size = moving.pop()
    if moving or not isinstance(size, Quotient) or size.operands[0] is not step:
        return None
    block = size.operands[1]
    return block if isinstance(block, int) and block % _LEAST_BLOCK == 0 else None


def _pack(weight: Weight, transposed: bool, block: int) -> Weight:
    lines = weight.array().T if transposed else weight.array()
    bits, (columns, depth) = bit_width(weight.dtype), lines.shape
    unsigned = np.zeros((columns, depth + -depth % block), U8)
    unsigned[:, :depth] = (lines.view(U8) ^ _sign_bit(weight.dtype)) & ((1 << bits) - 1)
    fields = unsigned.reshape(columns, -1, block * bits // 8, 8 // bits)
    packed = Weight(reduce(or_, (fields[..., n] << (n * bits) for n in range(8 // bits))))
    weight.release(partial(_unpack, packed, weight.dtype, depth, transposed))
    return packed


def _unpack(packed: Weight, dtype: DType, depth: int, transposed: bool) -> Array:
    bits = bit_width(dtype)
    fields = (packed.array()[..., None] >> np.arange(0, 8, bits, dtype=U8)) & ((1 << bits) - 1)
    lines = fields.reshape(packed.shape[0], -1)[:, :depth] ^ _sign_bit(dtype)
    return np.ascontiguousarray(lines.T if transposed else lines).view(dtype)


def _sign_bit(dtype: DType) -> int:
    """Flipping it turns a value into its distance from the lowest."""
    return -int(lowest(dtype))
