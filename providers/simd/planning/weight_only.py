"""Packs block-quantised weights in the layout that `WeightOnlyMicroKernel` describes."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mortise.compiler.dtypes import U8, Array, DType
from mortise.compiler.ir.interpreter import interpret
from mortise.compiler.ir.quantised_anchors import WeightOnlyMatMul
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.ir.tensor import from_weight
from mortise.compiler.schedule.constants import constant_key
from mortise.compiler.schedule.layout import Buffer, PreparedBuffer
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import unflatten
from mortise.compiler.sizes.symbolic import Size
from mortise.compiler.weights import Weight
from mortise.providers.simd.microkernels.weight_only import WeightOnlyMicroKernel
from mortise.providers.simd.microkernels.weight_only_matrix import WeightOnlyMatrixKernel
from mortise.providers.simd.native.target import Target
from mortise.providers.simd.planning.narrow_weights import narrowest
from mortise.providers.simd.planning.plan import SimdPlan

_LARGE = 2 << 20
"""From so many bytes, weights come from main memory, and their first window is little of them."""


class _PackedPart(NamedTuple):
    """Where the quantised values or the scales lie in the panels, from which they are read back."""

    place: Array
    """By panel, column, block and word."""
    steps: Weight
    """The whole panels, in the part's element type."""
    start: int
    """Its offset in a step, in such elements."""
    columns: int

    def restored(self, values: DType, dtype: DType, shape: tuple[int, ...]) -> Array:
        rows = np.ascontiguousarray(self.place).reshape(-1, *self.place.shape[2:])
        return (
            rows[: self.columns]
            .view(self.steps.dtype)
            .astype(values, copy=False)
            .view(dtype)
            .reshape(shape)
        )

    def element(self, dtype: DType, offset: Size) -> Expr:
        _, nr, blocks, words = self.place.shape
        parts = self.place.itemsize // self.steps.dtype.itemsize
        column, block, word, part = unflatten(offset, (self.columns, blocks, words, parts))
        within = self.start + (word * nr + column % nr) * parts + part
        return from_weight(self.steps)[column // nr, block, within].cast(dtype)


def weight_only_kernel(
    target: Target, bits: int, block: int, *, quantises_a: bool
) -> WeightOnlyMicroKernel:
    matrix = WeightOnlyMatrixKernel.where_fast(target, bits, block) if quantises_a else None
    return matrix or WeightOnlyMicroKernel.of(target, bits, block, quantises_a=quantises_a)


def pack_weight_only(
    plan: SimdPlan, step: Step, form: WeightOnlyMatMul
) -> tuple[WeightOnlyMicroKernel, Buffer]:
    parts, block = step.operands[1:], estimate(form.block)
    micro = weight_only_kernel(plan.target, form.bits, block, quantises_a=form.may_round_left)
    constants = list(map(constant_key, parts))
    keys = [c[1] if c else (x.output.shape, x.body) for x, c in zip(parts, constants, strict=True)]
    make = partial(_pack, plan, parts, micro)
    return constants[0][0].derived((micro, *keys), make) if constants[0] else make()


def _pack(
    plan: SimdPlan, parts: tuple[Step, ...], micro: WeightOnlyMicroKernel
) -> tuple[WeightOnlyMicroKernel, Buffer]:
    quantised, scales, zeros = interpret([part.output for part in parts])
    (columns, blocks, _), nr = quantised.shape, micro.nr
    narrow = narrowest(scales, plan.target)
    is_large = plan.target.is_amd and quantised.nbytes >= _LARGE
    micro = replace(micro, scale_type=narrow.dtype, is_large=is_large)
    if (zeros == zeros.flat[0]).all():
        micro = replace(micro, zero_point=float(zeros.flat[0]))
    else:
        with np.errstate(invalid="ignore"):
            zeros = zeros.astype(U8) if (zeros.astype(U8) == zeros).all() else zeros
        micro = replace(micro, zero_type=zeros.dtype)
    memory = plan.slabs.zeros((-(-columns // nr), blocks, micro.b_step_bytes), U8)

    def fill(start: int, stop: int, dtype: DType, source: Array) -> _PackedPart:
        """Fills these bytes of each step."""
        place = memory[..., start:stop].view(dtype).reshape(len(memory), blocks, -1, nr)
        place = place.transpose(0, 3, 1, 2)
        for number, panel in enumerate(place):
            piece = np.ascontiguousarray(source[number * nr : (number + 1) * nr])
            panel[: len(piece)] = piece.view(dtype).reshape(len(piece), blocks, -1)
        steps = Weight(memory.view(source.dtype))
        return _PackedPart(place, steps, start // source.itemsize, columns)

    _release(parts[0], quantised, fill(0, micro.scales_at, micro.word, quantised))
    _release(parts[1], scales, fill(micro.scales_at, micro.zeros_at, narrow.dtype, narrow))
    if micro.zero_type is not None:
        fill(micro.zeros_at, micro.b_step_bytes, zeros.dtype, zeros)
    return micro, PreparedBuffer(memory)


def _release(step: Step, values: Array, part: _PackedPart) -> None:
    """Drop the weight that `values` were, unless they were computed from it."""
    if constant := constant_key(step):
        weight = constant[0]
        dtype, shape = weight.dtype, weight.shape
        whole = values.nbytes == weight.nbytes and values.flags.c_contiguous
        if whole and np.may_share_memory(values, weight.array()):
            weight.release(partial(part.restored, values.dtype, dtype, shape))
            weight.packed_element = partial(part.element, dtype) if values.dtype == dtype else None
