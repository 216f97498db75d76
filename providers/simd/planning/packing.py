"""Packs right operands into panels: once if they are constant, and otherwise by a launch."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import numpy as np

from mortise.compiler.dtypes import I8, I32, U8, Array, DType
from mortise.compiler.ir.interpreter import interpret
from mortise.compiler.ir.scalar import Expr, at_least, when
from mortise.compiler.ir.tensor import from_weight
from mortise.compiler.problems.k_groups import constant_in_words, in_words
from mortise.compiler.schedule.constants import constant_key
from mortise.compiler.schedule.layout import Buffer, PreparedBuffer
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.indexing import Shape, unflatten
from mortise.compiler.sizes.symbolic import Size, ceil_div, product
from mortise.compiler.weights import Weight
from mortise.providers.simd.microkernels.in_place import InPlaceMicroKernel
from mortise.providers.simd.microkernels.packed import PackedMicroKernel
from mortise.providers.simd.planning.plan import SimdPlan


class PackedB(NamedTuple):
    panels: Buffer
    corrections: Buffer | None = None


def pack_panels(
    plan: SimdPlan, matrix: Step, batch_rank: int, width: int, grouped_as: DType | None = None
) -> Buffer:
    """From `[*batch, *depth, columns]` to `[*batch, panel, *depth, width]`, padded with zeros.

    With `grouped_as`, the elements get that type, and each K group becomes one word.
    """
    constant = constant_key(matrix)
    if constant and grouped_as is not None:
        to_words = partial(constant_in_words, dtype=grouped_as)
        return pack_derived(plan, matrix, batch_rank, width, grouped_as, to_words)
    if constant:
        weight, key = constant
        make = partial(_pack_and_release, plan, matrix, batch_rank, width, weight)
        return weight.derived(("panels", key, batch_rank, width), make)
    if grouped_as is not None:
        matrix = in_words(matrix, matrix.output.rank - 2)
    *leading, columns = matrix.output.shape

    def element(at: Shape) -> Expr:
        column = at[batch_rank] * width + at[-1]
        value = matrix.at((*at[:batch_rank], *at[batch_rank + 1 : -1], column))
        return when(at_least(columns - 1, column), value, 0)

    shape = (*leading[:batch_rank], ceil_div(columns, width), *leading[batch_rank:], width)
    packed = plan.compute(matrix.rearranged(shape, element), range(len(shape)))
    return plan.layout.place(packed).buffer


def pack_steps(plan: SimdPlan, matrix: Step, batch_rank: int, micro: PackedMicroKernel) -> Buffer:
    """Panels in which each column has the elements of one step side by side."""
    *leading, columns = matrix.output.shape
    terms, group = leading[batch_rank:], micro.k_group

    def element(at: Shape) -> Expr:
        term = at[-2] * group + at[-1] % group
        value = matrix.at((*at[:-2], *unflatten(term, terms), at[-1] // group))
        dtype = I8 if micro.a_type == U8 else micro.a_type
        return when(at_least(product(terms) - 1, term), value.cast(dtype), 0)

    shape = *leading[:batch_rank], ceil_div(product(terms), group), columns * group
    return pack_panels(plan, matrix.rearranged(shape, element), batch_rank, micro.nr * group)


def pack_words(plan: SimdPlan, matrix: Step, batch_rank: int, micro: InPlaceMicroKernel) -> Buffer:
    """Panels of a constant matrix, in the words of the kernel's instruction."""
    dtype, word = micro.dot.b_type, micro.dot.word
    to_words = partial(constant_in_words, dtype=dtype, word=word)
    return pack_derived(plan, matrix, batch_rank, micro.nr, (dtype, word), to_words)


def pack_column_sums(
    plan: SimdPlan, matrix: Step, batch_rank: int, micro: InPlaceMicroKernel
) -> Buffer:
    """What the instruction's bias takes from the sums of each column of a constant matrix."""
    bias = micro.dot.a_bias

    def derive(values: Array) -> Array:
        depth = tuple(range(batch_rank, values.ndim - 1))
        sums: Array = values.astype(I8, copy=False).sum(depth, I32)
        return sums * bias

    return pack_derived(plan, matrix, batch_rank, micro.nr, ("column sums", bias), derive)


def pack_derived(
    plan: SimdPlan,
    matrix: Step,
    batch_rank: int,
    width: int,
    name: Hashable,
    derive: Callable[[Array], Array],
) -> Buffer:
    """Panels of `derive(matrix)`, for a constant matrix. `name` stands for the function."""
    constant = constant_key(matrix)
    assert constant is not None

    def make() -> Buffer:
        with np.errstate(all="ignore"):
            values = derive(interpret([matrix.output])[0])
        return PreparedBuffer(as_panels(plan, values, batch_rank, width))

    return constant[0].derived((name, constant[1], batch_rank, width), make)


def as_panels(plan: SimdPlan, values: Array, batch_rank: int, width: int) -> Array:
    batch, depth = values.shape[:batch_rank], values.shape[batch_rank:-1]
    dtype: DType = values.dtype
    packed = plan.slabs.zeros((*batch, math.ceil(values.shape[-1] / width), *depth, width), dtype)
    for number, panel in enumerate(np.moveaxis(packed, batch_rank, 0)):
        columns = values[..., number * width : (number + 1) * width]
        panel[..., : columns.shape[-1]] = columns
    return packed


def _pack_and_release(
    plan: SimdPlan, matrix: Step, batch_rank: int, width: int, weight: Weight
) -> Buffer:
    values = interpret([matrix.output])[0]
    packed = as_panels(plan, values, batch_rank, width)
    order = [int(axis) for axis in np.argsort([-stride for stride in values.strides])]
    rearranged_only = (
        values.nbytes == weight.nbytes
        and values.dtype == weight.dtype
        and values.transpose(order).flags.c_contiguous
        and np.may_share_memory(values, weight.array())
    )
    if rearranged_only:
        panels = np.moveaxis(packed, batch_rank, 0)
        weight.release(partial(_unpack, panels, values.shape[-1], order, weight.shape))
        weight.packed_element = partial(_element, Weight(packed), values.shape, order, batch_rank)
    return PreparedBuffer(packed)


def _element(panels: Weight, shape: Shape, order: list[int], batch_rank: int, offset: Size) -> Expr:
    position = unflatten(offset, [shape[axis] for axis in order])
    *at, column = (position[order.index(axis)] for axis in range(len(order)))
    width = panels.shape[-1]
    return from_weight(panels)[*at[:batch_rank], column // width, *at[batch_rank:], column % width]


def _unpack(panels: Array, columns: int, order: list[int], shape: tuple[int, ...]) -> Array:
    matrix = np.concatenate(list(panels), axis=-1)[..., :columns]
    return np.ascontiguousarray(matrix.transpose(order)).reshape(shape)
