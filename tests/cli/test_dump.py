"""`MORTISE_DUMP` holds each launch's code under the name that `mortise profile` shows."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import mortise
from mortise.compiler.passes import PASSES
from mortise.providers.simd.native import jit
from tests.harness import OPENCL, SIMD, open_session, seeded, text_model

MODEL = text_model(
    "(float[9, 40] x) => (y) { [product] p = MatMul(x, w)  [norm] y = Softmax(p) }",
    w=seeded(40, 8),
)
FEEDS = {"x": seeded(9, 40)}
CODE = {SIMD: {".ll": "define ", ".s": "\tret"}, OPENCL: {".cl": "\nkernel "}}
"""For each kind of file, something that only code of that kind has."""


@pytest.fixture
def dump(monkeypatch, tmp_path):
    monkeypatch.setenv("MORTISE_DUMP", str(tmp_path / "dump"))
    return tmp_path / "dump"


def launches(session, feeds):
    with mortise.record(kernels=True) as recording:
        session.run(None, feeds)
    return [event.launch for event in recording.events]


def test_each_row_of_a_profile_names_its_files_also_when_the_code_is_cached(
    command, provider, dump, monkeypatch
):
    monkeypatch.setattr("mortise.cli.profile._simd_peaks", lambda *_: None)
    onnx.save(MODEL, "m.onnx")
    line = f"profile m.onnx -p {provider} --runs 1 --top 0"
    rows = json.loads(command(f"{line} --json").out)["kernels"]
    assert [row["nodes"] for row in rows] == [["MatMul 'product'"], ["Softmax 'norm'"]]
    again = re.findall(r"stage2/\S+", command(line).out)
    assert again == [row["launch"].replace("stage1/", "stage2/") for row in rows]
    for row, cached in zip(rows, again, strict=True):
        assert re.fullmatch(rf"stage1/\d\d\d_{row['kernel']}", row["launch"])
        for suffix, mark in CODE[provider].items():
            text = (dump / (row["launch"] + suffix)).read_text()
            assert mark in text
            assert row["nodes"][0] in text
            assert (dump / (cached + suffix)).read_text() == text


def test_the_architecture_page_shows_real_dumps(dump, monkeypatch, tmp_path):
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    names = launches(open_session(SIMD, onnx.load("classifier.onnx")), {"x": seeded(32, 128)})
    assert all(f"Simd {name} " in page for name in names)
    for name in ("0-lowered", "10-describe-problems"):
        assert (dump / f"stage1/passes/{name}.txt").read_text() in page
    assert all(f"| {n} | `{each.name}` |" in page for n, each in enumerate(PASSES, 1))
    written = sorted(file.stem for file in (dump / "stage1/passes").iterdir())
    assert written == ["0-lowered", "10-describe-problems", "8-fuse"]


def test_a_launch_lists_the_nodes_that_a_pass_merged_into_it_in_order(provider):
    graph = """(uint8[4,8] x, float[2,5,8] q) => (y, z) {
        real = DequantizeLinear(x, scale)  weights = DequantizeLinear(w, scale)
        [dense] p = MatMul(real, weights)  [relu] r = Relu(p)  y = QuantizeLinear(r, scale)
        t = Transpose<perm=[0,2,1]>(q)  [qk] s = MatMul(q, t)  u = Softmax(s)
        [pv] z = MatMul(u, q) }"""
    model = text_model(graph, w=np.ones((8, 8), np.int8), scale=np.float32(0.5))
    with mortise.record(kernels=True) as recording:
        open_session(provider, model).run(None, {"x": np.ones((4, 8), "u1"), "q": seeded(2, 5, 8)})
    product, attention = (event.nodes for event in recording.events if event.flops)
    assert {"MatMul 'dense'", "Relu 'relu'"} <= set(product)
    assert attention.index("MatMul 'qk'") < attention.index("MatMul 'pv'")


def test_a_launch_names_the_micro_kernels_that_it_calls(dump):
    product, _ = launches(open_session(SIMD, MODEL), FEEDS)
    (pattern,) = re.findall(r"calls (microkernels/\S+)", (dump / f"{product}.s").read_text())
    for suffix, mark in CODE[SIMD].items():
        files = list((dump / product).parent.glob(pattern + suffix))
        assert len(files) > 1
        assert all(mark in file.read_text() for file in files)


def test_kernels_with_wide_indices_are_dumped_beside_the_usual_ones(dump):
    model = text_model("(int64 a, int64 b, int64 c) => (y) { y = Range(a, b, c) }")
    feeds = {"a": np.array(1 << 40), "b": np.array((1 << 40) + 5), "c": np.array(1)}
    (launch,) = launches(open_session(OPENCL, model), feeds)
    assert (dump / f"{launch}.general.cl").read_text() != (dump / f"{launch}.cl").read_text()


def test_without_the_variable_nothing_is_generated_for_a_dump(provider, monkeypatch):
    monkeypatch.delenv("MORTISE_DUMP", raising=False)
    monkeypatch.delattr(jit, "assembly")
    monkeypatch.setattr("mortise.providers.opencl.table.program_source", None)
    names = launches(open_session(provider, MODEL), FEEDS)
    assert [bool(re.fullmatch(r"\d\d\d_\w+", name)) for name in names] == [True, True]


def test_a_folder_that_cannot_be_made_is_explained(provider, dump):
    dump.touch()
    with pytest.raises(mortise.InvalidArgument, match=r"MORTISE_DUMP is .*cannot be written"):
        open_session(provider, MODEL).run(None, FEEDS)
