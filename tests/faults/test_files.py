"""Whatever stands in a model's place gives the right answer, or an error that names the cause."""

import os

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper

from mortise.compiler.errors import (
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    Unsupported,
)
from tests.faults.observing import sources_compiled
from tests.harness import seeded, text_model

WEIGHT = np.float32([1, 2, 3, 4])
X = {"x": np.float32([10, 20, 30, 40])}


def adding():
    return text_model("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=WEIGHT)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\n <!DOCTYPE html><html>Not found</html>", "web page; download the raw file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "`git lfs pull`"),
        (b"PK\x03\x04\x00\x00", "zip archive"),
        (b'{"error": "Not found"}', "not an ONNX model"),
        (b"\xff" * 64, "not an ONNX model"),
        (b"\x3a\xff\xff\xff\xff\xff\xff\xff\xff\x7f", "cut short"),
    ],
    ids=["empty", "html", "lfs", "zip", "json", "noise", "vast length"],
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(attempt, tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InvalidProtobuf, match=f"m.onnx.*{message}"):
        attempt(tmp_path / "m.onnx")


def test_a_missing_file_or_a_folder(attempt, tmp_path):
    with pytest.raises(NoSuchFile, match=r"absent\.onnx.*No such file"):
        attempt(tmp_path / "absent.onnx")
    with pytest.raises(NoSuchFile, match="Is a directory"):
        attempt(tmp_path)


def test_a_model_that_is_cut_short_anywhere_is_refused(attempt):
    model = adding()
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for length in range(1, len(whole)):
        with pytest.raises((InvalidProtobuf, InvalidGraph), match="cut short"):
            attempt(whole[:length])


def with_external_data(folder, location, **entries):
    model = adding()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_external_data_has_to_lie_in_the_models_folder(attempt, tmp_path):
    outside, folder = tmp_path / "model-other" / "w.bin", tmp_path / "model"
    outside.parent.mkdir()
    WEIGHT.tofile(outside)
    folder.mkdir()
    (folder / "link.bin").symlink_to(outside)
    (folder / "linked").symlink_to(outside.parent)
    for location in ["../model-other/w.bin", outside, "link.bin", "linked/w.bin"]:
        with pytest.raises(InvalidGraph, match="'w' lies outside the model's folder"):
            attempt(with_external_data(folder, location))


@pytest.mark.parametrize(
    ("location", "entries", "error", "message"),
    [
        ("absent.bin", {}, NoSuchFile, "absent.bin.* holds the data of 'w'"),
        ("w.bin", {"offset": 4}, InvalidGraph, "bytes 4 to 20 .* only 16"),
        ("w.bin", {"offset": -4}, InvalidGraph, "bytes -4 to 12"),
        ("w.bin", {"length": 10**20}, InvalidGraph, "only 16"),
        ("w.bin", {"length": 8}, InvalidGraph, r"'w' does not suit .* \[4\]"),
        ("w.bin", {"offset": "four"}, InvalidGraph, "'w'.*'four'"),
        ("pipe", {}, InvalidGraph, "no plain file"),
        ("", {}, InvalidGraph, "no plain file"),
        ("w\0.bin", {}, InvalidGraph, "'w'.*null"),
    ],
)
def test_external_data_that_is_missing_or_short(
    attempt, tmp_path, location, entries, error, message
):
    WEIGHT.tofile(tmp_path / "w.bin")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(error, match=message):
        attempt(with_external_data(tmp_path, location, **entries))


def test_a_model_given_as_bytes_reads_no_file(attempt, tmp_path):
    WEIGHT.tofile(tmp_path / "w.bin")
    with pytest.raises(NoSuchFile, match="open the model by its path"):
        attempt(with_external_data(tmp_path, tmp_path / "w.bin").read_bytes())


