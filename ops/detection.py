"""Choosing among the boxes that a detector proposes."""

from mortise.compiler.dtypes import BOOL, F32, I64
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import reshape
from mortise.compiler.ir.procedures import Suppression, sort_key, true_positions
from mortise.compiler.ir.scalar import Expr, at_least, size_value, trusted_position
from mortise.compiler.ir.shape_tensors import kept
from mortise.compiler.ir.tensor import Tensor, elementwise, full, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape, unflatten
from mortise.compiler.sizes.symbolic import minimum
from mortise.ops.arguments import as_scalar, size_of
from mortise.ops.checks import checked_values, require_rank, require_shape
from mortise.ops.table import op


def _edges(boxes: Tensor, centred: int) -> Tensor:
    """`[images, 4, boxes]`: the lower edge along each axis, then the upper."""

    def element(at: Shape) -> Expr:
        first, second = (boxes[at[0], at[2], at[1] % 2 + n] for n in (0, 2))
        if centred:
            return where(at_least(at[1], 2), first + second / 2, first - second / 2)
        return where(at_least(at[1], 2), first.maximum(second), first.minimum(second))

    return tabulate((boxes.shape[0], 4, boxes.shape[1]), element)


def _given(x: Tensor | None) -> Tensor | None:
    return None if x is None or 0 in x.shape else x


def _fraction(x: Tensor) -> Tensor:
    problem = "iou_threshold has to be between 0 and 1"
    return checked_values(x, lambda v: ~((v >= 0) & (v <= 1)), problem)


@op("NonMaxSuppression", dtypes={F32, I64})
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    require_rank(scores, "scores", 3, 3)
    images, classes, count = scores.shape
    require_shape(boxes, (images, count, 4), "boxes")
    most, overlap, floor = map(_given, (max_output_boxes_per_class, iou_threshold, score_threshold))
    limit = 0 if most is None else size_of(most)
    threshold = _fraction(as_scalar(0 if overlap is None else overlap, F32))
    if guards.is_less(limit, 1) or 0 in scores.shape:
        size_of(threshold.cast(I64))  # Nothing else reads it, and reading it runs its check.
        return full((0, 3), 0, I64)
    operands = (
        _edges(boxes, center_point_box),
        elementwise(sort_key, scores),
        full(scores.shape, True, BOOL) if floor is None else scores > as_scalar(floor, F32),
        threshold,
    )
    chosen = kept(Tensor((images, classes, minimum(limit, count)), I64, Suppression(operands)))
    found = true_positions(reshape(chosen, [chosen.size]) >= 0)

    def element(at: Shape) -> Expr:
        place = unflatten(trusted_position(found[at[:1]], chosen.size), chosen.shape)
        line = where(at_least(at[1], 1), size_value(place[1]), size_value(place[0]))
        return where(at_least(at[1], 2), chosen[place], line)

    return tabulate((found.size, 3), element)
