"""Random operators. Their numbers are our own, so only types, shapes and refusals are compared."""

import numpy as np
from onnx import TensorProto

from tests.sweep import THEY_REFUSE, known, lacks, recipe

_FLOATS = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16


@recipe("RandomUniform", "RandomNormal", "RandomUniformLike", "RandomNormalLike", "Bernoulli")
def random(draw):
    draw.case.is_random = True
    draw.attribute("dtype", _FLOATS)
    draw.attribute("low", [-1.0, 0.0])
    draw.attribute("shape", [list(draw.shape(1))])
    draw.input("input", draw.shape(), low=0, high=1)


@recipe("Multinomial")
def multinomial(draw):
    draw.case.is_random = True
    draw.attribute("dtype", [TensorProto.INT32, TensorProto.INT64])
    draw.attribute("sample_size", [draw.length()])
    draw.input("input", draw.shape(2, 2))


@recipe("Dropout")
def dropout(draw):
    draw.input("data", draw.shape(), edges=True)
    is_training = draw.input("training_mode", value=draw.chance())
    ratio = draw.input("ratio", value=draw.pick([0.0, 0.25, 0.5, 0.9, 1.0, -0.5]))
    draw.attribute("seed", [0, 7])
    draw.case.is_random = bool(is_training and ratio != 0)


lacks(["Multinomial"], "(batch_size|num_samples) is < 1")
known(
    "Dropout outside training with a ratio out of range",
    ["Dropout"],
    THEY_REFUSE,
    lambda case: (
        not np.any(case.inputs.get("training_mode")) and not 0 <= case.inputs.get("ratio", 0) < 1
    ),
    "ONNX says that the ratio is then ignored",
)
