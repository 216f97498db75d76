"""Chooses a schedule for attention."""

from mortise.compiler.ir import anchors
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import unflatten
from mortise.compiler.sizes.symbolic import Index, product
from mortise.providers.simd.kernels.attention import FusedAttention
from mortise.providers.simd.kernels.tile import choose_tile, tile_of
from mortise.providers.simd.planning.plan import SimdPlan

_SCORE_VECTORS = 2
"""The number of keys is rarely known or round, so a narrow tile wastes the least."""


def plan_attention(plan: SimdPlan, step: Step, form: anchors.Attention) -> None:
    queries, keys, values, scores = step.operands
    *heads, query_count, columns = step.output.shape
    rank = step.output.rank
    # Models put the heads side by side next; in this order that moves nothing.
    plan.layout.place(step.output, (0, 2, 1, 3) if rank == 4 else range(rank))
    extents = product(heads), query_count, *reversed(keys.output.shape[-2:]), columns
    head, query, key, feature, column = (Index(n, extent) for n, extent in enumerate(extents))
    at = unflatten(head, heads)
    tiles = tile_of(plan.target, _SCORE_VECTORS), choose_tile(plan.target, estimate(columns))

    def describe(bind: Binding) -> FusedAttention:
        return FusedAttention(
            *tiles,
            bind.slot(plan.tile_functions(tiles[0])),
            bind.slot(plan.tile_functions(tiles[1])),
            *(head, query, key, feature, column),
            queries=bind(queries.at((*at, query, feature))),
            keys=bind(keys.at((*at, feature, key))),
            values=bind(values.at((*at, key, column))),
            scores=bind(scores.at((*at, query, key))),
            nan_is_zero=form.nan_is_zero,
            guards_values=form.guards_values,
            body=bind(step.at((*at, query, column))),
            target=bind.element(step.output, (*at, query, column)),
        )

    origins = [name for part in (*step.operands, step) for name in part.origins]
    plan.launch(describe, origins, 2 * product(extents[:3]) * (feature.extent + columns))
