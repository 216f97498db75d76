"""Decides which tensors reach memory. Every other one is inlined into the step that uses it.

An anchor takes the elementwise maps that follow it. Reductions join the map that uses them when
they run along its rows, which makes one step of a softmax or a norm however it was spelled, and
cannot mistake a look-alike for one. Any other map is inlined unless that would repeat its work,
or nest the divisions of its positions too deeply.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mortise.compiler.ir import scalar
from mortise.compiler.ir.arithmetic import LIBRARY_FUNCTIONS
from mortise.compiler.ir.scalar import Expr, Load, Result, Rewriter
from mortise.compiler.ir.tensor import (
    Anchor,
    Concat,
    Constant,
    Input,
    Map,
    Pointwise,
    Procedure,
    Reduce,
    Tensor,
    ancestry,
)
from mortise.compiler.schedule.steps import ConcatPiece, Reduction, StageIR, Step, copy_of
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import Shape, only_indices
from mortise.compiler.sizes.nesting import is_allowed, nesting
from mortise.compiler.sizes.symbolic import Index, Quotient, Size, all_atoms, product

_LONGEST_CHAIN = 32
"""Bounds a kernel's size, and the depth of recursion, at the price of a store now and then."""
_MOST_MEMBERS = 200
_TOLERATED_REPEATS = 1.5
"""Padding evaluates a little more than every element; broadcasts and windows evaluate far more."""
_CHEAP_OPERATIONS = 2
"""Recomputing this many operations costs less than a trip through memory."""
_SCALAR_OPERATIONS = 16
"""On a GPU, every work-item can afford this many to spare a launch."""
_LONGEST_MERGED_ROW = 2048
"""A group norm's row is several axes reshaped into one. Fusing its statistics would store the
result in that order of memory, which costs more than a pass once rows are long."""


@dataclass(eq=False)
class _Group:
    root: Tensor
    takes_reductions: bool = True
    anchor: Tensor | None = None
    operands: list["_Group"] = field(default_factory=list)
    members: dict[Tensor, None] = field(default_factory=dict)
    outer: frozenset[Index] | None = None
    inner: tuple[Index, ...] = ()


class _Use(NamedTuple):
    group: _Group
    position: Shape


def fuse(
    outputs: Sequence[Tensor], *, enabled: bool = True, repeats_scalars: bool = False
) -> StageIR:
    """With `enabled` off, every tensor but a view is stored: the reference for tests.

    With `repeats_scalars`, a single number is computed again by each step that needs it.
    """
    return _Fusion(outputs, enabled, repeats_scalars).run()


