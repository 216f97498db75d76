"""Chooses the micro-kernel for a GEMM problem, and prepares the operands for it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from mortise.compiler.dtypes import F32, U8
from mortise.compiler.ir.quantised_anchors import WeightOnlyMatMul
from mortise.compiler.ir.scalar import Load, Read, when
from mortise.compiler.problems.convolution import ConvProblem
from mortise.compiler.problems.gemm import GemmProblem
from mortise.compiler.problems.k_groups import k_group_of
from mortise.compiler.schedule.constants import constant_key
from mortise.compiler.schedule.layout import ArenaBuffer, Binding
from mortise.compiler.sizes import symbolic
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import stride_along, unflatten
from mortise.compiler.sizes.symbolic import Index, Size
from mortise.providers.simd.kernels.gemm import Gemm, GemmOutput
from mortise.providers.simd.kernels.pack_a import PackA
from mortise.providers.simd.kernels.quantised_gemm import SHORT_SUM, QuantisedGemm
from mortise.providers.simd.microkernels.broadcast import BroadcastMicroKernel
from mortise.providers.simd.microkernels.in_place import InPlaceMicroKernel
from mortise.providers.simd.microkernels.instructions import PACKED_KERNELS, best_instruction
from mortise.providers.simd.microkernels.interface import MicroKernel
from mortise.providers.simd.microkernels.matrix import MatrixMicroKernel
from mortise.providers.simd.native.target import Target
from mortise.providers.simd.planning.corrections import pack_saturation_safe
from mortise.providers.simd.planning.narrow_weights import in_16_bits
from mortise.providers.simd.planning.packing import (
    PackedB,
    pack_column_sums,
    pack_panels,
    pack_steps,
    pack_words,
)
from mortise.providers.simd.planning.plan import SimdPlan
from mortise.providers.simd.planning.weight_only import pack_weight_only


class _LeftOperand(NamedTuple):
    """Where the driver finds A."""

    first: Callable[[Binding], Read]
    """Gives the first element of a row."""
    step: Index
    step_offset: Size | None
    """In elements, or None if the steps are adjacent."""


def plan_gemm(plan: SimdPlan, problem: GemmProblem) -> None:
    plan.launch(schedule_gemm(plan, problem), problem.origins, problem.flops)


def schedule_gemm(
    plan: SimdPlan, problem: GemmProblem, *, is_alone: bool = True
) -> Callable[[Binding], Gemm]:
    """Launches whatever the operands need, and gives the function that describes the kernel.

    A GEMM that is part of another kernel needs dense rows, which it reads in place.
    """
    for step in problem.steps:
        plan.layout.place(step.output, problem.axis_order)
    micro, bs = _choose_and_pack(plan, problem, may_pack_a=is_alone)
    if micro.packs_a:
        a = _packed_left(plan, problem, micro)
    elif (found := _left_in_place(plan, problem, micro.k_group)) and (
        is_alone or found.step_offset is None
    ):
        a = found
    else:
        a = _copied_left(plan, problem, micro.k_group, is_dense=not is_alone)
    if isinstance(micro, InPlaceMicroKernel):
        micro = replace(micro, indirect=a.step_offset is not None)
    is_quantised = problem.dtype == U8 or isinstance(problem.step.anchor, WeightOnlyMatMul)

    def describe(bind: Binding) -> Gemm:
        outputs = []
        siblings = zip(problem.steps, bs, problem.widths, strict=True)
        for step, (panels, corrections), width in siblings:
            at = problem.output_position(column := Index(3, width))
            body, target = bind(step.at(at)), bind.element(step.output, at)
            corrections_slot = None if corrections is None else bind.slot(corrections)
            outputs.append(GemmOutput(column, bind.slot(panels), body, target, corrections_slot))
        return (QuantisedGemm if is_quantised else Gemm)(
            micro=micro,
            micro_slot=bind.slot(micro),
            batch=problem.batch,
            row=problem.row,
            step=a.step,
            a=a.first(bind),
            a_offset=a.step_offset,
            outputs=tuple(outputs),
            has_many_threads=plan.options.has_many_threads,
        )

    return describe


def pack_weights(plan: SimdPlan, problem: GemmProblem) -> None:
    """Packs constant right operands ahead of `plan_gemm`, which then finds them packed."""
    _choose_and_pack(plan, problem, may_pack_a=True)


def _choose_and_pack(
    plan: SimdPlan, problem: GemmProblem, *, may_pack_a: bool
) -> tuple[MicroKernel, Sequence[PackedB]]:
    if isinstance(anchor := problem.step.anchor, WeightOnlyMatMul):
        weight_only, panels = pack_weight_only(plan, problem.step, anchor)
        return weight_only, [PackedB(panels)]
    target, rights, batch_rank = plan.target, problem.rights, len(problem.batch_shape)
    for kind in PACKED_KERNELS if may_pack_a else ():
        if kind.a_type == problem.dtype and (packed := kind.for_target(target)):
            return packed, [PackedB(pack_steps(plan, x, batch_rank, packed)) for x in rights]
    columns, is_exact = estimate(problem.widths[0]), problem.widths == [estimate(problem.widths[0])]
    if matrix := _matrix_kernel(target, problem):
        return matrix, [PackedB(pack_words(plan, x, batch_rank, matrix)) for x in rights]
    for may_saturate in (True, False):
        dot = best_instruction(target, problem.dtype, may_saturate=may_saturate)
        has_sums = bool(dot.a_bias) and all(map(constant_key, rights))
        micro = BroadcastMicroKernel.for_columns(
            target, columns, dot, exact=is_exact, has_column_sums=has_sums
        )
        if not dot.saturates:
            break
        if safe := pack_saturation_safe(plan, rights[0], batch_rank, micro):
            return micro, [safe]
    if dot.b_type == F32:
        narrow = tuple(in_16_bits(right, target) for right in rights)
        if len({right.output.dtype for right in narrow}) == 1:
            rights, micro = narrow, replace(micro, b_storage=narrow[0].output.dtype)
    grouped = dot.b_type if micro.k_group > 1 else None
    return micro, [
        PackedB(
            pack_panels(plan, x, batch_rank, micro.nr, grouped),
            pack_column_sums(plan, x, batch_rank, micro) if micro.has_column_sums else None,
        )
        for x in rights
    ]


def _matrix_kernel(target: Target, problem: GemmProblem) -> MatrixMicroKernel | None:
    """It needs constant weights, and sums that fill its words."""
    terms = estimate(symbolic.product((*problem.tap_shape, problem.depth)))
    if problem.dtype == U8 and terms <= SHORT_SUM * k_group_of(U8):  # B then stays in registers.
        return None
    micro = MatrixMicroKernel.for_matrix(target, problem.dtype, terms, estimate(problem.widths[0]))
    suits = micro and problem.depth % micro.k_group == 0 and all(map(constant_key, problem.rights))
    return micro if suits else None


def can_read_in_place(plan: SimdPlan, problem: GemmProblem) -> bool:
    return _left_in_place(plan, problem, k_group_of(problem.dtype)) is not None


def _left_in_place(plan: SimdPlan, problem: GemmProblem, k_group: int) -> _LeftOperand | None:
    left, layout = problem.left, plan.layout
    if not isinstance(left.body, Load):
        return None
    per_word = k_group * problem.dtype.itemsize // left.output.dtype.itemsize
    along = left.output.position[problem.depth_axis]
    if per_word > 1:
        offset = layout.offset(left.body.tensor, left.body.sizes)
        is_dense = isinstance(along, Index) and stride_along(offset, along) == 1
        if problem.depth % per_word != 0 or not is_dense:
            return None
    if isinstance(problem, ConvProblem):
        is_nhwc = problem.has_few_channels or problem.reads_nhwc(layout)
        if problem.is_padded or not is_nhwc:
            return None
    shape = *problem.tap_shape, symbolic.ceil_div(problem.depth, k_group)
    *taps, word = unflatten(step := Index(2, symbolic.product(shape)), shape)
    element = problem.left_at(tuple(taps), word * per_word)
    if not isinstance(element, Load):  # The only word of a constant has become a number.
        return None
    offset = layout.offset(element.tensor, element.sizes)
    terms = (
        []
        if isinstance(offset, int)
        else [symbolic.product(atoms) * n for atoms, n in offset.terms]
    )
    step_offset = symbolic.total(term for term in terms if step in symbolic.indices_of(term))
    if symbolic.has_lookups(step_offset) or not symbolic.indices_of(step_offset) <= {step}:
        return None
    is_adjacent = step_offset == step * per_word or step.extent == 1

    def first(bind: Binding) -> Read:
        read = cast(Read, bind(element))
        return Read(read.slot, read.dtype, read.offset - step_offset)

    return _LeftOperand(first, step, None if is_adjacent else step_offset)


def _copied_left(
    plan: SimdPlan, problem: GemmProblem, k_group: int, *, is_dense: bool
) -> _LeftOperand:
    """Writing a convolution's padding out costs less than one tap, and spares all tests for it."""
    order: Sequence[int] | None = problem.axis_order
    if problem.depth % k_group != 0:
        problem = problem.with_left_in_words()
    if isinstance(problem, ConvProblem):
        problem = problem.with_explicit_padding()
        if problem.has_few_channels and problem.dtype == F32 and not is_dense:
            order = None
    copy = _left_in_place(plan, replace(problem, left=plan.stored(problem.left, order)), k_group)
    assert copy is not None
    return copy


def _packed_left(plan: SimdPlan, problem: GemmProblem, micro: MicroKernel) -> _LeftOperand:
    batch, row, shape = problem.batch, problem.row, (*problem.tap_shape, problem.depth)
    *taps, k = unflatten(term := Index(2, symbolic.product(shape)), shape)
    element, steps = problem.left_at(tuple(taps), k), symbolic.ceil_div(term.extent, micro.k_group)
    if isinstance(problem, ConvProblem):
        element = when(problem.is_inside(tuple(taps)), element, problem.padding)
    rows, row_bytes = symbolic.round_up(row.extent, micro.mr), steps * micro.a_step_bytes
    if (key := (micro, batch, row, term, element)) not in plan.packed_lefts:
        plan.packed_lefts[key] = out = ArenaBuffer(batch.extent * rows * row_bytes)
        describe = partial(PackA, micro, batch, row, term)
        plan.launch(lambda bind: describe(bind(element), bind.slot(out)), problem.left.origins)
    packed, offset = plan.packed_lefts[key], (batch * rows + row) * row_bytes
    return _LeftOperand(lambda bind: bind.read(packed, U8, offset), Index(2, steps), None)
