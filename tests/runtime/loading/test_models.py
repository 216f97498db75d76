import mmap

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper, numpy_helper

import mortise
from mortise.compiler.errors import InvalidArgument, InvalidGraph, Unsupported
from mortise.runtime.loading.model import load
from tests.harness import SIMD, Case, check, open_session, seeded, text_model

X, W = seeded(3), seeded(3, seed=1)


def adding(**options):
    return text_model("(float[3] x) => (float[3] y) { y = Add(x, w) }", w=W, **options)


def test_a_model_comes_as_a_string_a_path_or_bytes(tmp_path, monkeypatch):
    onnx.save(adding(), path := tmp_path / "m.onnx")
    monkeypatch.chdir(tmp_path)
    for source in (path, str(path), "m.onnx", path.read_bytes()):
        session = mortise.InferenceSession(source, providers=[SIMD])
        assert_array_equal(session.run(None, {"x": X})[0], X + W)
    with pytest.raises(TypeError, match="not ModelProto"):
        mortise.InferenceSession(adding())


def memory_behind(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return getattr(array, "obj", array)


@pytest.mark.posix
def test_external_data_is_mapped_and_found_through_a_download_caches_links(tmp_path):
    table = seeded(600, 512)
    model = text_model("(int64[n] i) => (y) { y = Gather(table, i) }", table=table)
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    onnx.save(model, blobs / "m.onnx", save_as_external_data=True, location="m.data")
    for name in ("m.onnx", "m.data"):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / f"blob-{name}"))
    weight = load(snapshot / "m.onnx").graph.constants["table"]
    assert isinstance(memory_behind(weight.array()), mmap.mmap)
    session = mortise.InferenceSession(snapshot / "m.onnx", providers=[SIMD])
    assert_array_equal(session.run(None, {"i": [599, 2]})[0], table[[599, 2]])


@pytest.mark.parametrize("first", [SIMD, "CPUExecutionProvider"])
def test_external_data_in_attributes_and_nested_subgraphs(tmp_path, first):
    model = text_model(
        """(float[3] x, bool c) => (y) {
            y = If(c) <else_branch = a () => (t) { t = Neg(x) }, then_branch = b () => (t) {
                t = If(c) <else_branch = p () => (u) { u = Neg(x) }, then_branch = q () => (u) {
                    k = Constant<value = float[1] {0}>()
                    u = Sum(x, k, inner)
                }>
            }>
        }"""
    )
    body = model.graph.node[0].attribute[1].g.node[0].attribute[1].g
    body.initializer.append(numpy_helper.from_array(W, "inner"))
    body.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(2 * W))
    options = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / "m.onnx", **options)
    session = mortise.InferenceSession(tmp_path / "m.onnx", providers=[first])
    assert_allclose(session.run(None, {"x": X, "c": np.array(True)})[0], X + 3 * W, 1e-6)


