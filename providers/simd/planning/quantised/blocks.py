"""Plans products with weights in blocks, and packs those weights."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from mortise.compiler.dtypes import U8, U32, Array, DType
from mortise.compiler.ir.interpreter import interpret, static_shape
from mortise.compiler.ir.quantised_anchors import WeightOnlyMatMul
from mortise.compiler.schedule.constants import constant_key
from mortise.compiler.schedule.layout import ArenaBuffer, Binding, Buffer, PreparedBuffer
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.indexing import unflatten
from mortise.compiler.sizes.symbolic import Index, ceil_div, product
from mortise.providers.simd.kernels.quantised.block_gemm import (
    BlockGemm,
    BlockValues,
    Panels,
    Values,
    choose_tile,
    tile_function,
)
from mortise.providers.simd.planning.plan import SimdPlan
from mortise.providers.simd.planning.quantised.functions import by_height

_laid_out: WeakKeyDictionary[SimdPlan, dict[object, Buffer]] = WeakKeyDictionary()
"""Left operands, which several products of a plan may share."""


class _Packed(NamedTuple):
    buffer: Buffer
    panels: Panels
    zero: float | None


def plan_block_matmul(plan: SimdPlan, step: Step, form: WeightOnlyMatMul) -> None:
    left, codes, scales, zeros = step.operands
    columns, blocks, code_bytes = static_shape(codes.output.shape)
    tile = choose_tile(plan.target)
    packed = _packed(plan, codes, scales, zeros, tile.width)
    block = code_bytes * 8 // form.bits
    values = Values(plan.target, form.bits, block, form.may_round_left, packed.zero)
    functions = by_height(tile_function, tile.rows, values, packed.panels)
    laid_out = _lay_out(plan, left, values)
    plan.layout.place(step.output)
    leading = step.output.shape[:-1]
    batch, row, column = Index(0, 1), Index(1, product(leading)), Index(2, columns)
    at = (*unflatten(row, leading), column)

    def describe(bind: Binding) -> BlockGemm:
        return BlockGemm(
            *(tile, batch, row, column, bind(step.at(at)), bind.element(step.output, at)),
            *(values, blocks, packed.panels.record_bytes),
            *map(bind.slot, (laid_out, packed.buffer, functions)),
        )

    plan.launch(describe, step.origins, 2 * step.output.size * left.output.shape[-1])


def _lay_out(plan: SimdPlan, left: Step, values: Values) -> Buffer:
    *leading, depth = left.output.shape
    row, step = Index(0, product(leading)), Index(1, depth)
    element = left.at((*unflatten(row, leading), step))
    known, key = _laid_out.setdefault(plan, {}), (element, row, step, values)
    if key not in known:
        known[key] = out = ArenaBuffer(values.nbytes(row.extent, ceil_div(depth, values.block)))
        plan.launch(
            lambda bind: BlockValues(values, row, step, bind(element), bind.slot(out)), left.origins
        )
    return known[key]


def _packed(plan: SimdPlan, codes: Step, scales: Step, zeros: Step, width: int) -> _Packed:
    constants = [constant_key(step) for step in (codes, scales, zeros)]
    keys = [
        (step.output.shape, step.body) if constant is None else constant[1]
        for step, constant in zip((codes, scales, zeros), constants, strict=True)
    ]
    make = partial(_pack, plan, codes, scales, zeros, width)
    return constants[0][0].derived(("blocks", *keys, width), make) if constants[0] else make()


def _pack(plan: SimdPlan, codes: Step, scales: Step, zeros: Step, width: int) -> _Packed:
    code_values, scale_values, zero_values = interpret([x.output for x in (codes, scales, zeros)])
    columns, blocks, code_bytes = code_values.shape
    zero = float(zero_values.flat[0]) if (zero_values == zero_values.flat[0]).all() else None
    with np.errstate(invalid="ignore"):
        if zero is None and (zero_values.astype(U8) == zero_values).all():
            zero_values = zero_values.astype(U8)
    zero_type = zero_values.dtype if zero is None else None
    panels = Panels(code_bytes, width, scale_values.dtype, zero_type)
    memory = plan.slabs.zeros((-(-columns // width), blocks, panels.record_bytes), U8)

    def part(start: int, stop: int, dtype: DType) -> Array:
        """As `[panel, column, block, element]`."""
        elements = memory[..., start:stop].view(dtype)
        return elements.reshape(len(memory), blocks, -1, width).transpose(0, 3, 1, 2)

    def fill(place: Array, source: Array) -> Callable[[], Array]:
        for number, panel in enumerate(place):
            piece = np.ascontiguousarray(source[number * width : (number + 1) * width])
            panel[: len(piece)] = piece.view(place.dtype).reshape(len(piece), blocks, -1)
        return partial(_unpack, place, columns)

    restore_codes = fill(part(0, panels.scales_at, U32), code_values)
    restore_scales = fill(part(panels.scales_at, panels.zeros_at, panels.scale_type), scale_values)
    if zero_type is not None:
        fill(part(panels.zeros_at, panels.record_bytes, zero_type), zero_values)
    _release(codes, code_values, restore_codes)
    _release(scales, scale_values, restore_scales)
    return _Packed(PreparedBuffer(memory), panels, zero)


def _unpack(place: Array, columns: int) -> Array:
    return np.ascontiguousarray(place).reshape(-1, *place.shape[2:])[:columns]


def _release(step: Step, values: Array, restore: Callable[[], Array]) -> None:
    """Drop the weight that `values` were, unless they were computed from it."""
    if constant := constant_key(step):
        weight = constant[0]
        dtype, shape = weight.dtype, weight.shape
        whole = values.nbytes == weight.nbytes and values.flags.c_contiguous
        if whole and np.may_share_memory(values, weight.array()):
            weight.release(lambda: restore().view(dtype).reshape(shape))