@pytest.mark.parametrize(
    "fields",
    [
        {"dims": [5], "raw_data": bytes(16)},
        {"dims": [3], "raw_data": bytes(16)},
        {"dims": [4], "raw_data": bytes(15)},
        {"dims": [-1], "raw_data": bytes(16)},
        {"dims": [2**62, 2**62], "raw_data": bytes(16)},
        {"dims": [2**62, 2**62, 0]},
        {"dims": [10**12]},
        {"dims": [4], "float_data": [1, 2, 3]},
        {"dims": [4], "raw_data": bytes(16), "data_type": 999},
        {"dims": [4], "raw_data": bytes(16), "data_type": TensorProto.UNDEFINED},
        {"dims": [4], "raw_data": bytes(16), "data_type": TensorProto.STRING},
        {"dims": [10**12], "raw_data": bytes(16), "data_type": TensorProto.INT4},
        {"dims": [1] * 100, "raw_data": bytes(4)},
    ],
)
def test_an_initializer_whose_bytes_and_shape_disagree(attempt, fields):
    model = adding()
    model.graph.initializer[0].CopyFrom(TensorProto(**{"name": "w", "data_type": 1, **fields}))
    with pytest.raises(InvalidGraph, match="the data of 'w' does not suit"):
        attempt(model)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Add(x, b) b = Relu(a) y = Neg(b)", "cycle, on which Add 'a' depends"),
        ("y = Add(x, y)", "cycle"),
        ("y = Add(x, ghost)", "Add 'y' needs 'ghost'"),
        ("z = Relu(x)", "the model's output needs 'y'"),
        ("y = Relu(x) y = Neg(x)", "Neg 'y' defines 'y', which is defined already"),
        ("x = Relu(x) y = Neg(x)", "defines 'x', which is defined already"),
        (
            """c = Constant<value = bool {1}>()
            y = If(c) <then_branch = a () => (t) { t = Neg(ghost) },
                       else_branch = b () => (t) { t = Neg(x) }>""",
            "If 'y' needs 'ghost'",
        ),
        (
            """c = Constant<value = bool {1}>()
            y = If(c) <then_branch = a () => (t) { t = Neg(y) },
                       else_branch = b () => (t) { t = Neg(x) }>""",
            "cycle",
        ),
    ],
)
def test_cycles_and_undefined_values(attempt, nodes, message):
    with pytest.raises(InvalidGraph, match=message):
        attempt(text_model(f"(float[4] x) => (y) {{ {nodes} }}"))


def test_functions_that_call_each_other_for_ever(attempt):
    header = '<domain: "local", opset_import: ["" : 22, "local" : 1]>'
    model = text_model(
        f"""(float[4] x) => (y) {{ y = local.Ping(x) }}
        {header} Ping (a) => (b) {{ b = local.Pong(a) }}
        {header} Pong (a) => (b) {{ b = local.Ping(a) }}"""
    )
    with pytest.raises(InvalidGraph, match="the function 'Ping' calls itself"):
        attempt(model)


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("operator", ["Rleu", "local.Relu", "nowhere.Relu"])
def test_an_unknown_operator_is_named(attempt, operator, fallback):
    model = text_model(f"(float[4] x) => (y) {{ h = {operator}(x) y = Neg(h) }}")
    with pytest.raises(Unsupported, match=f"{operator.split('.')[-1]} 'h'.*no kernel for"):
        attempt(model, fallback=fallback)


@pytest.mark.parametrize(
    "node",
    [
        "Transpose<perm = [0, 0, 1]>(x)",
        "Transpose<perm = [0, 1, 7]>(x)",
        'Transpose<perm = "up">(x)',
        "Softmax<axis = 9>(x)",
        "Softmax<axis = 0.5>(x)",
        "Cast<to = 999>(x)",
        "Cast(x)",
        "Concat(x, x)",
        "Relu<slope = 2>(x)",
        "Relu(x, x)",
        "Add(x)",
        "MaxPool<kernel_shape = [0]>(x)",
        "MaxPool<kernel_shape = [2, 2, 2]>(x)",
        "MaxPool<kernel_shape = [2], strides = [0]>(x)",
        'MaxPool<kernel_shape = [2], auto_pad = "MAYBE">(x)',
        "Conv<group = 0>(x, x)",
        "Conv<dilations = [-1]>(x, x)",
        "Conv<strides = [4611686018427387904]>(x, x)",
        'Conv<dilations = [9223372036854775807], auto_pad = "SAME_UPPER">(x, x)',
        "MaxPool<kernel_shape = [2], strides = [4611686018427387904]>(x)",
        "ReduceMax<keepdims = 2>(x)",
        "ArgMax<select_last_index = -1>(x)",
        "Scan<num_scan_inputs = 1, scan_input_axes = [4294967297], "
        "body = g (a) => (b) { b = Neg(a) }>(x)",
        "Scan<num_scan_inputs = 1, scan_output_axes = [-4294967296], "
        "body = g (a) => (b) { b = Neg(a) }>(x)",
        "Conv<pads = [9223372036854775807, 9223372036854775807]>(x, x)",
    ],
)
def test_an_impossible_attribute_names_its_node(attempt, node):
    model = text_model(f"(float[1, 2, 3] x) => (y) {{ y = {node} }}")
    with pytest.raises((InvalidGraph, InvalidArgument, Unsupported), match="'y'"):
        attempt(model, {"x": seeded(1, 2, 3)})


