"""Attention, as all providers see it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mortise.compiler.ir.attention import Attention
from mortise.compiler.ir.scalar import Expr, Read, size_value
from mortise.compiler.kernel.builder import Int
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.schedule.steps import Problem, Step
from mortise.compiler.sizes.indexing import Shape, unflatten
from mortise.compiler.sizes.symbolic import Index, Size, product


@dataclass(frozen=True)
class AttentionProblem(Problem):
    form: Attention
    operands: tuple[Step, ...]
    """As in `Attention`. A provider may replace one by a copy that it can read faster."""

    @classmethod
    def of(cls, step: Step, form: Attention) -> AttentionProblem:
        return cls((step,), form, step.operands)

    @property
    def extents(self) -> Shape:
        """Heads (in all of the batch), queries, keys, features and columns."""
        *heads, queries, columns = self.step.output.shape
        return product(heads), queries, *reversed(self.operands[1].output.shape[-2:]), columns

    @property
    def flops(self) -> Size:
        return 2 * product(self.extents[:3]) * (self.extents[3] + self.extents[4])

    @property
    def axis_order(self) -> Sequence[int]:
        """Models put the heads side by side next, and in this layout that moves nothing."""
        return (0, 2, 1, 3) if self.step.output.rank == 4 else range(self.step.output.rank)

    def loops(self, bind: Binding) -> AttentionLoops:
        queries, keys, values, scores, offsets, lengths, sinks = self.operands
        head, query, key, feature, column = (Index(n, x) for n, x in enumerate(self.extents))
        heads = self.step.output.shape[:-2]
        at = unflatten(head, heads)
        groups = [heads[-1] // x.output.shape[-3] if heads else 1 for x in (keys, values)]
        key_head, value_head = ((*at[:-1], *(n // group for n in at[-1:])) for group in groups)
        place, (before, after) = offsets.at(at) + size_value(query), self.form.window
        end = lengths.at(at) if after is None else lengths.at(at).minimum(place + (after + 1))
        return AttentionLoops(
            head=head,
            query=query,
            key=key,
            feature=feature,
            column=column,
            queries=bind(queries.at((*at, query, feature))),
            keys=bind(keys.at((*key_head, feature, key))),
            values=bind(values.at((*value_head, key, column))),
            scores=bind(scores.at((*at, query, key))),
            first_key=None if before is None else bind(place - before),
            end_key=None if end is size_value(key.extent) else bind(end),
            sink=bind(sinks.at(at)) if self.form.has_sinks else None,
            kv_group=groups[0] if groups[0] == groups[1] else 1,
            nan_is_zero=self.form.nan_is_zero,
            guards_values=self.form.guards_values,
            body=bind(self.step.at((*at, query, column))),
            target=bind.element(self.step.output, (*at, query, column)),
        )


@dataclass(frozen=True)
class AttentionLoops:
    """The loop indices of attention, and what it reads and writes at them."""

    head: Index
    query: Index
    key: Index
    feature: Index
    """What queries and keys are compared along."""
    column: Index
    """The last axis of the values and the output."""
    queries: Expr
    keys: Expr
    values: Expr
    scores: Expr
    first_key: Expr | None
    end_key: Expr | None
    """The query sees no key outside these bounds, which never fall from query to query."""
    sink: Expr | None
    kv_group: Size
    """So many neighbouring heads have the same keys and values."""
    nan_is_zero: bool
    guards_values: bool
    body: Expr
    target: Read

    def key_range(
        self, at: Emitter, first_query: Int, last_query: Int, multiple: int
    ) -> tuple[Int, Int]:
        """The keys that these queries need. The range is never empty, and begins at a multiple."""
        k, end = at.k, at.k.size(self.key.extent)
        begin: Int = 0
        if self.end_key is not None:
            found = at.at({self.query: last_query}).value(self.end_key)
            end = k.min(found.maximum(1).cast(k.index_type), end)
        if self.first_key is not None:
            found = at.at({self.query: first_query}).value(self.first_key)
            begin = k.min(found.maximum(0).cast(k.index_type), end - 1) // multiple * multiple
        return begin, end
