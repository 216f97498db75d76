"""The command line takes models and inputs as people have them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tests.harness import seeded, text_model
from tests.harness.storing import python


def save(name, graph, **constants):
    onnx.save(text_model(graph, **constants), name)


def output(command, line):
    finished = command(f"run {line} --save out.npz")
    assert finished.status == 0, finished.err
    with np.load("out.npz") as arrays:
        return arrays["y"], finished.err


@pytest.fixture
def decoder(command):
    model = text_model(
        """(float[batch, length] x, float[batch, past] cache, float[batch, total] mask) => (y) {
            all = Concat<axis = 1>(cache, x)  y = Mul(all, mask) }"""
    )
    model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = "past + length"
    onnx.save(model, "decoder.onnx")


@pytest.mark.parametrize(
    ("sizes", "shape"),
    [
        ("", (1, 2)),
        ("-d past=5,length=3", (1, 8)),
        ("-d x=2x16", (2, 17)),
        ("-d x=2x16 -d mask=2x20", (2, 20)),
    ],
)
def test_dimensions_follow_from_formulas_and_from_other_inputs(command, decoder, sizes, shape):
    assert output(command, f"decoder.onnx {sizes}")[0].shape == shape


def test_bench_takes_lists_of_sizes_in_one_argument(command, decoder):
    results = json.loads(
        command("bench decoder.onnx -p simd -d past=1,2,length=3 --turns 1 --json").out
    )
    assert [x["sizes"] for x in results] == [["past=1", "length=3"], ["past=2", "length=3"]]


def test_a_failure_on_generated_inputs_says_so(command):
    save("model.onnx", "(float[n] x) => (y) { y = Reshape(x, shape) }", shape=np.array([7]))
    status, _, err = command("run model.onnx")
    assert (status, "['x'] were generated" in err, "--input" in err) == (1, True, True)


def test_options_and_choices_may_be_in_any_case(command, decoder):
    assert command("run decoder.onnx -p SIMD,Winograd=OFF -o PRECISION=Fp32").status == 0


def test_a_folder_stands_for_its_one_model(command):
    Path("repo/onnx").mkdir(parents=True)
    assert "no .onnx file" in command("run repo").err
    save("repo/onnx/model.onnx", "(float[2] x) => (y) { y = Neg(x) }")
    assert output(command, "repo")[0].shape == (2,)
    save("repo/onnx/other.onnx", "(float[2] x) => (y) { y = Neg(x) }")
    assert "other.onnx" in command("run repo").err


def test_an_ort_file_is_named_as_such(command):
    import onnxruntime

    save("model.onnx", "(float[2] x) => (float[2] y) { y = Neg(x) }")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "model.ort"
    onnxruntime.InferenceSession("model.onnx", options)
    assert ".ort format; give the .onnx file" in command("run model.ort").err


@pytest.mark.parametrize(
    ("kind", "values", "problem"),
    [
        ("int64", np.array([1, -2], np.int32), None),
        ("float", np.array([0.5, -2.0]), None),
        ("int32", np.array([1, 2**40]), "holds 1099511627776"),
        ("int64", np.array([1.5, 2]), "holds 1.5"),
        ("float", np.array([1e300, 2]), "holds 1e+300"),
    ],
)
def test_data_is_converted_unless_that_changes_it(command, kind, values, problem):
    save("model.onnx", f"({kind}[2] x) => (y) {{ y = Neg(x) }}")
    np.save("x.npy", values)
    if problem:
        assert problem in command("run model.onnx -i x.npy").err
    else:
        y, notes = output(command, "model.onnx -i x.npy")
        assert (y.tolist(), f"from {values.dtype}" in notes) == ((-values).tolist(), True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content", [[[1, 2]], {"x": [[1, 2]]}])
def test_json_is_an_array_or_names_them(command, content, encoding):
    save("model.onnx", "(float[1, 2] x) => (y) { y = Neg(x) }")
    Path("x.json").write_text(json.dumps(content), encoding)
    assert output(command, "model.onnx -i x.json")[0].tolist() == [[-1, -2]]


@pytest.mark.parametrize(
    ("text", "problem"), [("[1, ", "not valid JSON"), ("[[1], []]", "differ"), ("[null]", "a null")]
)
def test_wrong_json_is_explained(command, text, problem):
    save("model.onnx", "(float[n] x) => (y) { y = Neg(x) }")
    Path("x.json").write_text(text)
    assert problem in command("run model.onnx -i x.json").err


def test_an_image_takes_the_inputs_layout_size_and_type(command):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(pixels).save("photo.PNG")
    kinds = ("float[n, 3, h, w]", "uint8[6, 8, 3]", "float[2, 1, 4, 5]")
    for number, kind in enumerate(kinds):
        save(f"{number}.onnx", f"({kind} x) => (y) {{ y = Identity(x) }}")
    planes, packed, grey = (output(command, f"{n}.onnx -i photo.PNG")[0] for n in range(3))
    assert_allclose(planes, pixels.transpose(2, 0, 1)[None] / 255, 1e-6)
    assert_array_equal(packed, pixels)
    assert grey.shape == (2, 1, 4, 5)


@pytest.mark.parametrize(("dtype", "white"), [(np.float32, 1), (np.uint16, 65535)])
def test_a_deep_grey_image_keeps_its_shades(command, dtype, white):
    greys = (np.array([[0, 0.01], [0.5, 1]]) * white).astype(dtype)
    Image.fromarray(greys).save("deep.tiff")
    save("m.onnx", "(float[1, 3, h, w] x) => (y) { y = Identity(x) }")
    assert_allclose(output(command, "m.onnx -i deep.tiff")[0], [[greys / white] * 3], 1e-6)


def test_an_image_keeps_its_proportions_where_one_side_is_free(command):
    Image.new("RGB", (8, 16)).save("tall.png")
    save("m.onnx", "(float[1, 3, 48, w] x) => (y) { y = Identity(x) }")
    assert output(command, "m.onnx -i tall.png")[0].shape == (1, 3, 48, 24)


def test_an_integer_that_a_float_cannot_hold_is_refused(command):
    np.save("x.npy", np.array([2**24 + 1], np.int32))
    save("m.onnx", "(float[1] x) => (y) { y = Identity(x) }")
    assert "holds 16777217" in command("run m.onnx -i x.npy").err


def test_unnamed_dimensions_are_matched_in_their_order(command):
    save("m.onnx", "(float[?, ?] x, float[2, ?, 4] state) => (y) { y = Identity(state) }")
    assert output(command, "m.onnx -d x=3x512")[0].shape == (2, 3, 4)


def test_a_masks_total_length_covers_the_past_and_the_new_tokens(command):
    inputs = "float[sequence_length] x, float[past_sequence_length] past"
    save("m.onnx", f"({inputs}, float[total_sequence_length] mask) => (y) {{ y = Abs(mask) }}")
    assert output(command, "m.onnx -d x=4,past=3")[0].shape == (7,)


def test_compare_says_how_it_pairs_inputs_of_other_names(command):
    save("a.onnx", "(float[2] a, float[2] b) => (y) { y = Sub(a, b) }")
    save("b.onnx", "(float[2] b, float[2] c) => (y) { y = Sub(b, c) }")
    assert "'a' with 'b', 'b' with 'c'" in command("compare a.onnx b.onnx").err


def test_compare_judges_a_twin_at_its_precision(command):
    w = seeded(8, 8)
    save("a.onnx", "(float[2, 8] x) => (y) { y = MatMul(x, w) }", w=w)
    save("half.onnx", "(float16[2, 8] input) => (z) { z = MatMul(input, w) }", w=w.astype("f2"))
    save("wrong.onnx", "(float[2, 8] x) => (y) { y = MatMul(x, w) }", w=w * 1.001)
    half, wrong = (
        json.loads(command(f"compare a.onnx {x}.onnx --json").out) for x in ("half", "wrong")
    )
    assert (half["agree"], half["tolerance"]) == (True, 1e-2)
    assert (wrong["agree"], wrong["tolerance"]) == (False, 1e-4)


@pytest.mark.parametrize("name", ["simd", "opencl"])
def test_each_body_gets_its_own_time_though_their_nodes_share_names(command, name):
    loops = " ".join(
        f"""x{n + 1} = Loop(trips, "", x{n}) <body = b (int64 i, bool on, float[64] s) =>
            (bool more, float[64] t) {{ more = Identity(on)  [dense] t = MatMul(s, w) }}>"""
        for n in range(3)
    )
    save("model.onnx", f"(float[64] x0) => (x3) {{ {loops} }}", w=seeded(64, 64), trips=np.array(3))
    report = json.loads(command(f"explain model.onnx -p {name} --json").out)
    bodies = [part for part in report["partitions"] if part["body"]]
    named = [{node for kernel in part["kernels"] for node in kernel["nodes"]} for part in bodies]
    assert [{f"MatMul 'dense{n}'"} <= x for x, n in zip(named, ("", "#2", "#3"), strict=True)] == [
        True
    ] * 3
    assert all(kernel["nodes"] for part in report["partitions"] for kernel in part["kernels"])
    assert report["seconds_outside_kernels"] >= 0


def test_names_and_paths_may_have_letters_that_the_output_lacks(tmp_path, monkeypatch):
    model = text_model("(float[2] x) => (y) { y = Neg(x) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = "出力"
    (path := tmp_path / "my 模型.onnx").write_bytes(model.SerializeToString())
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    finished = python("from mortise.cli.main import main; main()", "run", path, "-p", "simd")
    assert (finished.returncode, r"\u51fa\u529b" in finished.stdout) == (0, True), finished.stderr
