"""Gathers, scatters and searches."""

import math

import numpy as np

from tests.sweep import THEY_REFUSE, VALUES, WE_REFUSE, known, lacks, recipe

_REDUCTIONS = {"none": 16, "add": 16, "mul": 16, "max": 18, "min": 18, "mean": 29}
"""With the opset that brought each."""


def _positions(draw, shape, length):
    return draw.values(shape, np.int64, low=-length, high=length - 1)


def _updates(draw, shape):
    draw.attribute("reduction", [x for x, since in _REDUCTIONS.items() if since <= draw.opset])
    draw.input("updates", shape, edges=True)


@recipe("Gather")
def gather(draw):
    shape = draw.input("data", draw.shape(1, 3)).shape
    draw.input("indices", value=_positions(draw, draw.shape(0, 2), shape[draw.axis(len(shape))]))


@recipe("GatherElements", "ScatterElements", "Scatter")
def by_elements(draw):
    shape = draw.input("data", draw.shape(1, 3), edges=True).shape
    axis = draw.axis(len(shape))
    part = [draw.between(min(length, 1), length) if draw.chance() else length for length in shape]
    part[axis] = draw.length()
    draw.input("indices", value=_positions(draw, part, shape[axis]))
    _updates(draw, part)


@recipe("GatherND", "ScatterND")
def by_tuples(draw):
    shape = draw.input("data", draw.shape(1), edges=True).shape
    batch = draw.attribute("batch_dims", range(len(shape)), default=0)
    end = draw.between(batch + draw.chance(0.95), len(shape))
    listed = (*shape[:batch], *draw.shape(0, 2))
    indices = np.zeros((*listed, end - batch), np.int64)
    for number, length in enumerate(shape[batch:end]):
        indices[..., number] = _positions(draw, listed, length)
    draw.input("indices", value=indices)
    _updates(draw, (*listed, *shape[end:]))


@recipe("ReverseSequence")
def reverse_sequence(draw):
    shape, is_batch_first = draw.input("input", draw.shape(2)).shape, draw.chance()
    is_given = is_batch_first or None
    batch = draw.attribute("batch_axis", [1 - is_batch_first], present=is_given)
    time = draw.attribute("time_axis", [int(is_batch_first)], present=is_given)
    draw.input("sequence_lens", [shape[batch]], low=0, high=shape[time])


@recipe("TensorScatter")
def tensor_scatter(draw):
    shape = list(draw.input("past_cache", draw.shape(2)).shape)
    axis = draw.attribute("axis", [*range(1 - len(shape), 0), *range(1, len(shape))])
    room, shape[axis] = shape[axis], draw.between(0, shape[axis])
    is_circular = draw.attribute("mode", ["linear", "circular"]) == "circular"
    draw.input("update", shape)
    draw.input("write_indices", shape[:1], low=0, high=20 if is_circular else room - shape[axis])


@recipe("MaxUnpool")
def max_unpool(draw):
    shape = [min(length, 4) for length in draw.shape(3, 5)]
    rank = len(shape) - 2
    kernel = draw.attribute("kernel_shape", [[draw.between(1, 3) for _ in range(rank)]])
    steps = draw.attribute("strides", [[draw.between(1, 3) for _ in kernel]], default=[1] * rank)
    pads = [draw.between(0, (size - 1) // 2) for size in kernel * 2]
    pads = draw.attribute("pads", [pads], default=[0] * 2 * rank)
    whole = shape[:2] + [
        (shape[2 + n] - 1) * steps[n] + kernel[n] - pads[n] - pads[rank + n] for n in range(rank)
    ]
    larger = whole[:2] + [length + draw.between(0, 2) for length in whole[2:]]
    whole = whole if draw.input("output_shape", value=larger) is None else larger
    draw.input("X", shape, edges=True)
    draw.input("I", shape, low=0, high=math.prod(whole) - 1)


def _with_ties(draw, name, shape):
    values = draw.values(shape, draw.dtype(name), edges=True)
    few = draw.values(shape, np.int8, low=0, high=2)
    return draw.input(name, value=few if draw.chance(0.4) else values)


@recipe("TopK")
def top_k(draw):
    shape = _with_ties(draw, "X", draw.shape(1, 3)).shape
    length = shape[draw.axis(len(shape))]
    count = draw.between(min(length, draw.chance(0.9)), length)
    draw.attribute("k", [count])
    draw.input("K", value=[count])


@recipe("NonZero")
def non_zero(draw):
    _with_ties(draw, "X", draw.shape())


@recipe("Compress")
def compress(draw):
    x = draw.input("input", draw.shape(1, 3))
    axis = draw.axis(x.ndim)
    length = x.size if axis is None else x.shape[axis]
    draw.input("condition", [draw.pick([length, length, draw.between(0, length + 2)])])


@recipe("Unique")
def unique(draw):
    draw.axis(_with_ties(draw, "X", draw.shape(0, 3)).ndim)


def _has_nan(case):
    return any(np.isnan(x.astype(float)).any() for x in case.arrays)


def _batches_differ(case):
    count = case.attribute("batch_dims", 0)
    return case.inputs["data"].shape[:count] != case.inputs["indices"].shape[:count]


known(
    "NaN in a maximum or minimum",
    ["ScatterElements", "ScatterND"],
    VALUES,
    lambda case: case.attribute("reduction") in ("max", "min") and _has_nan(case),
    "onnxruntime keeps or drops a NaN, depending on where it lies",
)
known(
    "NaN in Unique",
    ["Unique"],
    VALUES,
    _has_nan,
    "onnxruntime takes a NaN to equal other values, and loses them",
)
known(
    "The order of an unsorted TopK",
    ["TopK"],
    VALUES,
    lambda case: not case.attribute("sorted", 1),
    "ONNX leaves it open, and onnxruntime's depends on its C++ library",
)
known(
    "Invalid nodes that onnxruntime runs",
    ["GatherND"],
    WE_REFUSE,
    _batches_differ,
    "it pairs indices with the wrong batch",
)
known(
    "Checks of values that no result needs",
    ["Gather", "GatherElements", "GatherND", "ReverseSequence", "ScatterND"],
    (THEY_REFUSE, WE_REFUSE),
    lambda case: not case.arrays[0].size,
    "each runtime skips some checks of indices into an empty tensor",
)
lacks(["ScatterElements", "ScatterND"], "data type is not supported")
lacks(["MaxUnpool"], "Computed output dimension is not positive")
lacks(["TopK"], "Invalid value for attribute k|k_temp > 0")
