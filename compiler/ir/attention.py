"""The anchor for attention. It keeps what the operator knew, so that kernels can skip work."""

import math
from dataclasses import dataclass

from mortise.compiler.dtypes import I64
from mortise.compiler.ir.anchors import matmul
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import concatenate, narrow, softmax
from mortise.compiler.ir.scalar import Result, Rewriter, constant, size_value
from mortise.compiler.ir.tensor import Anchor, Map, Tensor, full, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size

KeyWindow = tuple[int | None, int | None]
"""How many keys a query sees before and after its own place. None is no limit, so causal
attention is `(None, 0)`."""


@dataclass(eq=False)
class Attention(Anchor):
    """`softmax(scores) @ values`. The operands are:

    - `queries`, `keys` and `values`, as for `queries @ keys @ values`. The last two may have fewer
      heads, each of which serves several neighbouring heads of the queries.
    - `scores`, a map in which `Result(0)` stands for the element of `queries @ keys`. It includes
      the whole mask, so it is -inf outside the window and past the used length.
    - For each head: the `offsets` of the first query among the keys, the used `lengths` of the
      keys, and the `sinks`, which are the scores of one more key whose value is zero.
    """

    window: KeyWindow = (None, None)
    nan_is_zero: bool = False
    """Whether a row whose softmax is NaN, as when it is wholly masked, has weights of 0."""
    guards_values: bool = False
    """Whether the values are `select(keep, x, 0)`, where only elements that have a weight of 0 or
    are not finite are dropped. A finite result that was computed from `x` itself is then right."""

    @property
    def has_sinks(self) -> bool:
        sinks = self.operands[6]
        return sinks[sinks.position] is not constant(-math.inf, sinks.dtype)

    def expand(self, shape: Shape) -> Tensor:
        queries, keys, values, scores, _, _, sinks = self.operands
        if len(shape) > 2:
            keys, values = (shared_heads(x, shape[-3]) for x in (keys, values))
        products, last = matmul(queries, keys), scores.rank - 1
        fill = Rewriter(visit=lambda e: products[e.sizes] if isinstance(e, Result) else e)
        assert isinstance(scores.form, Map)
        columns = [Tensor(scores.shape, scores.dtype, Map(fill(scores.form.body)))]
        if self.has_sinks:
            columns.append(tabulate((*shape[:-1], 1), lambda at: sinks[at[:-2]]))
        weights = narrow(softmax(concatenate(columns, last), [last]), last, 0, scores.shape[last])
        return matmul(where(weights.is_nan(), 0, weights) if self.nan_is_zero else weights, values)


def per_head_operands(
    scores: Tensor,
    offsets: Tensor | Size = 0,
    lengths: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """From offsets and lengths for each sequence of the batch, and sinks for each head."""
    heads = scores.shape[:-2]

    def per_head(x: Tensor | Size) -> Tensor:
        return tabulate(
            heads, lambda at: x[at[:1]].cast(I64) if isinstance(x, Tensor) else size_value(x)
        )

    if sinks is None:
        every_sink = full(heads, -math.inf, scores.dtype)
    else:
        every_sink = tabulate(heads, lambda at: sinks[at[-1:]].cast(scores.dtype))
    return per_head(offsets), per_head(scores.shape[-1] if lengths is None else lengths), every_sink


def shared_heads(x: Tensor, count: Size) -> Tensor:
    """`count` heads along the third axis from the end, of which neighbours share one of x's."""
    own = x.shape[-3]
    if guards.is_equal(own, count):
        return x
    if own == 0 or not guards.is_equal(count % own, 0):
        raise guards.invalid("{} heads cannot share {}", count, own)
    group, shape = count // own or 1, (*x.shape[:-3], count, *x.shape[-2:])
    return tabulate(shape, lambda at: x[*at[:-3], at[-3] // group, *at[-2:]])
