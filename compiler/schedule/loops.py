"""The loop nest of a step without an anchor, made as flat and as regular as it can be."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from mortise.compiler.ir.scalar import Expr, NonNegative, Read, Result, Rewriter, at_least, walk
from mortise.compiler.schedule.layout import Binding, typical_stride
from mortise.compiler.schedule.steps import Reduction, Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import only_indices, stride_along
from mortise.compiler.sizes.symbolic import (
    Atom,
    Index,
    Lookup,
    Quotient,
    Remainder,
    Size,
    Symbol,
    all_atoms,
    replace_atoms,
    split_multiples,
    varies,
)

_FEW_CHANNELS = 12
"""So few fill no vector, and are worth merging with the pixels even across padding."""


@dataclass(frozen=True)
class LoopNest:
    """For each `outer` position: the reductions over `inner`, in turn, then `target = body`.

    If the target depends on inner indices, that assignment is one more loop over them. Both
    lists of indices run from the largest stride to the smallest.
    """

    outer: tuple[Index, ...]
    inner: tuple[Index, ...]
    reductions: tuple[Reduction, ...]
    body: Expr
    target: Read

    @property
    def exprs(self) -> list[Expr]:
        return walk(*(reduction.body for reduction in self.reductions), self.body, self.target)

    def reused_parts(self, number: int, is_worth: Callable[[Expr], bool]) -> Iterator[Expr]:
        """The largest parts of the n-th reduction's terms that a later pass over the row needs."""
        needed = set(walk(*(later.body for later in self.reductions[number + 1 :]), self.body))
        pending, seen = [self.reductions[number].body], set()
        while pending:
            if (part := pending.pop()) not in seen and not part.indices.isdisjoint(self.inner):
                seen.add(part)
                if part in needed and is_worth(part):
                    yield part
                elif part.operation != "when":
                    pending += part.operands

    def _sizes(self) -> Iterator[Size]:
        return (size for e in self.exprs if not isinstance(e, Result) for size in e.sizes)

    def _replaced(
        self, values: Mapping[Size, Size], loops: Mapping[Index, tuple[Index, ...]]
    ) -> LoopNest:
        outer = tuple(new for index in self.outer for new in loops.get(index, (index,)))
        inner = tuple(new for index in self.inner for new in loops.get(index, (index,)))
        return replace(self._rewritten(Rewriter(values)), outer=outer, inner=inner)

    def _rewritten(self, rewrite: Rewriter) -> LoopNest:
        reductions = tuple(each._replace(body=rewrite(each.body)) for each in self.reductions)
        body, target = rewrite(self.body), rewrite.read(self.target)
        return replace(self, reductions=reductions, body=body, target=target)

    def _unused_number(self) -> int:
        return 1 + max(int(index.operands[0]) for index in self.outer + self.inner)

    def _split(self) -> LoopNest | None:
        """Two loops for an index that a reshape divides: offsets become linear again."""
        for atom in (atom for size in self._sizes() for atom in all_atoms(size)):
            if isinstance(atom, Quotient | Remainder) and isinstance(atom.operands[0], Index):
                index, divisor = atom.operands
                count, rest = split_multiples(index.extent, divisor)
                if rest == 0 and not varies(divisor):
                    number = self._unused_number()
                    high, low = Index(number, count), Index(number + 1, divisor)
                    return self._replaced({index: high * divisor + low}, {index: (high, low)})
        return None

    def _merged(self) -> LoopNest | None:
        """One loop for two neighbours that every offset walks as one."""
        for high, low in (*pairwise(self.outer), *pairwise(self.inner)):
            nest = self
            if estimate(low.extent) <= _FEW_CHANNELS:
                nest = self._rewritten(Rewriter(visit=partial(_in_finer_steps, high, low)))
            # A position from data moves as the sizes of its own expression do, which are here too.
            sizes = [replace_atoms(size, _opaque) for size in nest._sizes()]
            strides = [(stride_along(size, high), stride_along(size, low)) for size in sizes]
            if all(fine is not None and coarse == fine * low.extent for coarse, fine in strides):
                both = Index(self._unused_number(), high.extent * low.extent)
                return nest._replaced({high: 0, low: both}, {high: (), low: (both,)})
        return None

    def _sorted(self) -> LoopNest:
        offsets = [expr.sizes[0] for expr in (self.target, *self.exprs) if isinstance(expr, Read)]
        stride = partial(first_stride, offsets)

        outer = tuple(sorted(self.outer, key=stride, reverse=True))
        inner = tuple(sorted(self.inner, key=stride, reverse=True))
        return LoopNest(outer, inner, self.reductions, self.body, self.target)

    def normalised(self) -> LoopNest:
        nest = self
        while split := nest._split():
            nest = split
        nest = nest._sorted()
        while merged := nest._merged():
            nest = merged
        numbered = {old: Index(n, old.extent) for n, old in enumerate(nest.outer + nest.inner)}
        return nest._replaced({**numbered}, {old: (new,) for old, new in numbered.items()})  # type: ignore[dict-item]


def _in_finer_steps(high: Index, low: Index, expr: Expr) -> Expr:
    """A test for padding along `high` as one that counts the steps of both indices."""
    if not isinstance(expr, NonNegative) or low in expr.indices:
        return expr
    sign = stride_along(size := expr.sizes[0], high)
    if sign not in (1, -1):
        return expr
    return at_least(size * low.extent + (low if sign == 1 else low.extent - 1 - low), 0)


def _opaque(atom: Atom) -> Size:
    return Symbol(0) if isinstance(atom, Lookup) else atom


def first_stride(offsets: Sequence[Size], index: Index) -> float:
    """In the first of the offsets that moves with the index."""
    return next(filter(None, (typical_stride(offset, index) for offset in offsets)), 0)


def loop_nest(step: Step, bind: Binding) -> LoopNest:
    position = step.output.position
    return LoopNest(
        tuple(index for index in only_indices(position) if index not in step.inner),
        step.inner,
        tuple(each._replace(body=bind(each.body)) for each in step.reductions),
        bind(step.body),
        bind.element(step.output, position),
    ).normalised()
