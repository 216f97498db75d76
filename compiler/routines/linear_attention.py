"""The columns of a state never meet, so an item takes one vector of them through all tokens."""

from dataclasses import dataclass

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.linear_attention import LinearAttention
from mortise.compiler.kernel.builder import Int, Value
from mortise.compiler.routines.planner import RoutinePlanner, origins_of
from mortise.compiler.routines.work_group import Access, WorkGroup, grid_of, locate
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, product


def plan_linear_attention(planner: RoutinePlanner, step: Step, form: LinearAttention) -> None:
    operands = [planner.stored(operand) for operand in step.operands]

    def describe(bind: Binding) -> _LinearAttention:
        first, queries, keys, gates, values, rates = (Access.of(bind, x) for x in operands)
        return _LinearAttention(
            *(first, queries, keys, gates, values, rates if form.corrects else None),
            *(Access.of(bind, step.output), form.keeps_states, planner.lanes),
        )

    planner.launch(describe, origins_of(step))


@dataclass(frozen=True)
class _LinearAttention:
    first: Access
    queries: Access
    keys: Access
    gates: Access
    values: Access
    rates: Access | None
    target: Access
    """Its first rows are also where the state lives between tokens."""
    keeps_states: bool
    lanes: int

    cooperative = False

    @property
    def _grid(self) -> Shape:
        batch, heads, _, width = self.target.shape
        return batch, heads, width

    @property
    def items(self) -> Size:
        return product(grid_of(self._grid, self.lanes, 2))

    @property
    def item_cost(self) -> Size:
        tokens, group_heads, depth = self.queries.shape[2:]
        return 4 * tokens * depth * (group_heads + 2)

    def emit(self, group: WorkGroup, item: Value) -> None:
        k, target = group.k, self.target
        *head, span = locate(group, item, self._grid, 2)
        tokens, group_heads, depth = map(k.size, self.queries.shape[2:])
        zero = k.value(0, F32, self.lanes)

        def gated(token: Int, row: Int) -> Value:
            return target.load(k, *head, row, span) * self.gates.load(k, *head, token, row)

        with k.loop(0, depth) as row:
            target.store(k, (*head, row, span), self.first.load(k, *head, row, span))
        with k.loop(0, tokens) as token:
            update = self.values.load(k, *head, token, span)
            if self.rates is not None:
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
                target.store(
                    k, (*head, token * group_heads + query_head + depth, span), output.value
                )
