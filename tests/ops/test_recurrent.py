import numpy as np
import pytest

import mortise
from tests.harness import SIMD, check, node_case, open_session, oracle, run, seeded

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def operands(kind, steps, batch, units, cells=1, features=5, lengths=None):
    rows, state = GATES[kind] * units, (cells, batch, units)
    inputs = [
        seeded(steps, batch, features),
        seeded(cells, rows, features) / 2,
        seeded(cells, rows, units, seed=1) / np.float32(units**0.5),
        seeded(cells, 2 * rows),
        None if lengths is None else np.array(lengths, np.int32),
        seeded(*state, seed=2),
    ]
    return inputs + ([seeded(*state, seed=3), seeded(cells, 3 * units)] if kind == "LSTM" else [])


def case_of(kind, inputs, **attributes):
    outputs = 3 if kind == "LSTM" else 2
    return node_case(kind, *inputs, outputs=outputs, hidden_size=inputs[2].shape[2], **attributes)


@pytest.mark.parametrize(
    ("kind", "attributes"), [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1})]
)
def test_both_directions_stop_at_each_sequences_length(provider, kind, attributes):
    inputs = operands(kind, 4, 5, 19, cells=2, lengths=[4, 1, 3, 0, 2])
    check(provider, case_of(kind, inputs, direction="bidirectional", constants=[2], **attributes))


def test_one_lstm_serves_every_length_batch_and_width(provider):
    def sized(steps, batch, units):
        inputs = operands(
            "LSTM", steps, batch, units, cells=2, lengths=np.arange(batch) % steps + 1
        )
        return case_of("LSTM", inputs, direction="bidirectional")

    model = sized(2, 2, 3).model
    model.graph.node[0].attribute.pop()  # hidden_size
    session = open_session(provider, model)
    for sizes in [(3, 2, 7), (1, 1, 1), (7, 1, 16), (2, 9, 33), (40, 4, 70)]:
        case = sized(*sizes)
        for found, wanted in zip(session.run(None, case.feeds), oracle(case), strict=True):
            np.testing.assert_allclose(found, wanted, 1e-4, 1e-5)


def test_lstm_with_its_own_activations_a_clip_and_coupled_gates(provider):
    case = case_of(
        "LSTM",
        operands("LSTM", 3, 2, 6, cells=2),
        direction="bidirectional",
        activations=["HardSigmoid", "LeakyRelu", "Softsign", "Sigmoid", "ScaledTanh", "Affine"],
        activation_alpha=[0.3, 0.2, 1.5, 0.7],
        activation_beta=[0.4, 0.6, 0.1],
        clip=1.25,
        input_forget=1,
    )
    check(provider, case)


def test_batch_first_layout_transposes_inputs_and_outputs(provider):
    inputs = operands("LSTM", 3, 2, 4, lengths=[2, 3])
    y, *lasts = oracle(case_of("LSTM", inputs, direction="reverse"))
    for number in (0, 5, 6):
        inputs[number] = inputs[number].swapaxes(0, 1)
    case = case_of("LSTM", inputs, direction="reverse", layout=1)
    check(provider, case, y.transpose(2, 0, 1, 3), *(last.swapaxes(0, 1) for last in lasts))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float16, 1e-3)])
def test_rnn_of_other_types(provider, dtype, tolerance):
    x, w, r = (a.astype(dtype) for a in operands("RNN", 3, 2, 4)[:3])
    hidden = np.zeros((2, 4))
    steps = [hidden := np.tanh(row.astype(float) @ w[0].T + hidden @ r[0].T) for row in x]
    wanted = np.array(steps, dtype)[:, None]
    check(provider, node_case("RNN", x, w, r), wanted, rtol=tolerance, atol=tolerance)


def test_no_steps_leave_the_first_state(provider):
    inputs = operands("GRU", 0, 2, 4)
    check(provider, case_of("GRU", inputs), np.zeros((0, 1, 2, 4), np.float32), inputs[5])


def test_a_length_beyond_the_input_is_an_error(provider):
    with pytest.raises(mortise.InvalidArgument, match="RNN 'node': a sequence length"):
        run(provider, case_of("RNN", operands("RNN", 2, 2, 3, lengths=[1, 3])))


def test_weights_for_too_few_directions_are_refused(provider):
    with pytest.raises(mortise.InvalidArgument, match=r"W has the shape \[1, 9, 5\], not \[2,"):
        run(provider, case_of("GRU", operands("GRU", 2, 2, 3), direction="bidirectional"))


def test_activations_take_their_parameters_as_in_onnxruntime():
    names = ["Sigmoid", "ThresholdedRelu", "Tanh"]
    check(SIMD, case_of("LSTM", operands("LSTM", 3, 2, 4), activations=names))
    both = {"direction": "bidirectional", "activations": ["Tanh", "LeakyRelu"]}
    inputs = operands("RNN", 3, 2, 4, cells=2)
    check(SIMD, case_of("RNN", inputs, activation_alpha=[0.1, 0.6], **both))


def test_a_negative_clip_leaves_an_rnn_unclipped():
    check(SIMD, case_of("RNN", operands("RNN", 2, 2, 3), clip=-1.0))