class _Fusion:
    def __init__(self, outputs: Sequence[Tensor], enabled: bool, repeats_scalars: bool) -> None:
        self.enabled, self.repeats_scalars = enabled, repeats_scalars
        taken: dict[Tensor, None] = {}
        for x in outputs:  # Each output needs memory of its own.
            taken[copy_of(x) if x in taken or isinstance(x.form, Input | Constant) else x] = None
        self.outputs = list(taken)
        self.order = ancestry(self.outputs)
        self.stored = set(self.outputs)
        self.placed = set(self.outputs)
        self.users: dict[Tensor, set[Tensor]] = defaultdict(set)
        for tensor in self.order:
            for source in tensor.form.sources():
                self.users[source].add(tensor)
        self.anchor_of: dict[Tensor, Tensor] = {}
        self.statistics: dict[Tensor, Size] = {}  # With the number of terms behind each element.
        self.normalised: set[Tensor] = set()
        self.merged_rows: set[Size] = set()
        # For each use: how many times it is evaluated, and how long a chain leads to it.
        self.uses: dict[Tensor, dict[_Use, tuple[int, int]]] = defaultdict(dict)
        self.groups: list[_Group] = []
        self.pieces: dict[Tensor, ConcatPiece] = {}

    def run(self) -> StageIR:
        if self.enabled:
            rank = {tensor: number for number, tensor in enumerate(self.order)}
            for tensor in reversed(self.order):
                if isinstance(tensor.form, Anchor) and not isinstance(tensor.form, Procedure):
                    self._claim_epilogue(tensor, rank)
            for tensor in self.order:
                self._classify(tensor)
        for tensor in reversed(self.order):
            if tensor in self.uses or tensor in self.stored:
                self._assign(tensor)
        steps = [_step(group) for group in reversed(self.groups) if 0 not in group.root.shape]
        return StageIR(self.outputs, steps, self.pieces)

    def _claim_epilogue(self, anchor: Tensor, rank: dict[Tensor, int]) -> None:
        """Follow elementwise maps to the furthest one through which all uses of the anchor pass."""
        chain, accepted, pending = [anchor], 1, set(self.users[anchor])
        while pending and chain[-1] not in self.stored and len(chain) < _LONGEST_CHAIN:
            user = min(pending, key=rank.__getitem__)
            # Whoever reads a view reads its source, which therefore has to be stored.
            if not isinstance(user.form, Map) or user.shape != anchor.shape or user.is_view:
                break
            shifted = any(x.sizes != user.position for x in user.form.loads if x.tensor in chain)
            if shifted or user in self.anchor_of or user.form.has_result:
                break
            chain.append(user)
            pending.remove(user)
            if not pending:
                accepted = len(chain)
            pending |= self.users[user]
        self.anchor_of.update(dict.fromkeys(chain[:accepted], anchor))
        self.stored.add(chain[accepted - 1])

    def _classify(self, tensor: Tensor) -> None:
        """Note the maps that have to stay in line with a reduction for it to be fused."""
        if isinstance(tensor.form, Reduce):
            length = product(index.extent for index in tensor.form.inner)
            if estimate(length) >= _LONGEST_MERGED_ROW and _runs_over_merged_axes(tensor.form):
                self.merged_rows.add(length)
            if length in self.merged_rows:
                self.stored.add(tensor)
            else:
                self.statistics[tensor] = length
        elif isinstance(tensor.form, Map) and tensor not in self.anchor_of:
            for source in tensor.form.sources():
                if source in self.statistics:
                    if tensor.size == source.size:
                        self.statistics[tensor] = self.statistics[source]
                    elif tensor.size == source.size * self.statistics[source]:
                        self.normalised.add(tensor)
                elif (
                    source in self.normalised
                    and self.users[source] == {tensor}
                    and source.shape == tensor.shape
                ):
                    self.normalised.add(tensor)

    def _assign(self, tensor: Tensor) -> None:
        form = tensor.form
        if isinstance(form, Input | Constant):
            return
        if isinstance(form, Concat):
            self._place_pieces(tensor, form)
            return
        uses = self.uses[tensor]
        if tensor in self.stored or not self._inlines(tensor, uses):
            group = _Group(tensor, takes_reductions=tensor not in self.anchor_of)
            self.groups.append(group)
            uses = {_Use(group, tensor.position): (estimate(tensor.size), 0)}
            if isinstance(form, Reduce):
                _join(form, *uses)
        for (group, position), (count, depth) in uses.items():
            group.members[tensor] = None
            if isinstance(form, Anchor):
                group.anchor = tensor
                group.operands = [self._copy(x, takes_reductions=False) for x in form.operands]
            elif isinstance(form, Pointwise):
                indices = dict(zip(tensor.position, position, strict=True))
                if isinstance(form, Reduce):
                    indices.update(zip(form.inner, group.inner, strict=True))
                    rows = product(index.extent for index in (*(group.outer or ()), *group.inner))
                    count = estimate(rows)
                self._record(form, group, indices, count, depth + 1)

    def _record(
        self, form: Pointwise, group: _Group, indices: dict[Size, Size], count: int, depth: int
    ) -> None:
        rewrite = Rewriter(indices)
        for load in form.loads:
            use = _Use(group, tuple(map(rewrite.size, load.sizes)))
            _, known_depth = self.uses[load.tensor].get(use, (0, 0))
            self.uses[load.tensor][use] = count, max(depth, known_depth)

    def _copy(self, source: Tensor, *, takes_reductions: bool) -> _Group:
        copy = copy_of(source)
        assert isinstance(copy.form, Map)
        group = _Group(copy, takes_reductions, members={copy: None})
        self._record(copy.form, group, {}, estimate(copy.size), 1)
        return group

    def _place_pieces(self, whole: Tensor, form: Concat) -> None:
        start: Size = 0
        for piece in form.pieces:
            if piece in self.placed or isinstance(piece.form, Input | Constant):
                self.groups.append(self._copy(piece, takes_reductions=False))
                piece = self.groups[-1].root
            self.stored.add(piece)
            self.placed.add(piece)
            self.pieces[piece] = ConcatPiece(whole, form.axis, start)
            start += piece.shape[form.axis]

    def _inlines(self, tensor: Tensor, uses: dict[_Use, tuple[int, int]]) -> bool:
        form = tensor.form
        if tensor in self.anchor_of or (isinstance(form, Map) and form.has_result):
            return True
        if not self.enabled or not isinstance(form, Pointwise):
            return False
        (use, (count, depth)), *others = uses.items()
        if depth >= _LONGEST_CHAIN or len(use.group.members) >= _MOST_MEMBERS:
            return False
        if any(_nests_too_deeply(tensor, form, position) for _, position in uses):
            return False
        if tensor in self.statistics or tensor in self.normalised:
            if others or not use.group.takes_reductions or not _in_line(use.position, tensor.shape):
                return False
            if isinstance(form, Reduce):
                return _join(form, use)
            if tensor not in self.normalised:
                return True
        if not others and count <= _TOLERATED_REPEATS * estimate(tensor.size):
            return True
        return self._is_cheap(tensor, form)

    def _is_cheap(self, tensor: Tensor, form: Pointwise) -> bool:
        work = [e.operation for e in form.exprs if e.operands]
        if self.repeats_scalars and tensor.size == 1 and isinstance(form, Map):
            return len(work) <= _SCALAR_OPERATIONS and LIBRARY_FUNCTIONS.isdisjoint(work)
        large = [source for source in form.sources() if source.size == tensor.size]
        # What is broadcast is stored anyway, unless it is cheap itself.
        size = estimate(tensor.size)
        unsettled = [x for x in form.sources() if estimate(x.size) * _TOLERATED_REPEATS > size]
        return (
            len(work) <= _CHEAP_OPERATIONS
            and LIBRARY_FUNCTIONS.isdisjoint(work)
            and tensor not in self.normalised
            and len(large) <= 1
            and all(x in self.stored or isinstance(x.form, Input | Constant) for x in unsettled)
        )


