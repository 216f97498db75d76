import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import mortise
from mortise.providers.simd.native.target import host_targets
from tests.harness import SIMD, seeded, text_model

A, B = seeded(2, 3), seeded(2, 3, seed=1)


@pytest.fixture(autouse=True)
def _files(command):
    graphs = {
        "add": "(float[rows, 3] a, float[rows, 3] b) => (file) { file = Add(a, b) }",
        "neg": "(int64[?, ?] x) => (y) { y = Neg(x) }",
        "foreign": "(float[3] x) => (y) { y = Cast<to = 8>(x) }",
        "text": "(string[2] x) => (y) { y = Identity(x) }",
        "mixed": """(float[2, 3] x) => (parts, narrow) {
            parts = SequenceConstruct(x, x)
            narrow = Cast<to = 16>(x)
        }""",
    }
    for name, graph in graphs.items():
        onnx.save(text_model(graph), f"{name}.onnx")
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.savez("both.npz", a=A, b=B)
    np.save("objects.npy", np.array([{}]))
    Path("cut.npz").write_bytes(Path("both.npz").read_bytes()[:100])
    Path("empty.npy").touch()


def saved(command, line):
    finished = command(f"run {line} --save out.npz")
    assert finished.status == 0, finished.err
    with np.load("out.npz") as arrays:
        return dict(arrays)


@pytest.mark.parametrize("given", ["-i both.npz", "-i a=a.npy --input b=b.npy"])
def test_inputs_come_from_files_and_outputs_are_saved(command, given):
    np.testing.assert_array_equal(saved(command, f"add.onnx {given}")["file"], A + B)


@pytest.mark.parametrize(
    ("line", "shape"),
    [
        ("add.onnx", (1, 3)),
        ("add.onnx -d rows=5", (5, 3)),
        ("add.onnx -d rows=0", (0, 3)),
        ("neg.onnx -d x=4x7", (4, 7)),
    ],
)
def test_generated_inputs_take_the_sizes_given(command, line, shape):
    (output,) = saved(command, line).values()
    assert output.shape == shape


def test_a_generated_input_shares_its_sizes_with_a_given_one(command):
    assert "Generated input 'b': float32 2x3" in command("run add.onnx -i a=a.npy").err


def test_outputs_that_npy_lacks_are_saved_readably(command):
    arrays = saved(command, "mixed.onnx -i a.npy")
    assert list(arrays) == ["parts.0", "parts.1", "narrow"]
    np.testing.assert_allclose(arrays["narrow"], A, 2**-8)
    np.save("words.npy", ["one", "two"])
    assert saved(command, "text.onnx -i words.npy")["y"].tolist() == ["one", "two"]


def test_a_models_names_stay_text(command):
    name = "[bold]:smile:[/x]\x1b[2J\n"
    model = text_model("(float[n] x) => (y) { y = Neg(x) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = name
    model.graph.input[0].name = model.graph.node[0].input[0] = f"in {name}"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    onnx.save(model, "odd.onnx")
    _, out, err = command("run odd.onnx")
    for stream in (out, err):
        assert r"[bold]:smile:[/x]\x1b[2J\n" in stream
        assert "\x1b" not in stream


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run absent.onnx", "absent.onnx"),
        ("run a.npy", "not an ONNX model"),
        ("run add.onnx -i a.npy", "say which of ['a', 'b']"),
        ("run add.onnx -i c=a.npy", "input 'c'"),
        ("run add.onnx -i a=absent.npy", "cannot read 'absent.npy'"),
        ("run add.onnx -i a=both.npz", "names its own arrays"),
        ("run add.onnx -i cut.npz", "not a complete"),
        ("run add.onnx -i a=empty.npy", "not a complete"),
        ("run add.onnx -i a=objects.npy", "plain arrays"),
        ("run neg.onnx -i a.npy", "wants int64"),
        ("run add.onnx -d row=2", "['rows']"),
        ("run add.onnx -d rows", "NAME=VALUE"),
        ("run add.onnx -d rows=-1", "a non-negative integer"),
        ("run add.onnx -d rows=2x3", "a non-negative integer"),
        (f"run add.onnx -d rows={10**30}", "input 'a' cannot be"),
        ("run text.onnx", "only numbers"),
        ("run add.onnx -p smid", "known: "),
        ("run add.onnx -p simd -o speed=11", "Simd has isa"),
        ("run add.onnx -p simd,cpu -o cpu.isa=sse", "no chosen provider"),
        ("run add.onnx -p simd -o isa=mmx", "choose from"),
        ("run add.onnx --save absent/out.npz", "out.npz"),
        ("run foreign.onnx --no-fallback", "Cast"),
        ("run add.onnx -p simd,isa=mmx", "choose from"),
        ("run add.onnx -p isa=sse", "no provider 'isa=sse'"),
        ("bench absent.onnx", "absent.onnx"),
        ("bench add.onnx -d rows=1,x", "a non-negative integer"),
        ("explain a.npy", "not an ONNX model"),
        ("explain add.onnx -d row=2", "['rows']"),
        ("explain add.onnx --html absent/page.html", "page.html"),
        ("compare absent.onnx", "absent.onnx"),
        ("profile neg.onnx -i a.npy", "wants int64"),
        ("exec absent.py", "no script 'absent.py'"),
        ("exec -m absent.part", "no module 'absent.part'"),
    ],
)
def test_an_error_names_its_cause(command, line, cause):
    status, _, err = command(line)
    assert status == 1
    assert cause in err.partition("error: ")[2]


def test_bench_times_one_session_for_each_list_of_providers(command):
    results = json.loads(command("bench add.onnx -p cpu -p simd,cpu --turns 1 --json").out)
    assert [result["nodes"] for result in results] == [{"CPUExecutionProvider": 1}, {SIMD: 1}]
    assert all(0 < result["best_s"] <= result["median_s"] for result in results)


def test_bench_times_every_combination_of_sizes_and_options(command):
    isa = list(host_targets())[-1]
    line = f"bench add.onnx -p simd -p simd,isa={isa} -d rows=2,7 --turns 1 --json"
    _, out, err = command(line)
    assert [(*result["sizes"], result["providers"]) for result in json.loads(out)] == [
        (f"rows={rows}", title) for rows in (2, 7) for title in ("Simd", f"Simd,isa={isa}")
    ]
    assert "Generated input 'a', 'b': float32 7x3" in err


def test_a_listed_provider_is_not_overruled_by_the_environment(command, monkeypatch):
    monkeypatch.setenv("MORTISE_PROVIDERS", SIMD)
    assert "partition 0, CPUExecutionProvider" in command("run add.onnx -p cpu").out


def test_bench_shows_work_that_a_fallback_did(command):
    assert "1 on CPU" in command("bench foreign.onnx -p simd --turns 1").out


@pytest.mark.parametrize(
    "name",
    ["run", "bench", "conformance", "providers", "explain", "compare", "profile", "exec", "tune"],
)
def test_help_has_examples(command, name):
    assert f"  mortise {name} " in command(f"{name} --help").out


def test_a_model_that_only_onnxruntime_runs_is_not_timed_as_ours(command):
    options = mortise.SessionOptions()
    options.optimized_model_filepath = "add.ort"
    mortise.InferenceSession("add.onnx", options)
    status, _, err = command("bench add.ort -p simd")
    assert status == 1
    assert ".ort format" in err.partition("error: ")[2]
