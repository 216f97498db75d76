"""Launches attention's kernels. The number of queries decides which of them a run uses."""

from functools import partial

from mortise.compiler.problems.attention import AttentionProblem
from mortise.compiler.schedule.layout import ArenaBuffer
from mortise.compiler.sizes.symbolic import flag, minimum
from mortise.providers.simd.kernels.attention import FusedAttention
from mortise.providers.simd.kernels.decoding_attention import (
    JoinStretches,
    PartialAttention,
    partial_bytes,
)
from mortise.providers.simd.planning.plan import SimdPlan

_FEW_QUERIES = 3
"""So few cannot repay the packing of the keys and values."""


def plan_attention(plan: SimdPlan, problem: AttentionProblem) -> None:
    plan.layout.place(problem.step.output, problem.axis_order)
    (heads, queries, keys, _, columns), origins = problem.extents, problem.step.all_origins
    are_many = flag(queries - _FEW_QUERIES)
    if are_many != 0:
        with plan.only_if(are_many):
            plan.launch(partial(FusedAttention.of, problem, plan.target), origins, problem.flops)
    if are_many != 1:
        room = ArenaBuffer(partial_bytes(heads, minimum(queries, _FEW_QUERIES), keys, columns))
        with plan.only_if(1 - are_many):
            for kernel, flops in ((PartialAttention, problem.flops), (JoinStretches, 0)):
                plan.launch(partial(kernel.of, problem, room), origins, flops)
