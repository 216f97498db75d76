"""Arithmetic, logic, activations and casts."""

import ml_dtypes
import numpy as np
from onnx import helper

from mortise.compiler.dtypes import E8M0, NARROW, bit_width
from tests.sweep import THEY_REFUSE, VALUES, known, recipe
from tests.sweep.drawing import is_float


@recipe("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Reciprocal", "Sqrt", "Erf")
@recipe("Exp", "Expm1", "Log", "Log1p", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan")
@recipe("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh", "IsNaN", "IsInf")
@recipe("Not", "And", "Or", "Xor", "BitwiseNot", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
@recipe("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Where")
@recipe("Add", "Sub", "Mul", "Sum", "Mean", "Max", "Min", "PRelu")
@recipe("Relu", "Sigmoid", "HardSwish", "Softplus", "Softsign", "Mish")
def from_the_schema_alone(draw):
    """The inputs broadcast together, and any attributes are flags."""


@recipe("LeakyRelu", "ThresholdedRelu", "Shrink", "Elu", "Selu", "Celu", "Swish", "HardSigmoid")
def with_coefficients(draw):
    for name in draw.schema.attributes:
        draw.attribute(name, [-1.5, 0.0, 0.25, 0.5, 1.0, 2.5])


@recipe("Gelu", "GeGLU", "SwiGLU")
def gated(draw):
    shape = draw.shape()
    draw.attribute("approximate", ["none", "tanh"])
    if draw.op_type == "SwiGLU" and draw.chance():
        draw.case.opset = 29  # onnxruntime only checks its shapes; there `onnx.reference` judges.
    for number in range(len(draw.schema.inputs)):
        draw.input(number, shape, edges=True)


@recipe("Div", "Mod")
def division(draw):
    shape, dtype = draw.shape(), draw.dtype("A")
    divisor = draw.values(draw.broadcastable(shape), dtype, edges=True)
    if not is_float(dtype) and draw.chance(0.9):
        divisor[divisor == 0] = 3
    draw.input("A", draw.broadcastable(shape), edges=True)
    draw.input("B", value=divisor)


@recipe("Pow")
def power(draw):
    shape = draw.shape()
    draw.input("X", draw.broadcastable(shape), edges=True)
    if draw.chance(0.4):
        draw.input("Y", value=draw.pick([-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 5]))
    else:
        draw.input("Y", draw.broadcastable(shape), edges=True)


@recipe("BitShift")
def shift(draw):
    shape = draw.shape()
    draw.attribute("direction", ["LEFT", "RIGHT"])
    draw.input("X", draw.broadcastable(shape), edges=True)
    draw.input("Y", draw.broadcastable(shape), low=0, high=draw.pick([7, 70]), edges=True)


@recipe("Clip")
def clip(draw):
    draw.input("input", draw.shape(), edges=True)
    for bound in ("min", "max"):
        is_input = bound not in draw.schema.attributes
        draw.input(bound, (1,) if is_input and draw.chance(0.2) else (), edges=True)


def _is_beyond_float64(case):
    base, exponent = (x.astype(float) for x in case.arrays)
    dtype = case.inputs["X"].dtype
    limit = min(2**53, ml_dtypes.iinfo(dtype).max) if dtype.kind == "i" else None
    is_rounded = case.inputs["Y"].dtype.kind in "iu" and abs(exponent) >= 2**53
    return is_rounded | (limit is not None and ~(abs(base**exponent) < limit))


known(
    "Checks of values that no result needs",
    ["Div", "Mod"],
    THEY_REFUSE,
    lambda case: not case.inputs["A"].size and not case.inputs["B"].all(),
    "onnxruntime checks a divisor that it never uses",
)
known(
    "Large integer powers",
    ["Pow"],
    VALUES,
    _is_beyond_float64,
    "onnxruntime computes them in float64, and converts a result that is out of range",
)
known(
    "Shrink of large integers",
    ["Shrink"],
    VALUES,
    lambda case: case.arrays[0].dtype.kind in "iu" and abs(case.arrays[0].astype(float)) >= 2**23,
    "onnxruntime computes it in float32",
)


def _type_code(dtype):
    return helper.np_dtype_to_tensor_dtype(dtype)


@recipe("Cast", "CastLike")
def cast(draw):
    shape = draw.shape(0, 2)
    draw.dtype("input", [draw.pick(draw.schema.dtypes["T1"])] if draw.chance(0.3) else None)
    draw.input("input", shape, edges=True, **draw.pick([{}, {"low": -600, "high": 600}]))
    narrow = [x for x in draw.schema.dtypes["T2"] if x in NARROW]
    target = draw.dtype("output", draw.pick([None, None, narrow, [E8M0]]))
    draw.input("target_type", draw.shape(0, 1))
    draw.attribute("to", [_type_code(target)])
    draw.attribute("saturate", [0, 1], present=None if "float8" in target.name else False)
    modes = ["up", "down", "nearest"]
    draw.attribute("round_mode", modes, present=None if target == E8M0 else False)


@recipe("BitCast")
def bit_cast(draw):
    width = bit_width(draw.input("input", draw.shape(), edges=True).dtype)
    # Most bytes are no valid bool.
    alike = [x for x in draw.schema.dtypes["T2"] if bit_width(x) == width and x != np.bool_]
    draw.attribute("to", [_type_code(draw.dtype("output", alike))])


def _target(case):
    if case.operator == "CastLike":
        return case.inputs["target_type"].dtype
    return helper.tensor_dtype_to_np_dtype(case.attribute("to"))


def _is_out_of_range(case):
    x, target = case.inputs["input"], _target(case)
    if not is_float(x.dtype) or "int" not in target.name:
        return False
    if target in (np.uint32, np.uint64) or x.dtype == E8M0:
        return ~((x.astype(float) > -1) & (x.astype(float) < ml_dtypes.iinfo(target).max + 1.0))
    return False


def _is_wrong_for_float8(case):
    x, target = case.inputs["input"], _target(case)
    size = abs(x.astype(float))
    if target == np.bool_ and "float8" in x.dtype.name:
        return size <= 2.0**-127
    overflows = target == ml_dtypes.float8_e5m2 and not case.attribute("saturate")
    return overflows & (size >= 61440) & (size < 65536)


known(
    "Floats that an integer type cannot hold",
    ["Cast", "CastLike"],
    VALUES,
    _is_out_of_range,
    "ONNX leaves it open, and onnxruntime's result depends on the processor's instructions",
)
known(
    "Casts at the ends of the float8 types",
    ["Cast", "CastLike"],
    VALUES,
    _is_wrong_for_float8,
    "onnxruntime tests the bits for zero, and rounds up into the bits of a NaN",
)
known(
    "The round_mode of CastLike",
    ["CastLike"],
    VALUES,
    lambda case: case.attribute("round_mode", "up") != "up",
    "onnxruntime ignores it",
)
known(
    "The sign of NaN",
    ["Sign"],
    VALUES,
    lambda case: case.arrays[0].itemsize == 2 and np.isnan(case.arrays[0].astype(float)),
    "onnxruntime gives 0 for the 16-bit floats, and NaN for the others",
)
