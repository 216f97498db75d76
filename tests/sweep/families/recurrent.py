"""RNN, GRU and LSTM."""

import numpy as np

from tests.sweep import VALUES, known, lacks, recipe

_CELLS = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}
"""The numbers of gates and of activations."""
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), 0),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), 1),
    **dict.fromkeys(("Affine", "ScaledTanh", "HardSigmoid"), 2),
}


def _activations(draw, count):
    names = [draw.pick(_PARAMETERS) for _ in range(count)]
    draw.attribute("activations", [names], present=draw.chance(0.5))
    names = draw.case.attributes.get("activations", [])
    for number, attribute in enumerate(("activation_alpha", "activation_beta")):
        takers = [x for x in names if _PARAMETERS[x] > number or draw.chance(0.1)]
        values = [draw.pick([0.1, 0.3, 0.75]) for _ in takers]
        draw.attribute(attribute, [values] if values else [])


@recipe(*_CELLS)
def recurrent(draw):
    draw.dtype("X", [np.float32] if draw.chance(0.8) else None)
    gates, functions = _CELLS[draw.op_type]
    direction = draw.attribute("direction", ["forward", "reverse", "bidirectional"])
    cells = 1 + (direction == "bidirectional")
    steps, batch, features = min(draw.length(), 7), draw.length(), draw.length()
    units = draw.length(empty=False)
    draw.attribute("hidden_size", [units], present=draw.chance(0.95))
    draw.attribute("clip", [0.3, 1.0, 5.0] * 3 + [0.0, -1.0], present=draw.chance(0.3))
    _activations(draw, cells * functions)
    is_batch_first = draw.attribute("layout", [0] * 9 + [1])
    draw.input("X", (batch, steps, features) if is_batch_first else (steps, batch, features))
    small = {"low": -0.3, "high": 0.3}
    draw.input("W", (cells, gates * units, features), **small)
    draw.input("R", (cells, gates * units, units), low=-0.5 / units, high=0.5 / units)
    draw.input("B", (cells, 2 * gates * units), **small)
    draw.input("P", (cells, 3 * units), **small)
    draw.input("sequence_lens", (batch,), low=0, high=steps)
    for state in ("initial_h", "initial_c"):
        draw.input(state, (batch, cells, units) if is_batch_first else (cells, batch, units))
    flags = [draw.chance(0.8) for _ in draw.schema.outputs]
    draw.outputs(flags if any(flags) else 1)


lacks(list(_CELLS), r'Batchwise recurrent|does not support double|GetAttr\("hidden_size"')
known(
    "a recurrent layer with no steps",
    list(_CELLS),
    VALUES,
    lambda case: len(case.inputs["X"]) == 0,
    "onnxruntime leaves the last states unset",
)
