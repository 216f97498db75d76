"""The columns of a state never meet, so an item takes one vector of them through all tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.linear_attention import LinearAttention
from mortise.compiler.kernel.builder import Int, Value
from mortise.compiler.routines.planner import Routine, RoutinePlanner
from mortise.compiler.routines.work_group import Access, WorkGroup, locate
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.symbolic import ceil_div


def plan_linear_attention(planner: RoutinePlanner, step: Step, form: LinearAttention) -> None:
    operands = [planner.stored(operand) for operand in step.operands]

    batch, heads, _, width = step.output.shape
    tokens, group, depth = step.operands[1].output.shape[2:]
    routine: Callable[..., Routine] = partial(
        _StateUpdates,
        corrects=form.corrects,
        keeps_states=form.keeps_states,
        items=batch * heads * ceil_div(width, planner.lanes),
        item_cost=4 * tokens * depth * (group + 2),
        cooperative=False,
    )
    planner.launch(step, lambda of: routine(*map(of, (*operands, step.output))))


@dataclass(frozen=True)
class _StateUpdates(Routine):
    first: Access
    queries: Access
    keys: Access
    gates: Access
    values: Access
    rates: Access
    target: Access
    """Its first rows are also where the state lives between tokens."""
    keeps_states: bool
    corrects: bool

    def emit(self, group: WorkGroup, item: Value) -> None:
        k, target = group.k, self.target
        *head, span = locate(group, item, (*target.shape[:2], target.shape[3]), 2)
        tokens, group_heads, depth = map(k.size, self.queries.shape[2:])
        zero = k.value(0, F32, group.lanes)

        def gated(token: Int, row: Int) -> Value:
            return target.load(k, *head, row, span) * self.gates.load(k, *head, token, row)

        with k.loop(0, depth) as row:
            target.store(k, (*head, row, span), self.first.load(k, *head, row, span))
        with k.loop(0, tokens) as token:
            update = self.values.load(k, *head, token, span)
            if self.corrects:
                recalled = k.variable(zero)
                with k.loop(0, depth) as row:
                    recalled.value += gated(token, row) * self.keys.load(k, *head, token, row)
                update = (update - recalled.value) * self.rates.load(k, *head, token)
            with k.loop(0, depth) as row:
                state = gated(token, row) + update * self.keys.load(k, *head, token, row)
                target.store(k, (*head, row, span), state)
                if self.keeps_states:
                    kept = (token + 1) * depth + tokens * group_heads + row
                    target.store(k, (*head, kept, span), state)
            with k.loop(0, group_heads) as query_head:
                output = k.variable(zero)
                with k.loop(0, depth) as row:
                    query = self.queries.load(k, *head, token, query_head, row)
                    output.value += target.load(k, *head, row, span) * query
                row = token * group_heads + query_head + depth
                target.store(k, (*head, row, span), output.value)
