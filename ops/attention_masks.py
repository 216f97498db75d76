"""Which keys each query of an attention may see. Scores are `[batch, heads, queries, keys]`.

A key that no query sees may hold anything, such as the NaN of a cache's unused rows. A weight of 0
would not hide that, so the mask is applied to the values as well as to the scores.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from mortise.compiler.dtypes import BOOL, F32, F64, I32
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.attention import KeyWindow
from mortise.compiler.ir.movement import load_or, reduce, replaced
from mortise.compiler.ir.scalar import Const, Expr, at_least, constant, size_value
from mortise.compiler.ir.tensor import Tensor, broadcast_position, fold, full, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape, loop_indices
from mortise.compiler.sizes.symbolic import Size
from mortise.ops.checks import broadcast_one_way

PADDING_PENALTY = -10000.0
"""onnxruntime adds this to the scores of padding. An addend this low is taken to mean padding."""
_HIGHEST_PADDED_SCORE = -PADDING_PENALTY / 2
_FURTHEST = 1 << 29
"""Positions are compared in 32 bits, which take half the vector lanes of 64."""

Rule = Callable[[Shape], Expr]
"""Gives a truth, or a number to add, for a position among the scores."""


@dataclass
class Mask:
    shape: Shape
    rules: list[Rule] = field(default_factory=list)
    key_rules: list[Rule] = field(default_factory=list)
    """For each rule, what it gives the query that sees most of a key."""
    hides_rows: bool = False
    """Whether a query may be left with no key."""
    floor: float = -math.inf
    """A query has no key if all its addends are this low."""
    key_window: KeyWindow = (None, None)
    offset: Tensor | Size = 0
    lengths: Tensor | None = None
    """These three repeat some of the rules, in the form in which the anchor keeps them."""

    @property
    def varies_by_head(self) -> bool:
        at = loop_indices(self.shape)
        return any(at[1] in rule(at).indices for rule in self.key_rules)

    @property
    def hides_keys(self) -> bool:
        """Whether `used_value` may change a value."""
        is_visible, addends = _evaluated(self.key_rules, replaced(loop_indices(self.shape), 2, 0))
        return not isinstance(is_visible & _is_unpadded(addends), Const)

    def include(self, mask: Tensor, what: str, *, may_be_short: bool = False) -> None:
        """A tensor of truths or addends. If it is short, the last keys are hidden."""
        self.hides_rows = True
        shape = mask.shape
        if may_be_short and mask.rank and guards.is_less(shape[-1], self.shape[-1]):
            shape = (*shape[:-1], self.shape[-1])
        broadcast_one_way(full(shape, 0, F32), self.shape, what)
        is_truth = mask.dtype == BOOL
        mask = mask if is_truth else mask.cast(F64 if mask.dtype == F64 else F32)

        def rule(x: Tensor) -> Rule:
            def element(at: Shape) -> Expr:
                if shape == mask.shape:
                    return x[broadcast_position(at, self.shape, x.shape)]
                position = broadcast_position(at, self.shape, (*x.shape[:-1], shape[-1]))
                return load_or(x, position, False if is_truth else -math.inf)

            return element

        self.rules.append(rule(mask))
        queries = [mask.rank - 2] if mask.rank > 1 else []
        self.key_rules.append(rule(reduce("or" if is_truth else "maximum", mask, queries)))

    def limit_to(self, lengths: Tensor) -> None:
        """Each sequence has only this many keys."""
        self.hides_rows, self.lengths = True, lengths
        self.rules.append(lambda at: _index(at[3]) < _clamped(lengths[at[:1]]))
        self.key_rules.append(self.rules[-1])

    def window(self, offset: Tensor | Size, left: int | None, right: int | None) -> None:
        """Query `i` stands at key `offset + i`, and sees so far to each side; None is no limit."""
        left, right = (n and min(n, _FURTHEST) for n in (left, right))
        self.offset, self.key_window = offset, (left, right)

        def reaches(at: Shape, direction: int, reach: int) -> Expr:
            if not isinstance(offset, Tensor):
                return at_least(reach, (at[3] - at[2] - offset) * direction)
            return (_index(at[3] - at[2]) - _clamped(offset[at[:1]])) * direction <= reach

        if left is not None:
            self.hides_rows = True
            self.rules.append(lambda at: reaches(at, -1, left))
            self.key_rules.append(lambda at: reaches(replaced(at, 2, 0), -1, left))
        if right is not None:
            self.hides_rows |= isinstance(offset, Tensor)
            self.rules.append(lambda at: reaches(at, 1, right))
            self.key_rules.append(lambda at: reaches(replaced(at, 2, self.shape[2] - 1), 1, right))

    def causal_but_last(self, offset: Size) -> None:
        """Query `i` sees the keys up to `offset + i`, except that the last sees them all."""
        _, _, queries, keys = self.shape
        if not guards.is_less(offset + queries, keys):
            self.window(offset, None, 0)
            return
        self.rules.append(lambda at: at_least(offset + at[2], at[3]) | at_least(at[2], queries - 1))

    def masked(self, score: Expr, at: Shape) -> Expr:
        is_visible, addends = _evaluated(self.rules, at)
        if addends:
            # A penalty would not outweigh what garbage in a key scores.
            is_trusted = (score < _HIGHEST_PADDED_SCORE) | _is_unpadded(addends)
            score = where(is_trusted, score, 0)
        for addend in addends:
            score += addend.cast(score.dtype)
        return where(is_visible, score, -math.inf)

    def apply(self, scores: Tensor) -> Tensor:
        return tabulate(scores.shape, lambda at: self.masked(scores[at], at))

    def used_value(self, value: Expr, at: Shape) -> Expr:
        """An element of the values, which are `[batch, heads, keys, features]`, made harmless."""
        is_visible, addends = _evaluated(self.key_rules, (at[0], at[1], 0, at[2]))
        # Padding is only penalised, so a query that sees nothing else still mixes its numbers.
        is_finite = (value - value).equals(0)
        return where(is_visible & (_is_unpadded(addends) | is_finite), value, 0)

    def zero_hidden_rows(self, x: Tensor) -> Tensor:
        """A query with no key gets zeros, not the NaN of its softmax. Other NaNs stay."""
        if not self.hides_rows or 0 in self.shape:
            return x
        zero = constant(0, x.dtype)
        position = loop_indices(self.shape)
        used = self.masked(zero, position).indices
        rows = [n if i in used else 1 for i, n in zip(position[:3], self.shape[:3], strict=True)]
        keys = self.shape[3:]
        best = fold("maximum", (*rows, 1), keys, lambda at, key: self.masked(zero, at[:3] + key))
        return where(best <= self.floor, 0, x)


def _evaluated(rules: list[Rule], at: Shape) -> tuple[Expr, list[Expr]]:
    """Whether all the truths hold, and the addends."""
    values = [rule(at) for rule in rules]
    return _all(x for x in values if x.dtype == BOOL), [x for x in values if x.dtype != BOOL]


def _is_unpadded(addends: list[Expr]) -> Expr:
    return _all(addend > PADDING_PENALTY for addend in addends)


def _all(truths: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__and__, truths, constant(True, BOOL))


def _index(size: Size) -> Expr:
    return size_value(size).cast(I32)


def _clamped(position: Expr) -> Expr:
    return position.maximum(-_FURTHEST).minimum(_FURTHEST).cast(I32)
