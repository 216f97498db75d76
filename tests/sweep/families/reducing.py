"""Reductions, running sums, softmaxes, norms and losses."""

from functools import partial

import numpy as np
from ml_dtypes import finfo

from tests.sweep import THEY_REFUSE, VALUES, WE_REFUSE, known, lacks, recipe
from tests.sweep.drawing import is_float

OVERFLOW = "Overflow along the way"
_SUMS = ["ReduceSum", "ReduceMean", "ReduceL1", "ReduceLogSum"]
_SQUARES = ["ReduceL2", "ReduceSumSquare"]
_REDUCTIONS = [*_SUMS, *_SQUARES, "ReduceProd", "ReduceMax", "ReduceMin", "ReduceLogSumExp"]
_OTHER_NORMS = [f"{x}Normalization" for x in ("Batch", "Group", "Instance", "Lp", "MeanVariance")]
_LOSSES = ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"]
_LAYER_NORMS = ["LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"]


@recipe(*_REDUCTIONS)
def reduction(draw):
    rank = draw.input("data", draw.shape(), edges=True).ndim
    draw.input("axes", value=draw.axes(rank))


@recipe("ArgMax", "ArgMin", "Softmax", "LogSoftmax", "Hardmax", "LogCumSumExp", "LpNormalization")
def along_an_axis(draw):
    draw.axis(draw.input(0, draw.shape(1), edges=True).ndim)
    draw.attribute("p", [1, 2])


@recipe("CumSum", "CumProd")
def running(draw):
    rank = draw.input("x", draw.shape(1, 3), edges=True).ndim
    draw.input("axis", value=np.full(draw.pick([(), (), (1,)]), draw.between(-rank, rank - 1)))


@recipe(*_LAYER_NORMS)
def layer_norm(draw):
    shape = draw.input("X", draw.shape(1), edges=True).shape
    normalised = shape[draw.axis(len(shape)) :]
    draw.attribute("stash_type", [1, 1, 1, 11])
    for number in (1, 2):
        draw.input(number, normalised if draw.chance(0.6) else draw.broadcastable(shape))


@recipe("InstanceNormalization", "GroupNormalization")
def channel_norm(draw):
    shape = list(draw.shape(2 if draw.chance(0.1) else 3))
    groups = draw.attribute("num_groups", [1, 2, 3])
    shape[1] *= groups or 1
    draw.attribute("stash_type", [1, 1, 1, 11])
    draw.input(0, shape, edges=True)
    draw.input(1, [groups if groups and draw.opset < 21 else shape[1]])
    draw.input(2, draw.case.arrays[1].shape)


@recipe("BatchNormalization")
def batch_norm(draw):
    shape = draw.input("X", draw.shape(1), edges=True).shape
    each = shape[1:2] if draw.attribute("spatial", [0, 1], default=1) else shape[1:]
    for number in (1, 2, 3):
        draw.input(number, each or (1,))
    draw.input(4, each or (1,), low=0.1, high=2)
    trains = draw.attribute("training_mode", [0, 1], default=draw.chance(0.3))
    draw.outputs(len(draw.schema.outputs) if trains else 1)


@recipe("MeanVarianceNormalization")
def mean_variance_norm(draw):
    rank = draw.input("X", draw.shape(1, 5), edges=True).ndim
    draw.attribute("axes", [draw.axes(rank)], present=rank < 4 or None)


@recipe("LRN")
def local_response_norm(draw):
    draw.input("X", draw.shape(4, 4) if draw.chance(0.8) else draw.shape(2, 5), edges=True)
    draw.attribute("size", [1, 2, 3, 3, 5, 5, 7])


@recipe(*_LOSSES)
def loss(draw):
    batch, classes, *others = draw.input(0, draw.shape(2), edges=True).shape
    target = draw.values((batch, *others), np.int64, low=0, high=classes - 1)
    ignored = draw.attribute("ignore_index", [-100, -1, 0, 1, classes])
    if ignored is not None:
        target[draw.generator.random(target.shape) < 0.3] = ignored
    draw.attribute("reduction", ["none", "sum", "mean"])
    draw.input(1, value=target)
    draw.input(2, [classes], low=0.1, high=2)


def _first(case):
    return case.arrays[0].astype(float)


def _along_axes(case, function, x):
    """A mask for the result of a reduction."""
    axes = case.inputs.get("axes", case.attribute("axes", []))
    axes = {axis % x.ndim for axis in axes} if x.ndim else ()
    axes = tuple(axes) or (() if case.attribute("noop_with_empty_axes") else None)
    return function(x, axes, keepdims=bool(case.attribute("keepdims")))


def has_huge_values(case):
    """Whether an input has a finite value whose square is beyond float32."""
    sizes = [abs(x.astype(float)) for x in case.arrays if is_float(x.dtype)]
    return any((np.isfinite(x) & (x > 1e19)).any() for x in sizes)


def _is_beyond_float64(case):
    if is_float(case.arrays[0].dtype):
        return False
    terms = abs(_first(case)) ** (2 if case.operator in _SQUARES else 1)
    return _along_axes(case, np.prod if case.operator == "ReduceProd" else np.sum, terms) >= 2**53


def _meets_nan(case):
    found = np.isnan(_first(case))
    if case.operator.startswith("Reduce"):
        return _along_axes(case, np.any, found)
    if case.operator == "Hardmax" and case.opset < 13:
        return found.any(
            tuple(range(case.attribute("axis") % found.ndim, found.ndim)), keepdims=True
        )
    return found.any(case.attribute("axis"), keepdims=bool(case.attribute("keepdims", 1)))