def _nests_too_deeply(tensor: Tensor, form: Pointwise, position: Shape) -> bool:
    """Whether the tensor's formulas would pass the limit, were it inlined at the position."""
    own = form.nesting()
    if not own or is_allowed(own + max(map(nesting, position), default=0)):
        return False
    rewrite = Rewriter(dict(zip(tensor.position, position, strict=True)))
    return not is_allowed(form.nesting(rewrite.size))


def _runs_over_merged_axes(form: Reduce) -> bool:
    sizes = [n for x in form.loads if not isinstance(x.tensor.form, Input) for n in x.sizes]
    quotients = (atom for size in sizes for atom in all_atoms(size) if isinstance(atom, Quotient))
    return any(not atom.indices.isdisjoint(form.inner) for atom in quotients)


def _in_line(position: Shape, shape: Shape) -> bool:
    """Whether each axis is walked from end to end by an index of its own."""
    moving = [(index, length) for index, length in zip(position, shape, strict=True) if length != 1]
    whole = all(isinstance(index, Index) and index.extent == length for index, length in moving)
    return whole and len({index for index, _ in moving}) == len(moving)


def _join(form: Reduce, use: _Use) -> bool:
    """Make the reduction one of the group's, if it can share the group's loops."""
    group, outer = use.group, frozenset(only_indices(use.position))
    own = only_indices(group.root.position)
    inner = tuple(index for index in own if index not in outer) or tuple(
        Index(group.root.rank + number, index.extent) for number, index in enumerate(form.inner)
    )
    if not outer <= set(own) or [i.extent for i in inner] != [i.extent for i in form.inner]:
        return False
    if group.outer is not None and (group.outer, group.inner) != (outer, inner):
        return False
    group.outer, group.inner = outer, inner
    return True


def _step(group: _Group) -> Step:
    reductions: list[Reduction] = []

    def definition(tensor: Tensor, position: Shape) -> Expr:
        form = tensor.form
        if isinstance(form, Reduce):
            old, new = (*tensor.position, *form.inner), (*position, *group.inner)
            body = inline(scalar.substitute(form.body, old, new))
            if form.combine == "mean":
                reductions.append(Reduction("add", body, product(i.extent for i in form.inner)))
            else:
                reductions.append(Reduction(form.combine, body))
            return Result(len(reductions) - 1, tensor.dtype, position)
        if isinstance(form, Map):
            return inline(scalar.substitute(form.body, tensor.position, position))
        return Result(0, tensor.dtype, position)

    def visit(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or expr.tensor not in group.members:
            return expr
        if expr not in inlined:
            inlined[expr] = definition(expr.tensor, expr.sizes)
        return inlined[expr]

    inlined: dict[Expr, Expr] = {}
    inline = Rewriter(visit=visit)
    body = definition(group.root, group.root.position)
    operands = tuple(_step(operand) for operand in group.operands)
    origins = [line for member in reversed(group.members) for line in member.origin.splitlines()]
    anchor = group.anchor.form if group.anchor is not None else None
    assert anchor is None or isinstance(anchor, Anchor)
    return Step(group.root, body, tuple(origins), group.inner, tuple(reductions), anchor, operands)