@pytest.mark.parametrize("opset", [3, 13])
def test_every_input_of_a_list_has_its_type_checked(attempt, opset):
    model = text_model("(float[4] x, float16[4] h) => (y) { y = Sum(x, x, h) }", opset=opset)
    with pytest.raises(InvalidGraph, match=r"'y'.*float16"):
        attempt(model, {**X, "h": np.ones(4, np.float16)})


@pytest.mark.parametrize("opset", [5, 15])
@pytest.mark.parametrize("count", [4, 6])
def test_a_wrong_number_of_inputs_names_its_node(attempt, opset, count):
    graph = f"(float[1, 4] x) => (y) {{ y = BatchNormalization(x{', w' * (count - 1)}) }}"
    with pytest.raises(InvalidGraph, match=rf"'y'.*{count} inputs"):
        attempt(text_model(graph, opset=opset, w=WEIGHT), {"x": seeded(1, 4)})


def test_rotary_positions_without_a_batch_axis_are_refused(attempt):
    graph = "(float[1, 2, 3, 4] x) => (y) { y = RotaryEmbedding(x, table, table, at) }"
    model = text_model(graph, opset=23, table=seeded(5, 2), at=np.int64([0, 4, 2]))
    with pytest.raises(InvalidArgument, match=r"'y'.*position_ids"):
        attempt(model, {"x": seeded(1, 2, 3, 4)})


def test_text_that_is_not_utf8_does_no_harm(attempt):
    whole = text_model("(float[len] x) => (y) { mid = Abs(x) y = Neg(mid) }").SerializeToString()
    for word in (b"mid", b"len", b"case", b"local"):
        assert_array_equal(attempt(whole.replace(word, b"\xff" * len(word)), X)[0], -X["x"])
    with pytest.raises(Unsupported, match=r"no kernel for A\\xffs"):
        attempt(whole.replace(b"Abs", b"A\xffs"))


def test_unsorted_nodes_just_work(attempt):
    model = text_model("(float[4] x) => (y) { y = Sub(b, a) b = Add(a, w) a = Neg(x) }", w=WEIGHT)
    assert_array_equal(attempt(model, X)[0], WEIGHT)


def test_a_models_names_never_become_source_text_or_paths(capped, provider, tmp_path):
    mark = "zq7"
    names = [f'{mark}"*/ ;\n}} #error {n} %s {{0}} \\ ../{mark}' for n in range(7)]
    x, i, w, h, y, axis, node = names
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", [x, w], [h], node),
            helper.make_node("Gather", [h, i], [y], node + "2"),
        ],
        mark,
        [
            helper.make_tensor_value_info(x, TensorProto.FLOAT, [axis, 3]),
            helper.make_tensor_value_info(i, TensorProto.INT64, [mark]),
        ],
        [onnx.ValueInfoProto(name=y)],
        [onnx.numpy_helper.from_array(seeded(3, 19), w)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)])
    feeds = {x: seeded(5, 3), i: np.array([4, 0])}
    (found,), sources = capped(sources_compiled, provider, model, feeds, tmp_path)
    assert_allclose(found, (seeded(5, 3) @ seeded(3, 19))[[4, 0]], 1e-5, 1e-6)
    assert sources
    assert not [text for text in [*sources, *map(str, tmp_path.rglob("*"))] if mark in text]
