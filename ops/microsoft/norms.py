"""Layer norms of a sum: of a residual connection, or of embeddings."""

from mortise.compiler.dtypes import F32, I32
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.movement import broadcast_to, reduce
from mortise.compiler.ir.procedures import arange
from mortise.compiler.ir.tensor import Tensor, full
from mortise.ops.arguments import widened
from mortise.ops.checks import broadcast_one_way, require_rank, require_shape, require_together
from mortise.ops.foreign import foreign_op
from mortise.ops.gathers import rows_of
from mortise.ops.microsoft.activations import biased
from mortise.ops.normalisation import affine, root_mean_scaled, standardised

_EPSILON = 1e-12


def _joined(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    require_rank(x, "the input", 2, 3)
    require_rank(skip, "the skip", 2, 3)
    require_shape(skip, (*skip.shape[:-2], *x.shape[-2:]), "the skip")
    return biased(x, bias) + widened(broadcast_one_way(skip, x.shape, "the skip"))


def _affine(x: Tensor, gamma: Tensor, beta: Tensor | None = None) -> Tensor:
    for vector, what in ((gamma, "gamma"), (beta, "beta")):
        if vector is not None:
            require_shape(vector, x.shape[-1:], what)
    return affine(x, gamma, beta)


@foreign_op("SkipLayerNormalization", (0, F32, F32, 0))
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = _EPSILON,
) -> list[Tensor]:
    joined = _joined(x, skip, bias)
    y, mean, factor = standardised(joined, [x.rank - 1], epsilon)
    y = _affine(y, gamma, beta).cast(x.dtype)
    return [y, mean.cast(F32), factor.cast(F32), joined.cast(x.dtype)]


@foreign_op("SkipSimplifiedLayerNormalization", (0, F32, F32, 0))
def skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = _EPSILON
) -> list[Tensor]:
    joined = _joined(x, skip, bias)
    y, factor = root_mean_scaled(joined, [x.rank - 1], epsilon)
    y = _affine(y, gamma).cast(x.dtype)
    return [y, full(factor.shape, 0, F32), factor.cast(F32), joined.cast(x.dtype)]


@foreign_op("EmbedLayerNormalization", (2, I32, 2))
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None = None,
    words: Tensor | None = None,
    positions: Tensor | None = None,
    segments: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> list[Tensor]:
    if words is None or positions is None or gamma is None:
        raise InvalidArgument("it needs word and position embeddings, and gamma")
    require_together(segment_ids, segments, "segment ids and their embeddings")
    require_rank(ids, "input_ids", 2, 2)
    places = arange(ids.shape[1]) if position_ids is None else position_ids
    joined = widened(rows_of(words, ids, "the word embeddings"))
    for table, rows, what in ((positions, places, "position"), (segments, segment_ids, "segment")):
        if table is not None and rows is not None:
            require_shape(table, (*table.shape[:1], words.shape[1]), f"the {what} embeddings")
            rows = broadcast_to(broadcast_one_way(rows, ids.shape, f"the {what} ids"), ids.shape)
            joined += widened(rows_of(table, rows, f"the {what} embeddings"))
    lengths = full(ids.shape[:1], 0, I32)
    if mask is not None:
        require_shape(mask, ids.shape, "the mask")
        lengths = reduce("add", mask.equals(1).cast(I32), [1], keep=False)
    y = _affine(standardised(joined, [2], epsilon)[0], gamma, beta)
    return [y.cast(words.dtype), lengths, joined.cast(words.dtype)]
