"""Chooses a schedule for attention."""

from mortise.compiler.ir import anchors
from mortise.compiler.routines.planner import origins_of
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.indexing import unflatten
from mortise.compiler.sizes.symbolic import Index, product
from mortise.providers.opencl.kernels.attention import FlashAttention
from mortise.providers.opencl.kernels.configs import (
    Config,
    TileConfig,
)
from mortise.providers.opencl.planning.operands import (
    operand,
)
from mortise.providers.opencl.planning.plan import OpenCLPlan


def plan_attention(plan: OpenCLPlan, step: Step, form: anchors.Attention) -> None:
    queries, keys, values = (operand(plan, x) for x in step.operands[:3])
    *heads, query_count, columns = step.output.shape
    # Models put the heads side by side next; in this order that moves nothing.
    plan.layout.store(step.output, (0, 2, 1, 3) if step.output.rank == 4 else None, half=True)
    extents = product(heads), query_count, *reversed(keys.output.shape[-2:]), columns
    head, query, key, feature, column = (Index(n, extent) for n, extent in enumerate(extents))
    at = unflatten(head, heads)

    def describe(bind: Binding, tile: Config) -> FlashAttention:
        assert isinstance(tile, TileConfig)
        return FlashAttention(
            *(tile, head, query, key, feature, column),
            queries=bind(queries.at((*at, query, feature))),
            keys=bind(keys.at((*at, feature, key))),
            values=bind(values.at((*at, key, column))),
            scores=bind(step.operands[3].at((*at, query, key))),
            nan_is_zero=form.nan_is_zero,
            body=bind(step.at((*at, query, column))),
            target=bind.element(step.output, (*at, query, column)),
        )

    plan.add(
        "attention",
        lambda tile: [plan.launch(lambda bind: describe(bind, tile))],
        origins_of(step),
        2 * head.extent * query_count * key.extent * (feature.extent + columns),
        heads=head.extent,
        rows=query_count,
        length=key.extent,
        columns=columns,
    )
