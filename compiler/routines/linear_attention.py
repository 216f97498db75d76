"""A state's columns are independent, so an item takes a few vectors of them through all tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.linear_attention import LinearAttention
from mortise.compiler.kernel.builder import Int, Value, Variable
from mortise.compiler.routines.planner import Routine, RoutinePlanner
from mortise.compiler.routines.work_group import Access, WorkGroup, unravel
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.symbolic import ceil_div

_MOST_VECTORS = 8
"""So many sums hide a CPU's latency, and a row of them fills whole cache lines."""


def plan_linear_attention(planner: RoutinePlanner, step: Step, form: LinearAttention) -> None:
    operands = [planner.stored(operand) for operand in step.operands]

    batch, heads, _, width = step.output.shape
    tokens, group, depth = step.operands[1].output.shape[2:]
    spans = ceil_div(width, planner.lanes)
    vectors = math.gcd(spans, _MOST_VECTORS) if isinstance(spans, int) and planner.lanes > 1 else 1
    routine: Callable[..., Routine] = partial(
        _StateUpdates,
        corrects=form.corrects,
        keeps_states=form.keeps_states,
        vectors=vectors,
        items=batch * heads * (spans // vectors),
        item_cost=(3 + vectors) * tokens * depth * (group + 2),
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
    vectors: int

    def emit(self, group: WorkGroup, item: Value) -> None:
        k, target = group.k, self.target
        batch, heads, _, width = target.shape
        parts = ceil_div(width, group.lanes) // self.vectors
        *head, part = unravel(item, [k.size(n) for n in (batch, heads, parts)])
        spans = [group.span(part * self.vectors + n, k.size(width)) for n in range(self.vectors)]
        tokens, group_heads, depth = map(k.size, self.queries.shape[2:])

        def new_sums() -> list[Variable]:
            return [k.variable(k.value(0, F32, group.lanes)) for _ in spans]

        def load(source: Access, row: Int) -> list[Value]:
            return [source.load(k, *head, row, span) for span in spans]

        def store(row: Int, values: list[Value]) -> None:
            for span, value in zip(spans, values, strict=True):
                target.store(k, (*head, row, span), value)

        def add(sums: list[Variable], values: list[Value], factor: Value) -> None:
            for total, value in zip(sums, values, strict=True):
                total.value = value.multiply_add(factor, total.value)

        with k.loop(0, depth) as row:
            store(row, load(self.first, row))
        with k.loop(0, tokens) as token:
            updates = load(self.values, token)
            if self.corrects:
                recalled, rate = new_sums(), self.rates.load(k, *head, token)
                with k.loop(0, depth) as row:
                    gate, key = (x.load(k, *head, token, row) for x in (self.gates, self.keys))
                    add(recalled, load(target, row), gate * key)
                updates = [(x - y.value) * rate for x, y in zip(updates, recalled, strict=True)]
            outputs, first_output = new_sums(), token * group_heads + depth
            with k.loop(0, depth) as row:  # The first query reads each row as it is written.
                gate, key = (x.load(k, *head, token, row) for x in (self.gates, self.keys))
                pairs = zip(updates, load(target, row), strict=True)
                state = [update.multiply_add(key, old * gate) for update, old in pairs]
                store(row, state)
                if self.keeps_states:
                    store((token + 1) * depth + tokens * group_heads + row, state)
                add(outputs, state, self.queries.load(k, *head, token, 0, row))
            store(first_output, [x.value for x in outputs])
            with k.loop(1, group_heads) as query_head:
                outputs = new_sums()
                with k.loop(0, depth) as row:
                    query = self.queries.load(k, *head, token, query_head, row)
                    add(outputs, load(target, row), query)
                store(first_output + query_head, [x.value for x in outputs])
