"""Operators that rearrange, pad or create elements."""

import math

import numpy as np
from onnx import helper

from tests.sweep import THEY_REFUSE, VALUES, WE_REFUSE, known, lacks, recipe
from tests.sweep.drawing import is_float


@recipe("Identity", "Size")
def from_the_schema_alone(draw):
    """They take any tensor."""


@recipe("Shape")
def shape_of(draw):
    draw.attribute("start", range(-6, 7))
    draw.attribute("end", range(-6, 7))


@recipe("Reshape")
def reshape(draw):
    old = draw.input("data", draw.shape()).shape
    new = draw.random.sample(old, len(old)) if draw.chance() else list(old)
    if len(new) > 1 and draw.chance():
        at = draw.between(0, len(new) - 2)
        new[at : at + 2] = [math.prod(new[at : at + 2])]
    if draw.chance(0.3):
        new.insert(draw.between(0, len(new)), 1)
    if not draw.attribute("allowzero", [0, 1]):
        new = [0 if old[n : n + 1] == (x,) and draw.chance(0.3) else x for n, x in enumerate(new)]
    if new and draw.chance():
        new[draw.between(0, len(new) - 1)] = -1
    draw.input("shape", value=new)


@recipe("Flatten")
def flatten(draw):
    rank = draw.input("input", draw.shape()).ndim
    draw.attribute("axis", range(-rank, rank + 1))


@recipe("Squeeze")
def squeeze(draw):
    shape = [1 if draw.chance(0.4) else length for length in draw.shape()]
    draw.input("data", shape)
    draw.input("axes", value=[axis for axis in draw.axes(len(shape)) if shape[axis] == 1])


@recipe("Unsqueeze")
def unsqueeze(draw):
    rank, count = draw.input("data", draw.shape(0, 3)).ndim, draw.between(0, 3)
    axes = draw.axes(rank + count, count)
    is_scalar = count == 1 and draw.has("axes") and draw.chance(0.2)
    draw.input("axes", value=axes[0] if is_scalar else axes)


@recipe("Transpose")
def transpose(draw):
    rank = draw.input("data", draw.shape(0, 5)).ndim
    draw.attribute("perm", [draw.random.sample(range(rank), rank)])


@recipe("Expand")
def expand(draw):
    shape = draw.shape()
    draw.input("input", draw.broadcastable(shape))
    draw.input("shape", value=draw.broadcastable(shape))


@recipe("Tile")
def tile(draw):
    rank = draw.input("input", draw.shape(0, 3)).ndim
    draw.input("repeats", value=[min(draw.length(), 3) for _ in range(rank)])


@recipe("Concat")
def concat(draw):
    shape = list(draw.shape(1))
    axis = draw.axis(len(shape))
    for _ in range(draw.between(1, 4)):
        shape[axis] = draw.length()
        draw.input("inputs", shape)


@recipe("Split")
def split(draw):
    shape, count = list(draw.shape(1, 3)), draw.between(1, 4)
    axis, lengths = draw.axis(len(shape)), [draw.length() for _ in range(count)]
    is_listed = draw.input("split", value=lengths) is not None
    is_counted = draw.attribute("num_outputs", [count], present=not is_listed) is not None
    shape[axis] = sum(lengths) if is_listed or is_counted else count * lengths[0]
    draw.input("input", shape)
    draw.outputs(count)


@recipe("Slice")
def slice_axes(draw):
    shape = draw.input("data", draw.shape(1, 3)).shape
    axes = draw.axes(len(shape))
    if draw.input("axes", value=axes) is None:
        axes = range(len(axes))
    limits = np.iinfo(draw.dtype("starts") if draw.has("starts") else np.int64)
    far = [limits.min, limits.min + 1, limits.max - 1, limits.max, 2**31 - 1, -(2**31)]

    def position(length):
        return draw.pick(far) if draw.chance(0.3) else draw.between(-length - 2, length + 2)

    draw.input("starts", value=[position(shape[axis]) for axis in axes])
    draw.input("ends", value=[position(shape[axis]) for axis in axes])
    steps = [draw.pick(far if draw.chance(0.05) else [-3, -2, -1, -1, 1, 1, 2, 3]) for _ in axes]
    draw.input("steps", value=steps)


@recipe("DepthToSpace", "SpaceToDepth")
def blocks(draw):
    size = draw.attribute("blocksize", [1, 2, 3])
    factors = (1, size * size, 1, 1) if draw.op_type == "DepthToSpace" else (1, 1, size, size)
    draw.attribute("mode", ["DCR", "CRD"])
    draw.input("input", [min(draw.length(), 5) * factor for factor in factors])


@recipe("Pad")
def pad(draw):
    shape = draw.input("data", draw.shape(0 if draw.chance(0.1) else 1, 3)).shape
    draw.attribute("mode", ["constant", "reflect", "edge", *["wrap"] * (draw.opset >= 19)])
    axes = draw.axes(len(shape))
    if draw.input("axes", value=axes) is None:
        axes = range(len(shape))
    crops = draw.chance(0.3)
    ranges = [(-shape[axis] * crops, shape[axis] + draw.pick([0, 0, 3])) for axis in axes]
    draw.input("pads", value=[draw.between(*ends) for ends in ranges * 2])
    draw.input("constant_value", draw.pick([(), (), (1,)]), edges=True)


@recipe("CenterCropPad")
def centre(draw):
    rank = draw.input("input_data", draw.shape(1, 3)).ndim
    axes = draw.attribute("axes", [draw.axes(rank, draw.between(1, rank))], default=range(rank))
    draw.input("shape", value=[draw.length() for _ in axes])


