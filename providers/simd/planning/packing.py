"""Right-hand operands as panels: packed once if they are constant, else by a launch."""

import math
from functools import partial

import numpy as np

from mortise.compiler.dtypes import F32, Array
from mortise.compiler.ir.interpreter import interpret, static_shape
from mortise.compiler.ir.scalar import Expr, at_least, when
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.schedule.constants import constant_key
from mortise.compiler.schedule.layout import Buffer, PreparedBuffer
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.formula import ceil_div
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.weights import Weight
from mortise.providers.simd.planning.plan import Plan


def pack_panels(plan: Plan, matrix: Step, batch_rank: int, width: int) -> Buffer:
    """From `[*batch, *depth, columns]` to `[*batch, panel, *depth, width]`, padded with zeros."""
    if constant := constant_key(matrix):
        weight, key = constant
        make = partial(_pack_now, plan, matrix.output, batch_rank, width, weight)
        return weight.derived(("panels", key, batch_rank, width), make)
    *leading, columns = matrix.output.shape

    def element(at: Shape) -> Expr:
        column = at[batch_rank] * width + at[-1]
        value = matrix.at((*at[:batch_rank], *at[batch_rank + 1 : -1], column))
        return when(at_least(columns - 1, column), value, 0)

    shape = (*leading[:batch_rank], ceil_div(columns, width), *leading[batch_rank:], width)
    packed = plan.compute(matrix.rearranged(shape, element), range(len(shape)))
    return plan.layout.place(packed).buffer


def _pack_now(plan: Plan, matrix: Tensor, batch_rank: int, width: int, weight: Weight) -> Buffer:
    values = interpret([matrix])[0]
    shape = static_shape(matrix.shape)
    batch, depth = shape[:batch_rank], shape[batch_rank:-1]
    packed = plan.slabs.zeros((*batch, math.ceil(shape[-1] / width), *depth, width), F32)
    panels = np.moveaxis(packed, batch_rank, 0)
    for number, panel in enumerate(panels):
        columns = values[..., number * width : (number + 1) * width]
        panel[..., : columns.shape[-1]] = columns

    order = [int(axis) for axis in np.argsort([-stride for stride in values.strides])]
    rearranged_only = (
        values.nbytes == weight.nbytes
        and values.dtype == weight.dtype
        and values.transpose(order).flags.c_contiguous
        and np.may_share_memory(values, weight.array())
    )
    if rearranged_only:
        weight.release(partial(_unpack, panels, shape[-1], order, weight.shape))
    return PreparedBuffer(packed)


def _unpack(panels: Array, columns: int, order: list[int], shape: tuple[int, ...]) -> Array:
    matrix = np.concatenate(list(panels), axis=-1)[..., :columns]
    return np.ascontiguousarray(matrix.transpose(order)).reshape(shape)
