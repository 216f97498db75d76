"""RNN, GRU and LSTM, and the quantised LSTM."""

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


def _quantised_weights(draw, name, cells, rows, depth, most):
    """The bytes stay small enough for onnxruntime's products not to saturate."""
    middle = draw.between(60, 67) if draw.dtype(name) == np.uint8 else 0
    shape = draw.pick([(cells,), (cells, rows)])
    draw.input(name, (cells, depth, rows), low=middle - 60, high=middle + 60)
    draw.input(f"{name}_scale", shape, low=most / 120, high=most / 60)
    draw.input(f"{name}_zero_point", value=np.full(shape, middle))


@recipe("DynamicQuantizeLSTM", domain="com.microsoft")
@recipe(*_CELLS)
def recurrent(draw):
    draw.dtype("X", [np.float32] if draw.chance(0.8) else None)
    gates, functions = _CELLS[draw.op_type.removeprefix("DynamicQuantize")]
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
    for name, depth, most in (("W", features, 0.3), ("R", units, 0.5 / units)):
        if draw.op_type in _CELLS:
            draw.input(name, (cells, gates * units, depth), low=-most, high=most)
        else:
            _quantised_weights(draw, name, cells, gates * units, depth, most)
    draw.input("B", (cells, 2 * gates * units), **small)
    draw.input("P", (cells, 3 * units), **small)
    draw.input("sequence_lens", (batch,), low=0, high=steps)
    # The error of quantising a state grows with its range, which is that of tanh in real models.
    bounds = {} if draw.op_type in _CELLS else {"low": -1, "high": 1}
    for state in ("initial_h", "initial_c"):
        shape = (batch, cells, units) if is_batch_first else (cells, batch, units)
        draw.input(state, shape, **bounds)
    flags = [draw.chance(0.8) for _ in draw.schema.outputs]
    draw.outputs(flags if any(flags) else 1)


lacks(list(_CELLS), r'Batchwise recurrent|does not support double|GetAttr\("hidden_size"')
lacks(["DynamicQuantizeLSTM"], r'GetAttr\("hidden_size"', domain="com.microsoft")
known(
    "The state of a batch in `DynamicQuantizeLSTM`",
    ["DynamicQuantizeLSTM"],
    VALUES,
    lambda case: case.inputs["X"].shape[1] > 1,
    "onnxruntime quantises the states of each thread's sequences by their common range",
    domain="com.microsoft",
    within=0.01,
)
known(
    "a recurrent layer with no steps",
    [*_CELLS, "com.microsoft.DynamicQuantizeLSTM"],
    VALUES,
    lambda case: len(case.inputs["X"]) == 0,
    "onnxruntime leaves the last states unset",
)
known(
    "An empty sum of bytes",
    ["DynamicQuantizeLSTM"],
    VALUES,
    lambda case: case.inputs["W"].size == 0,
    "onnxruntime leaves the product with X unwritten",
    domain="com.microsoft",
)