@recipe("ConstantOfShape")
def constant_of_shape(draw):
    draw.input("input", value=draw.shape())
    draw.attribute("value", [draw.values((1,), draw.dtype("output"), edges=True)])


@recipe("Range")
def arange(draw):
    shape = draw.pick([(), (), (), (1,)])
    if is_float(draw.dtype("start")):
        start, delta = draw.between(-30, 30) / 10, draw.pick([-1.5, -0.3, 0, 0.1, 0.25, 0.7, 1, 2])
        limit = start + delta * draw.pick([-2, 0, 0.5, 3, 7, 10, 20.5, 300, 9000])
    else:
        start, limit, delta = draw.between(-20, 20), draw.between(-20, 20), draw.between(-4, 4)
    draw.attribute("stash_type", [1])
    for name, value in {"start": start, "limit": limit, "delta": delta}.items():
        draw.input(name, value=np.full(shape, value))


@recipe("EyeLike")
def eye_like(draw):
    draw.input("input", draw.shape(2, 2))
    draw.attribute("k", range(-6, 7))
    draw.attribute("dtype", [helper.np_dtype_to_tensor_dtype(draw.dtype("output"))])


@recipe("Trilu")
def triangle(draw):
    draw.input("input", draw.shape(2), edges=True)
    draw.input("k", draw.pick([(), (), (1,)]), low=-5, high=5)


@recipe("OneHot")
def one_hot(draw):
    if draw.chance(0.8):  # onnxruntime has kernels for only a few combinations.
        types = draw.pick(["qqq", "fqq", "qqf", "fff", "qif", "iif", "iff", "qfq", "qff", "qfi"])
        for name, code in zip(("indices", "depth", "values"), types, strict=True):
            draw.dtype(name, [np.dtype(code)])
    depth = draw.length()
    draw.axis(draw.input("indices", draw.shape(0, 3), low=-depth - 1, high=depth + 1).ndim + 1)
    draw.input("depth", value=np.full(draw.pick([(), (1,)]), depth + draw.pick([0, 0.5])))
    draw.input("values", (2,), edges=True)


@recipe("Pack", "Unpack")
def bit_packing(draw):
    shape = list(draw.shape(1, 3))
    axis, has_radix = draw.axis(len(shape)), draw.chance()
    bits = draw.attribute("bits", range(1, 9), present=not has_radix)
    radix = draw.attribute("radix", [2, 3, 5, 100], present=has_radix) or 1 << bits
    size = draw.attribute("group_size", [1, 3, 5], present=has_radix, default=1)
    if draw.op_type == "Pack":
        draw.attribute("output_type", [helper.np_dtype_to_tensor_dtype(draw.dtype("Y"))])
        draw.input("X", shape, low=0, high=radix - 1)
    else:
        draw.input("count", value=shape[axis])
        total = math.ceil(shape[axis] / size) * (radix**size - 1).bit_length()
        shape[axis] = math.ceil(total / (8 * draw.dtype("X").itemsize))
        draw.input("X", shape, low=0, high=2**32 - 1)


known(
    "Checks that onnxruntime makes only on constants",
    ["Range"],
    THEY_REFUSE,
    lambda case: len(case.constants) == 3 and any(x.ndim for x in case.arrays),
    "it takes the same vectors of one element if they are fed",
)
known(
    "Checks that onnxruntime makes only on constants",
    ["OneHot"],
    THEY_REFUSE,
    lambda case: case.opset < 11 and "indices" in case.constants and (case.arrays[0] < 0).any(),
    "it takes the same negative indices if they are fed",
)
known(
    "Invalid nodes that onnxruntime runs",
    ["CenterCropPad"],
    WE_REFUSE,
    lambda case: case.spoiled in ("shape", "axes"),
    "its function body broadcasts the lengths, and takes negative ones",
)
known(
    "Invalid nodes that onnxruntime runs",
    ["ConstantOfShape", "Expand", "Reshape"],
    WE_REFUSE,
    lambda case: case.arrays[-1].ndim != 1,
    "it takes some lists of sizes that are not vectors",
)
known(
    "Invalid nodes that onnxruntime runs",
    ["Concat"],
    (WE_REFUSE, VALUES),
    lambda case: case.spoiled and not all(x.size for x in case.arrays),
    "it does not check the shape of an empty input, and leaves a part of its result unwritten",
)
known(
    "An empty input of another rank in Concat",
    ["Concat"],
    THEY_REFUSE,
    lambda case: len({x.ndim for x in case.arrays}) > 1 and not all(x.size for x in case.arrays),
    "onnxruntime skips such an input only if the model does not give its rank",
)
known(
    "A long Range of floats",
    ["Range"],
    VALUES,
    lambda case: (
        is_float(case.arrays[0].dtype)
        and abs(case.arrays[1] - case.arrays[0]).item() > 100 * abs(case.arrays[2].item())
    ),
    "onnxruntime adds delta again and again, so its rounding errors grow",
)
known(
    "Checks that onnxruntime makes only on constants",
    ["Reshape"],
    THEY_REFUSE,
    lambda case: (
        "shape" in case.constants
        and case.attribute("allowzero")
        and {0, -1} <= {*case.inputs["shape"]}
    ),
    "it takes the same shape if it is fed",
)
lacks(["Split"], r"would produce a negative final split|number of splits \(0\)")
lacks(["CenterCropPad"], r"Optype \(Max\) bound to different types")
lacks(["Pad"], "Unexpected mode of 3")  # It cannot wrap an empty tensor.
lacks(["ConstantOfShape"], "Unsupported value attribute datatype")
lacks(
    ["Pad"],
    "ParseData type mismatch for tensor: axes|Pad reflect|no dimensions|zero effective input",
)
