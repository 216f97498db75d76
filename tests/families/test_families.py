"""The families that use the most operators. `python -m tests.families` runs them all."""

import subprocess
import sys

import pytest

from tests.families.decoding import error_of
from tests.families.exporting import export
from tests.harness import SIMD

pytestmark = pytest.mark.catalog

GENERATING = """
import sys
import mortise, onnxruntime_genai as genai
from mortise.adapters import plugin

def generate(config):
    model = genai.Model(config)
    settings = genai.GeneratorParams(model)
    settings.set_search_options(min_length=40, max_length=40)
    generator = genai.Generator(model, settings)
    generator.append_tokens([5, 9, 33, 7, 21, 60])
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()

genai.register_execution_provider_library("SimdExecutionProvider", plugin.get_library_path())
config = genai.Config(sys.argv[1])
wanted = generate(config)
config.append_provider("SimdExecutionProvider")
with mortise.record(kernels=True) as recording:
    assert generate(config) == wanted
assert any(node.startswith("MoE") for event in recording.events for node in event.nodes)
"""


def test_the_builders_models_run_on_our_kernels_and_inside_onnxruntime_genai(tmp_path):
    """One test, so that only one of pytest's workers imports torch."""
    chosen = {"qwen3.5-moe": "int4", "phi3-long": "fp32", "gpt-oss": "fp32"}
    folders = {family: export(family, precision, tmp_path) for family, precision in chosen.items()}
    for family, folder in folders.items():
        assert error_of(folder, SIMD) < 1e-5, family
    subprocess.run([sys.executable, "-c", GENERATING, folders["gpt-oss"]], check=True)
