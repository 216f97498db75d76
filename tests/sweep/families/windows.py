"""Convolutions and pools."""

import math

import numpy as np

from tests.sweep import THEY_REFUSE, VALUES, known, lacks, recipe
from tests.sweep.non_finite import holds_non_finite, plant_non_finite

_POOLS = ["MaxPool", "AveragePool", "LpPool"]
_GLOBAL_POOLS = ["GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"]


def _each(draw, count, low, high):
    return [draw.between(low, high) for _ in range(count)]


def _geometry(draw, rank, most_padding=2):
    """Sets the attributes, and gives an image's and a kernel's lengths, and the windows' counts."""
    kernel = _each(draw, rank, 1, 4 if rank < 3 else 3)
    image = _each(draw, rank, 1 if draw.chance(0.3) else 5, 12)
    if rank < 3 and draw.chance(0.2):
        image[-1] = draw.between(16, 70)
    ones = [1] * rank
    strides = draw.attribute("strides", [_each(draw, rank, 1, draw.pick([2, 3, 6]))], default=ones)
    dilations = draw.attribute("dilations", [ones, _each(draw, rank, 1, 3)], default=ones)
    choices = ["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
    is_explicit = draw.attribute("auto_pad", choices, default="NOTSET") == "NOTSET"
    pads = [min(draw.between(0, 2), most_padding or length - 1) for length in kernel * 2]
    present = draw.chance(0.8 if is_explicit else 0.05)
    pads = draw.attribute("pads", [pads], default=[0, 0] * rank, present=present)
    rooms = np.add(image, pads[:rank]) + pads[rank:] - np.subtract(kernel, 1) * dilations - 1
    return image, kernel, np.maximum(rooms // strides + 1, 1).tolist()


def _channels(draw):
    """The groups, and the channels and filters of each."""
    groups = draw.attribute("group", [1, 1, 2, 3, 16])
    return groups, *(draw.pick([1, 1, 2, 3, 16 if groups < 3 else 1]) for _ in range(2))


@recipe("Conv", "ConvTranspose")
def convolution(draw):
    rank = draw.pick([1, 2, 2, 2, 3])
    image, kernel, _ = _geometry(draw, rank)
    groups, channels, filters = _channels(draw)
    draw.attribute("kernel_shape", [kernel])
    plant_non_finite(draw, draw.input("X", (min(draw.length(), 2), groups * channels, *image)))
    draw.input("B", (groups * filters,))
    sides = (groups * filters, channels) if draw.op_type == "Conv" else (groups * channels, filters)
    bound = 1 / math.sqrt(channels * math.prod(kernel))
    draw.input("W", (*sides, *kernel), low=-bound, high=bound)
    strides = draw.case.attribute("strides", [1] * rank)
    draw.attribute("output_padding", [[draw.between(0, n - draw.chance(0.9)) for n in strides]])
    wanted = [n * stride + draw.between(-1, 2) for n, stride in zip(image, strides, strict=True)]
    draw.attribute("output_shape", [wanted], present=draw.chance(0.25))


@recipe("FusedConv", domain="com.microsoft")
def fused_convolution(draw):
    image, kernel, counts = _geometry(draw, draw.pick([1, 2, 2]))
    groups, channels, filters = _channels(draw)
    draw.attribute("kernel_shape", [kernel])
    x = draw.input("X", (draw.between(1, 2), groups * channels, *image))
    draw.input("W", (groups * filters, channels, *kernel), low=-0.3, high=0.3)
    draw.input("B", (groups * filters,))
    draw.input("Z", (len(x), groups * filters, *counts))
    counts = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "LeakyRelu": 1, "HardSigmoid": 2, "Clip": 2}
    count = counts.get(draw.attribute("activation", counts), 0)
    draw.attribute("activation_params", [[0.25, 0.5][:count]], present=count > 0)


@recipe("DeformConv")
def deformable_convolution(draw):
    rank = draw.pick([1, 2, 2, 2, 2, 2, 3])
    image, kernel, counts = _geometry(draw, rank)
    groups, channels, filters = _channels(draw)
    sets = draw.attribute("offset_group", [1, groups, channels])
    batch, area = min(draw.length(), 2), math.prod(kernel)
    draw.attribute("kernel_shape", [kernel])
    draw.input("X", (batch, groups * channels, *image))
    draw.input("W", (groups * filters, channels, *kernel), low=-0.3, high=0.3)
    offsets = 2 * draw.values((batch, sets * area * rank, *counts), np.float32)
    draw.input("offset", value=np.rint(offsets) if draw.chance(0.3) else offsets)
    draw.input("B", (groups * filters,))
    draw.input("mask", (batch, sets * area, *counts), low=0, high=1)


@recipe("Col2Im")
def columns_to_image(draw):
    image, block, counts = _geometry(draw, draw.between(1, 3))
    shape = min(draw.length(), 2), draw.between(1, 3) * math.prod(block), math.prod(counts)
    draw.input("input", shape)
    draw.input("image_shape", value=image)
    draw.input("block_shape", value=block)


@recipe(*_POOLS)
def pool(draw):
    image, kernel, _ = _geometry(draw, draw.pick([1, 2, 2, 3]), 2 * draw.chance(0.05))
    draw.attribute("kernel_shape", [kernel])
    draw.attribute("p", [1, 2, 3])
    draw.input("X", (min(draw.length(), 2), draw.length(), *image), edges=draw.op_type == "MaxPool")


@recipe(*_GLOBAL_POOLS)
def global_pool(draw):
    draw.attribute("p", [1, 2, 3])
    draw.input("X", draw.shape(3, 5), edges=draw.op_type == "GlobalMaxPool")


lacks(["Conv"], "Dilation not supported for AutoPadType")
lacks(_POOLS, "Pad should be smaller than kernel|padding values must be non-negative")
lacks([*_POOLS, *_GLOBAL_POOLS], "Only N can be zero|Unsupported pooling size")
lacks(["DeformConv"], "Input X must be 4D")
lacks(["ConvTranspose"], "may be too large for stride")


def _is_dilated(case):
    return max(case.attribute("dilations") or [1]) > 1


def _has_uneven_phases(case):
    strides = case.attribute("strides") or 1
    return np.mod(case.inputs["W"].shape[2:], strides).any() or _is_dilated(case)


def _holds_nan(case):
    return np.isnan(case.inputs["X"].astype(float)).any()


known(
    "the maximum of a window that holds a NaN",
    ["MaxPool", "GlobalMaxPool"],
    VALUES,
    _holds_nan,
    "onnxruntime gives NaN, a number or -inf, depending on where the NaN lies",
)
known(
    "dilated Col2Im of one or three axes",
    ["Col2Im"],
    VALUES,
    lambda case: case.inputs["image_shape"].size != 2 and _is_dilated(case),
    "onnxruntime mixes up the channels",
)
known(
    "an attribute that is an empty list",
    [*_POOLS, "Conv", "ConvTranspose", "DeformConv", "Col2Im"],
    THEY_REFUSE,
    lambda case: [] in case.attributes.values(),
    "only onnxruntime's shape inference refuses it; its kernels take the default, as we do",
)
known(
    "dilated AveragePool with SAME padding",
    ["AveragePool"],
    (VALUES, THEY_REFUSE),
    lambda case: "SAME" in case.attribute("auto_pad") and _is_dilated(case),
    "onnxruntime pads as if there were no dilations, and fails ONNX's suite",
)
known(
    "ConvTranspose of a NaN or an infinity",
    ["ConvTranspose"],
    VALUES,
    lambda case: holds_non_finite(case) and _has_uneven_phases(case),
    "our filters are padded with zeros, which turn it into NaN for some neighbours",
)
