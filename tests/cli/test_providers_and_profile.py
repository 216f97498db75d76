import json

import onnx
import pytest

from mortise.providers.simd.native.target import host_targets
from tests.cli.numpy_provider import NumpyProvider
from tests.harness import SIMD, seeded, text_model


class MissingProvider(NumpyProvider):
    name = "MissingExecutionProvider"

    @classmethod
    def unavailable_reason(cls):
        return "install its driver"


def test_providers_shows_instruction_sets_and_how_to_get_what_is_missing(command, add_provider):
    add_provider(MissingProvider)
    found = {x["name"]: x for x in json.loads(command("providers --json").out)["providers"]}
    assert all(isa in found[SIMD]["devices"][0]["description"] for isa in host_targets())
    assert found[SIMD]["capabilities"]["dynamic_shapes"]
    assert not found[MissingProvider.name]["available"]
    assert "cannot run here: install its driver" in command("providers").out


@pytest.mark.opencl
def test_the_check_shows_each_device_with_its_failures_and_speed(command, monkeypatch, tmp_path):
    from mortise.providers.opencl.checks import isolation, memory

    def call(process, function, info, given):
        if function.endswith("timings"):
            return 0.004, 0.002
        return ["its rows are wrong" if x.operation == "routine" else None for x in given]

    monkeypatch.setenv("MORTISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(memory, "_known", {})
    monkeypatch.setattr(isolation.DeviceProcess, "call", call)
    first = json.loads(command("providers --check --json").out)["devices"][0]
    text = command("providers --check").out
    assert first["self_test"]["variants"]["routine"] == "its rows are wrong"
    assert all(x in text for x in (first["name"], first["driver"], *first["features"]))
    assert "failed    routine: its rows are wrong" in text
    assert "4.00 ms, and 2.00 ms on Simd: 0.50 times its speed" in text


def test_profile_counts_the_work_of_each_fused_kernel(command):
    graph = """(float[32, 64] x) => (y) {
        [product] a = MatMul(x, w)  [floor] b = Relu(a)  [text] y = Cast<to = 8>(b)
    }"""
    onnx.save(text_model(graph, w=seeded(64, 48)), "m.onnx")
    report = json.loads(command("profile m.onnx -p simd --runs 2 --json").out)
    ours, fallback = report["kernels"]
    assert ours["nodes"] == ["MatMul 'product'", "Relu 'floor'"]
    assert ours["flops"] == 2 * 32 * 64 * 48
    assert ours["nbytes"] >= 4 * (32 * 64 + 64 * 48 + 32 * 48)
    assert (fallback["provider"], fallback["nodes"]) == ("CPUExecutionProvider", ["Cast 'text'"])
    assert report["simd_peaks"]["flops_per_second"] > 0
    text = command("profile m.onnx -p simd --runs 1 --top 0").out
    assert "MatMul+Relu product" in text
    assert "GB/s." in text
