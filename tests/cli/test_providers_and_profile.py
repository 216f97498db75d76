import json

import onnx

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