def _exponential_leaves_its_type(case):
    dtype = case.arrays[0].dtype
    if case.opset < 28 or not is_float(dtype):
        return False
    limit = -np.log(float(finfo(dtype).smallest_normal))
    return abs(_along_axes(case, partial(np.max, initial=-np.inf), _first(case))) > limit


def _is_constant_along_axes(case):
    x = _first(case)
    axes = tuple({axis % x.ndim for axis in case.attribute("axes", range(2, x.ndim))})
    return x.max(axes, keepdims=True) == x.min(axes, keepdims=True)


def _has_mismatched_shapes(case):
    scores, target, *weights = case.arrays
    wanted = scores.shape[:1] + scores.shape[2:]
    return target.shape != wanted or any(x.shape != scores.shape[1:2] for x in weights)


known(
    "NaN in a maximum or minimum",
    ["ReduceMax", "ReduceMin", "ReduceLogSumExp", "ArgMax", "ArgMin", "Hardmax"],
    VALUES,
    _meets_nan,
    "onnxruntime keeps or drops a NaN, depending on where it lies, and may drop its neighbours",
)
known(
    "Reductions of large integers",
    [*_SUMS, *_SQUARES, "ReduceProd", "ReduceLogSumExp"],
    VALUES,
    _is_beyond_float64,
    "onnxruntime computes them in float64",
)
known(
    OVERFLOW,
    [*_SUMS, *_SQUARES, *_LAYER_NORMS, *_OTHER_NORMS, "ReduceProd", "CumSum", "CumProd"],
    VALUES,
    has_huge_values,
    "the order of the steps decides it",
)
known(
    "LRN after a large value",
    ["LRN"],
    VALUES,
    lambda case: np.logical_or.accumulate(~(abs(_first(case)) < 20), 1),
    "onnxruntime's running sum carries its rounding error, or a NaN, to all later channels",
)
known(
    "Norms of equal values",
    ["MeanVarianceNormalization", "InstanceNormalization"],
    VALUES,
    _is_constant_along_axes,
    "onnxruntime divides 0 by 0, or magnifies its rounding error",
)
known(
    "Invalid nodes that onnxruntime runs",
    ["ArgMax", "ArgMin"],
    WE_REFUSE,
    lambda case: case.opset < 11 and case.arrays[0].ndim == 0,
    "a scalar has no axis, as it says itself from opset 11 on",
)
known(
    "Invalid nodes that onnxruntime runs",
    _LOSSES,
    WE_REFUSE,
    _has_mismatched_shapes,
    "unless the shapes are static, it reads only a part of the scores or of the weights",
)
known(
    "Invalid nodes that onnxruntime runs",
    ["GroupNormalization"],
    WE_REFUSE,
    lambda case: case.spoiled and 1 in (case.inputs["scale"].size, case.inputs["bias"].size),
    "its function body broadcasts the scale and the bias",
)
known(
    "Invalid nodes that onnxruntime runs",
    ["MeanVarianceNormalization"],
    WE_REFUSE,
    lambda case: any(
        not 0 <= x + case.arrays[0].ndim < 2 * case.arrays[0].ndim for x in case.attribute("axes")
    ),
    "it ignores an axis that is out of range",
)
known(
    "Checks that onnxruntime makes only on constants",
    _REDUCTIONS,
    THEY_REFUSE,
    lambda case: (
        case.arrays[0].ndim == 0 and len(case.inputs.get("axes", case.attribute("axes", [])))
    ),
    "it ignores the same axes of a scalar if they are fed",
)
known(
    "Infinities in a mean or a softmax",
    ["LayerNormalization", "ReduceLogSumExp"],
    VALUES,
    lambda case: np.isinf(_first(case)).any(),
    "onnxruntime's result depends on where the infinity lies",
)
known(
    "Infinities in a mean or a softmax",
    ["LogSoftmax", "SoftmaxCrossEntropyLoss"],
    VALUES,
    lambda case: case.arrays[0].dtype == np.float64 and not np.isfinite(_first(case)).all(),
    "onnxruntime's result for float64 is not its own for float32",
)
known(
    "ReduceLogSumExp of large magnitudes",
    ["ReduceLogSumExp"],
    VALUES,
    _exponential_leaves_its_type,
    "from opset 28 on, onnxruntime does not subtract the maximum first",
)
known(
    "ReduceLogSumExp of integers",
    ["ReduceLogSumExp"],
    VALUES,
    lambda case: not is_float(case.arrays[0].dtype),
    "onnxruntime sometimes truncates the terms",
    within=5,
)
known(
    "Norms of float64",
    ["GroupNormalization"],
    VALUES,
    lambda case: case.arrays[0].dtype == np.float64,
    "onnxruntime computes it in float32",
    within=1e-3,
)
lacks(["MeanVarianceNormalization"], "bound to different types")
lacks(["BatchNormalization"], "Training mode only supports spatial")
lacks(
    ["GroupNormalization"],
    "Invalid position of 0|The dimension with value zero|Input shape:{[0-9,]*0",
)
lacks(_LAYER_NORMS, r"must be at least 1, got 0|Missing Input|\(Mul\) bound to different types")
lacks(["LRN"], r"NumDimensions\(\) == 4|size_ % 2 == 1")
lacks(["MeanVarianceNormalization"], "No valid axes are specified")
lacks(["SoftmaxCrossEntropyLoss"], r"Type 'tensor\(bfloat16\)' of input parameter")
