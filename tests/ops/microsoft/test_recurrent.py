"""DynamicQuantizeLSTM. onnxruntime judges one sequence at a time, as we quantise each alone."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

from mortise.providers.simd.native.target import host_targets
from tests.harness import SIMD, Case, check, node_case, oracle, seeded
from tests.ops.checking import check_each, refused


def quantised_lstm(x, units, *optional, dtype=np.int8, per_row=False, fed=(), **attributes):
    """The bytes stay small enough for onnxruntime's products not to saturate."""
    random, cells = np.random.default_rng(0), 1 + (attributes.get("direction") == "bidirectional")
    middle, shape = 64 if dtype == np.uint8 else 0, (cells, 4 * units)[: 1 + per_row]
    w, r = (
        random.integers(middle - 60, middle + 60, (cells, depth, 4 * units), dtype)
        for depth in (x.shape[2], units)
    )
    scales = np.float32(random.uniform(0.002, 0.004, (2, *shape)))
    zero, optional = np.full(shape, middle, dtype), [*optional, *[None] * 5][:5]
    return node_case(
        "DynamicQuantizeLSTM",
        *(x, w, r, *optional, scales[0], zero, scales[1], zero),
        domain="com.microsoft",
        constants={1, 2, 8, 9, 10, 11} - set(fed),
        outputs=3,
        hidden_size=units,
        **attributes,
    )


def test_one_sequence(provider):
    x, states = seeded(5, 1, 6), seeded(2, 2, 1, 7)
    optional = seeded(2, 56), np.int32([3]), *states, seeded(2, 21)
    check_each(
        provider,
        quantised_lstm(x, 20),
        quantised_lstm(x, 7, *optional, dtype=np.uint8, per_row=True, direction="bidirectional"),
        quantised_lstm(x, 3, fed=range(12), direction="reverse", clip=0.5, input_forget=1),
    )


def check_batch(provider, batch):
    x = seeded(4, batch, 6).clip(-1, 1)
    x[0, :, :2] = -1, 1  # So each sequence alone has the range of the whole input.
    alone = [oracle(quantised_lstm(x[:, [n]], 18, dtype=np.uint8)) for n in range(batch)]
    wanted = (np.concatenate(parts, -2) for parts in zip(*alone, strict=True))
    check(provider, quantised_lstm(x, 18, dtype=np.uint8), *wanted)


@pytest.mark.parametrize("batch", [5, 7])
def test_the_sequences_of_a_batch_are_quantised_apart(provider, batch):
    check_batch(provider, batch)


@pytest.mark.parametrize("isa", list(host_targets())[1:])
def test_every_instruction_set(isa):
    check_batch((SIMD, {"isa": isa}), 5)


@pytest.mark.parametrize("per_channel", [False, True])
def test_what_the_quantiser_writes(provider, tmp_path, per_channel):
    weights = seeded(1, 32, 6) / 3, seeded(1, 32, 8) / 3, seeded(1, 64)
    case = node_case("LSTM", seeded(5, 1, 6), *weights, constants=[1, 2, 3], hidden_size=8)
    case.model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y0", 1, [None] * 4))
    path = tmp_path / "quantised.onnx"
    quantize_dynamic(case.model, path, per_channel=per_channel, reduce_range=True)
    model = onnx.load(path)
    assert [node.op_type for node in model.graph.node] == ["DynamicQuantizeLSTM"]
    check(provider, Case(model, case.feeds))


def test_scales_have_to_fit_the_weights():
    case = quantised_lstm(seeded(2, 1, 3), 2, fed=[10])
    case.feeds["x10"] = np.float32([1, 2])
    refused(case, r"R_scale has the shape \[2\], not \[1\]")
