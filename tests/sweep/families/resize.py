"""Resize and Upsample, at lengths up to thousands, where float32's rounding picks elements."""

import numpy as np

from tests.sweep import THEY_REFUSE, VALUES, known, lacks, recipe
from tests.sweep.non_finite import holds_non_finite, plant_non_finite

_SCALES = 0.25, 0.3, 1 / 3, 0.5, 0.6, 2 / 3, 0.7, 0.9, 1, 1.01, 1.1, 1.2, 1.5, 1.7, 2, 2, 2.3, 3, 4
_TRANSFORMS = [
    *("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize", "half_pixel_symmetric"),
]
_LAYOUTS = [
    *[(4, [2, 3])] * 4,
    *[(4, [1, 2])] * 2,
    *((1, [0]), (2, [0, 1]), (3, [2]), (3, [0, 1]), (3, [0, 1, 2]), (4, [1, 3]), (5, [2, 3, 4])),
]
"""A rank, and the axes that are resized."""


def _image(draw):
    rank, axes = draw.pick(_LAYOUTS)
    shape = [draw.length() if axis in axes else draw.between(1, 3) for axis in range(rank)]
    shape[draw.pick(axes)] = draw.pick(
        [draw.length(), draw.between(8, 120), 10 * draw.between(1, 200), draw.between(100, 3000)]
    )
    bounds = {} if "float" in draw.dtype("X").name else {"low": -128, "high": 255}
    plant_non_finite(draw, draw.input("X", shape, **bounds))
    return shape, axes


def _scale(draw):
    return draw.pick(_SCALES) if draw.chance(0.8) else draw.random.uniform(0.2, 3)


@recipe("Resize", "Upsample")
def resize(draw):
    shape, moved = _image(draw)
    rank, is_old = len(shape), draw.opset < 11
    mode = draw.attribute("mode", ["nearest", "linear", "linear", "cubic"][: 3 if is_old else 4])
    draw.attribute("nearest_mode", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    transform = draw.attribute("coordinate_transformation_mode", _TRANSFORMS)
    antialias = draw.attribute("antialias", [0, int(mode != "nearest" or draw.chance(0.1))])
    draw.attribute("exclude_outside", [0, int(mode == "cubic" or antialias or draw.chance(0.1))])
    draw.attribute("cubic_coeff_a", [-0.5, -0.75, -0.6])
    draw.attribute("extrapolation_value", [0.0, 7.5])
    listed = [axis - rank * draw.chance(0.3) for axis in draw.random.sample(moved, len(moved))]
    axes = [n % rank for n in draw.attribute("axes", [listed], default=range(rank))]
    scales = [_scale(draw) if axis in moved else 1 for axis in axes]
    if transform == "tf_crop_and_resize":
        starts = [draw.pick([0, 0.1, 0.25, -0.2, 0.7]) if n in moved else 0 for n in axes]
        ends = [draw.pick([1, 1, 0.9, 0.5, 1.3]) if n in moved else 1 for n in axes]
        draw.dtype("roi", [np.float32])
        draw.input("roi", value=starts + ends, present=draw.chance(0.9))
    else:
        draw.input("roi", value=[], present=draw.chance(0.2))
    if is_old or draw.chance():
        grows = draw.op_type == "Upsample" and draw.chance(0.9)
        draw.input("scales", value=[max(x, 1 / x) if grows else x for x in scales], present=True)
        return
    # onnxruntime's shape inference refuses these two if it does not know their lengths.
    if draw.input("scales", value=[], present=draw.chance(0.2)) is not None:
        draw.case.constants.add("scales")
    if not draw.case.static:
        draw.case.constants.add("sizes")
    sizes = [int(np.ceil(shape[axis] * scale)) for axis, scale in zip(axes, scales, strict=True)]
    draw.input("sizes", value=sizes, present=True)
    if "axes" in draw.case.attributes or len(moved) == rank:
        draw.attribute("keep_aspect_ratio_policy", ["stretch", "not_larger", "not_smaller"])


def _crops_without_resizing(case):
    if case.attribute("coordinate_transformation_mode") != "tf_crop_and_resize":
        return False
    x, roi, sizes = (case.inputs.get(name, np.empty(0)) for name in ("X", "roi", "sizes"))
    lengths = np.take(x.shape, case.attribute("axes", range(x.ndim)))
    if case.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        choose = min if case.attribute("keep_aspect_ratio_policy") == "not_larger" else max
        sizes = np.rint(lengths * choose(sizes / lengths))
    wanted = sizes if sizes.size else np.floor(lengths * case.inputs["scales"])
    return roi.size and ((wanted == lengths) & (roi.reshape(2, -1).T != (0, 1)).any(1)).any()


def _filters(case):
    return case.attribute("mode") == "cubic" or case.attribute("antialias", 0)


lacks(
    ["Resize", "Upsample"],
    "mode only support|only supports mode|exclude_outside can|Tensor type mismatch",
)
known(
    "Resize that crops an axis and keeps its length",
    ["Resize"],
    VALUES,
    _crops_without_resizing,
    "onnxruntime ignores the region",
)
known(
    "Resize that keeps the aspect ratio of negative axes",
    ["Resize"],
    VALUES,
    lambda case: (
        case.attribute("keep_aspect_ratio_policy", "stretch") != "stretch"
        and min(case.attribute("axes", [0])) < 0
    ),
    "onnxruntime does not resize those axes",
)
known(
    "cubic or antialiased Resize of int8",
    ["Resize"],
    VALUES,
    lambda case: case.inputs["X"].dtype == np.int8 and _filters(case),
    "onnxruntime clips the results to the range of uint8",
)
known(
    "a NaN or an infinity whose weight is 0",
    ["Resize", "Upsample"],
    VALUES,
    lambda case: case.attribute("mode") != "nearest" and holds_non_finite(case),
    "onnxruntime reads more elements that have no share in the result",
)
known(
    "cubic or antialiased Resize of int32",
    ["Resize"],
    VALUES,
    lambda case: case.inputs["X"].dtype == np.int32 and _filters(case),
    "both sum in float32, and a last bit can decide a tie",
    within=1,
)
known(
    "lengths given with a surplus axis",
    ["Resize", "Col2Im"],
    THEY_REFUSE,
    lambda case: (
        case.spoiled in ("sizes", "scales", "roi", "image_shape", "block_shape")
        and case.inputs[case.spoiled].ndim != 1
    ),
    "only onnxruntime's shape inference refuses them; its kernels read the elements, as we do",
)
