"""What every spelling of attention is made of. Tensors are `[batch, heads, tokens, features]`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from mortise.compiler.dtypes import BOOL, F32, F64, I32, DType
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.anchors import matmul
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import load_or, reshape, softmax, swap_last_axes, transpose
from mortise.compiler.ir.scalar import Expr, at_least, constant, size_value
from mortise.compiler.ir.tensor import Tensor, broadcast_position, fold, full, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.formula import Size
from mortise.compiler.sizes.indexing import Shape, loop_indices
from mortise.ops.arguments import broadcast_one_way, require_rank, require_shape, widened

_BY_TOKEN = (0, 2, 1, 3)
_FURTHEST = 1 << 29
"""Positions are compared in 32 bits, which take half the vector lanes of 64."""


def split_heads(x: Tensor, count: int, what: str) -> Tensor:
    """From `[batch, tokens, heads * features]`."""
    require_rank(x, what, 3, 3)
    if count < 1 or not guards.is_equal(x.shape[2] % count, 0):
        raise InvalidArgument(f"{what} of {guards.describe(x.shape)} cannot form {count} heads")
    return transpose(reshape(x, (*x.shape[:2], count, x.shape[2] // count)), _BY_TOKEN)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, features = x.shape
    return reshape(transpose(x, _BY_TOKEN), (batch, tokens, heads * features))


def shared_heads(x: Tensor, count: Size) -> Tensor:
    """`count` heads, of which neighbours share one of those in `x`."""
    own = x.shape[1]
    if guards.is_equal(own, count):
        return x
    if own == 0 or not guards.is_equal(count % own, 0):
        raise InvalidArgument(f"{guards.hint(count)} heads cannot share {guards.hint(own)}")
    group = count // own or 1
    return tabulate((x.shape[0], count, *x.shape[2:]), lambda at: x[at[0], at[1] // group, *at[2:]])


def scaled(x: Tensor, scale: float | None, features: Size) -> Tensor:
    """By default, by one over the root of the number of features."""
    if scale is not None:
        return x * scale
    return x * tabulate((), lambda _: 1 / size_value(features or 1).cast(x.dtype).call("sqrt"))


def scores_of(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """The scaled products of queries and keys, once all shapes are seen to agree."""
    for x, what in ((q, "Q"), (k, "K"), (v, "V")):
        require_rank(x, what, 4, 4)
    require_shape(k, (q.shape[0], *k.shape[1:3], q.shape[3]), "K")
    require_shape(v, (*k.shape[:3], v.shape[3]), "V")
    keys = swap_last_axes(shared_heads(widened(k), q.shape[1]))
    return scaled(matmul(widened(q), keys), scale, q.shape[3])


def capped(scores: Tensor, cap: float) -> Tensor:
    return (scores / cap).call("tanh") * cap if cap > 0 else scores


def mixed(weights: Tensor, v: Tensor) -> Tensor:
    values = shared_heads(widened(v), weights.shape[1])
    return matmul(weights.cast(values.dtype), values)


@dataclass
class Mask:
    """Which keys each query may see, and what is added to their scores, as formulas."""

    shape: Shape
    rules: list[Callable[[Shape], Expr]] = field(default_factory=list)
    """Each gives a truth, or a number to add, for a position among the scores."""
    hides_rows: bool = False
    """Whether a query may be left with no key."""

    def include(self, mask: Tensor, what: str, *, may_be_short: bool = False) -> None:
        """A tensor of truths or addends. If it is short, the last keys are hidden."""
        self.hides_rows = True
        if may_be_short and mask.rank and guards.is_less(mask.shape[-1], self.shape[-1]):
            short = mask if mask.dtype == BOOL else mask.cast(F64 if mask.dtype == F64 else F32)
            hidden = False if mask.dtype == BOOL else -math.inf
            padded = (*mask.shape[:-1], self.shape[-1])
            broadcast_one_way(full(padded, 0, F32), self.shape, what)
            self.rules.append(
                lambda at: load_or(short, broadcast_position(at, self.shape, padded), hidden)
            )
            return
        broadcast_one_way(mask, self.shape, what)
        self.rules.append(lambda at: mask[broadcast_position(at, self.shape, mask.shape)])

    def limit_to(self, lengths: Tensor) -> None:
        """Each sequence has only this many keys."""
        self.hides_rows = True
        self.rules.append(lambda at: _index(at[3]) < _clamped(lengths[at[:1]]))

    def window(self, offset: Tensor | Size, left: int, right: int) -> None:
        """Query `i` stands at key `offset + i`, and sees so far to each side; -1 is no limit."""

        def reaches(at: Shape, direction: int, reach: int) -> Expr:
            reach = min(reach, _FURTHEST)
            if not isinstance(offset, Tensor):
                return at_least(reach, (at[3] - at[2] - offset) * direction)
            return (_index(at[3] - at[2]) - _clamped(offset[at[:1]])) * direction <= reach

        if left >= 0:
            self.hides_rows = True
            self.rules.append(lambda at: reaches(at, -1, left))
        if right >= 0:
            self.hides_rows |= isinstance(offset, Tensor)
            self.rules.append(lambda at: reaches(at, 1, right))

    def _masked(self, score: Expr, at: Shape) -> Expr:
        # Addends come first, so that none can turn a hidden score into NaN.
        for value in sorted((rule(at) for rule in self.rules), key=lambda x: x.dtype == BOOL):
            is_truth = value.dtype == BOOL
            score = where(value, score, -math.inf) if is_truth else score + value.cast(score.dtype)
        return score

    def apply(self, scores: Tensor) -> Tensor:
        return tabulate(scores.shape, lambda at: self._masked(scores[at], at))

    def zero_hidden_rows(self, x: Tensor) -> Tensor:
        """A query with no key gets zeros, not the NaN of its softmax. Other NaNs stay."""
        if not self.hides_rows or 0 in self.shape:
            return x
        zero = constant(0, x.dtype)
        position = loop_indices(self.shape)
        used = self._masked(zero, position).indices
        rows = [n if i in used else 1 for i, n in zip(position[:3], self.shape[:3], strict=True)]
        best = fold(
            "maximum", (*rows, 1), self.shape[3:], lambda at, key: self._masked(zero, at[:3] + key)
        )
        return where(best.equals(-math.inf), 0, x)


def _index(size: Size) -> Expr:
    return size_value(size).cast(I32)


def _clamped(position: Expr) -> Expr:
    return position.maximum(-_FURTHEST).minimum(_FURTHEST).cast(I32)


def weights_of(scores: Tensor, precision: DType = F32) -> Tensor:
    """The softmax over keys. It never runs in less than float32."""
    return softmax(scores.cast(F64) if precision == F64 else scores, [3])


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Mask, cap: float = 0
) -> Tensor:
    """Attention in the form that the scheduler turns into one kernel."""
    weights = weights_of(mask.apply(capped(scores_of(q, k, v, scale), cap)))
    return mask.zero_hidden_rows(mixed(weights, v))
