"""Operators that read an image at points or in boxes, and the choice among boxes."""

import numpy as np

from tests.sweep import THEY_REFUSE, VALUES, known, lacks, recipe
from tests.sweep.non_finite import holds_non_finite, plant_non_finite


def _image(draw, rank):
    lengths = [draw.length(empty=draw.op_type == "GridSample") for _ in range(rank)]
    lengths[draw.between(0, rank - 1)] = draw.pick([5, draw.between(8, 99), draw.between(99, 2000)])
    return draw.between(1, 2), min(draw.length(), 3), *lengths


@recipe("GridSample")
def grid_sample(draw):
    rank = 2 if draw.opset < 20 else draw.pick([1, 2, 2, 2, 3, 3])
    shape = plant_non_finite(draw, draw.input("X", _image(draw, rank))).shape
    prefix = "bi" * ((draw.opset < 20) != draw.chance(0.03))
    draw.attribute("mode", ["nearest", f"{prefix}linear", f"{prefix}cubic"])
    draw.attribute("padding_mode", ["zeros", "border", "reflection"])
    steps = np.maximum(np.array(shape[:1:-1]) - draw.attribute("align_corners", [0, 1]), 1)
    draw.dtype("grid", [draw.dtype("X")])
    bound = draw.pick([1.2, 1.2, 5])
    points = shape[0], *draw.shape(rank, rank), rank
    grid = draw.values(points, np.float32, low=-bound, high=bound, edges=True).astype(float)
    # On centres and edges, the last bit decides which element is the nearest.
    draw.input("grid", value=np.rint((grid + 1) * steps) / steps - 1 if draw.chance() else grid)


@recipe("AffineGrid")
def affine_grid(draw):
    rank, batch = draw.between(2, 3), draw.length()
    draw.input("theta", (batch, rank, rank + 1))
    draw.input("size", value=(batch, *_image(draw, rank)[1:]))


def _boxes(draw, count, height, width):
    """Rows of x, y, x, y. Many lie on whole or half elements, and some outside or inside out."""
    corners = draw.generator.uniform(-0.2, 1.2, (count, 2, 2)) * (width, height)
    corners = np.sort(corners, 1) if draw.chance(0.8) else corners
    grain = draw.pick([1, 2, 1000])
    return (np.rint(corners * grain) / grain).reshape(count, 4)


@recipe("RoiAlign", "MaxRoiPool")
def region_pool(draw):
    batch, _, height, width = plant_non_finite(draw, draw.input("X", _image(draw, 2))).shape
    scale = draw.attribute("spatial_scale", [1.0, 0.5, 0.0625, 0.3, 1 / 3])
    count, bins = draw.length(), [draw.pick([1, 2, 3, 6, 7, 14]) for _ in range(2)]
    boxes, images = _boxes(draw, count, height, width) / scale, draw.values(count, np.int64) % batch
    if draw.op_type == "MaxRoiPool":
        draw.attribute("pooled_shape", [bins])
        draw.input("rois", value=np.column_stack([images, boxes]))
        return
    draw.attribute("output_height", bins[:1])
    draw.attribute("output_width", bins[1:])
    draw.attribute("sampling_ratio", [0, 0, 1, 2, 3] * 3 + [-1])
    draw.attribute("mode", ["avg", "max"])
    draw.attribute("coordinate_transformation_mode", ["half_pixel", "output_half_pixel"])
    draw.input("rois", value=boxes)
    draw.input("batch_indices", value=images)


@recipe("NonMaxSuppression")
def non_max_suppression(draw):
    images, classes = min(draw.length(), 2), min(draw.length(), 3)
    count, side = draw.pick([draw.length(), draw.between(20, 300)]), draw.pick([4, 10, 600])
    draw.input("boxes", value=_boxes(draw, images * count, side, side).reshape(images, count, 4))
    scores = draw.values((images, classes, count), np.float32, low=-0.2, high=1)
    draw.input("scores", value=scores.round(draw.pick([1, 6])))
    shape = draw.pick([(), (1,)])
    most = draw.pick([-1, 0, 1, 3, 50, 2**63 - 1])
    draw.input("max_output_boxes_per_class", value=np.full(shape, most), present=draw.chance(0.95))
    draw.input("iou_threshold", value=np.full(shape, draw.pick([0, 0.2, 1 / 3, 0.5, 0.5, 1, 1.5])))
    draw.input("score_threshold", value=np.full(shape, draw.pick([0, 0.3, 0.5, -np.inf])))


lacks(["GridSample"], "Only 4-D or 5-D|Only support GridSample Cubic|must be non-empty")
lacks(["AffineGrid"], r"=0\) must be positive|running Split node")
known(
    "RoiAlign of a box that ends before it starts",
    ["RoiAlign"],
    THEY_REFUSE,
    lambda case: (case.inputs["rois"][:, 2:] < case.inputs["rois"][:, :2]).any(),
    "onnxruntime's number of samples becomes negative",
)
known(
    "a NaN or an infinity whose weight is 0",
    ["RoiAlign"],
    VALUES,
    holds_non_finite,
    "onnxruntime reads the first element for a point outside the image",
)
known(
    "the maximum of a window that holds a NaN",
    ["MaxRoiPool"],
    VALUES,
    holds_non_finite,
    "onnxruntime gives NaN or a number, depending on where the NaN lies",
)
known(
    "GridSample with another opset's name for its mode",
    ["GridSample"],
    THEY_REFUSE,
    lambda case: (
        case.attribute("mode") != "nearest"
        and case.attribute("mode").startswith("bi") != (case.opset < 20)
    ),
    "the meaning is plain",
)