def test_every_way_of_storing_a_constant():
    model = text_model(
        """() => (a, b, c, d, typed, sparse, halves) {
            a = Constant<value_float = 1.5>()
            b = Constant<value_ints = [1, 2]>()
            c = Constant<value_strings = ["one", "two"]>()
            d = Constant<value = int8[2] {-1, 1}>()
        }"""
    )
    model.graph.initializer.append(helper.make_tensor("typed", TensorProto.DOUBLE, [2], [3, 4]))
    model.graph.initializer.append(helper.make_tensor("halves", TensorProto.FLOAT16, [1], [0.5]))
    values = numpy_helper.from_array(np.float32([7]), "sparse")
    places = numpy_helper.from_array(np.array([[1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 2]))
    expected = [np.float32(1.5), [1, 2], np.array(["one", "two"], object), np.int8([-1, 1])]
    expected += [[3.0, 4.0], np.float32([[0, 0], [7, 0]]), np.float16([0.5])]
    check(SIMD, Case(model, {}), *expected)


def test_local_functions_nest_and_take_attributes_or_their_defaults():
    header = '<domain: "local", opset_import: ["" : 22, "local" : 1]>'
    model = text_model(
        f"""(float[3] x) => (y, z, same) {{
            h = Neg(x)
            y = local.Twice<slope = 0.5>(h)
            z, same = local.Leak(h)
        }}
        {header} Twice <slope> (a) => (b) {{
            h = local.Leak<alpha = @slope>(a)
            b = local.Leak<alpha = @slope>(h)
        }}
        {header} Leak <alpha: float = 0.125> (x) => (h, x) {{
            h = LeakyRelu<alpha: float = @alpha>(x)
        }}""".replace("alpha = @slope", "alpha: float = @slope")
    )
    x = np.float32([8, -1, 16])
    check(SIMD, Case(model, {"x": x}), np.float32([-2, 1, -4]), np.float32([-1, 1, -2]), -x)


@pytest.mark.parametrize("opset", [7, 12, 13, onnx.defs.onnx_opset_version()])
def test_an_operator_means_what_the_models_opset_says(opset):
    x = seeded(2, 3, 4)
    shares = np.exp(x) / np.exp(x).sum((1, 2) if opset < 13 else 1, keepdims=True)
    model = text_model("(float[2, 3, 4] x) => (y) { y = Softmax<axis = 1>(x) }", opset)
    check(SIMD, Case(model, {"x": x}), shares)


def test_an_opset_from_the_future_says_what_to_do():
    with pytest.raises(Unsupported, match=r"opset 99.*upgrade onnx"):
        open_session(SIMD, adding(opset=99))


def test_an_initializer_that_is_an_input_can_be_overridden_and_is_never_folded():
    model = text_model("(float[3] x, float[3] w) => (y) { k = Neg(w) y = Add(x, k) }", w=W)
    session = open_session(SIMD, model)
    assert [value.name for value in session.get_inputs()] == ["x"]
    assert [value.name for value in session.get_overridable_initializers()] == ["w"]
    assert not session.get_placement().folded
    for feeds, y in [({}, X - W), ({"w": 2 * X}, -X), ({}, X - W)]:
        assert_array_equal(session.run(None, {"x": X, **feeds})[0], y)


def test_before_ir_version_4_listing_an_initializer_means_nothing():
    model = text_model("(float[3] x, float[3] w) => (y) { y = Add(x, w) }", 8, w=W)
    model.ir_version = 3
    session = open_session(SIMD, model)
    assert not session.get_overridable_initializers()
    with pytest.raises(InvalidArgument, match="'w'"):
        session.run(None, {"x": X, "w": X})


def test_an_untidy_model_loads_as_it_does_in_onnxruntime():
    model = text_model(
        """(float[n, n] a, float[1, 1] b, float[1] unused) => (float[7] y, a, y) <float[9] h> {
            h = Relu(a)
            dead = Neg(h)
            y = MatMul(h, b)
        }""",
        spare=seeded(2),
    )
    first, second = model.graph.input[1].type.tensor_type.shape.dim
    first.dim_value, second.dim_param = -1, "?"
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"
    model.opset_import.add(domain="never.used", version=3)
    model.graph.name = ""
    a, b = seeded(2, 3), seeded(3, 5)
    y = np.maximum(a, 0) @ b
    session = open_session(SIMD, model)
    assert [value.name for value in session.get_outputs()] == ["y", "a", "y"]
    results = session.run(None, {"a": a, "b": b, "unused": seeded(1)})
    for found, wanted in zip(results, (y, a, y), strict=True):
        assert_allclose(found, wanted, 1e-5, 1e-6)


def test_types_are_found_beyond_a_foreign_operator():
    model = text_model("(int32[n] x) => (y) { h = com.microsoft.MurmurHash3(x) y = Add(h, h) }")
    assert open_session(SIMD, model, fallback=True).get_outputs()[0].type == "tensor(uint32)"


def test_operands_of_different_types_are_refused():
    with pytest.raises(InvalidGraph, match="Add 'y' is not valid"):
        open_session(SIMD, text_model("(float[3] x, int8[3] k) => (y) { y = Add(x, k) }"))
