"""Graphs that each isolate one cost."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

from models import inputs
from models.inputs import Feeds

CHAIN_WIDTH = 128

WITH_FALLBACK = {
    "StringConcat, on the fallback": """(string[1, 2] x) => (string[1, 2] y) {
        y = StringConcat(x, x)
    }""",
    "Relu, then ZipMap on the fallback": """(float[1, 2] x) => (seq(map(int64, float)) y) {
        positive = Relu(x)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(positive)
    }""",
    "the fallback between two Relus": """(float[1, 2] x) => (float[1, 2] y) {
        positive = Relu(x)
        word = ai.onnx.ml.LabelEncoder<keys_floats = [0.0], values_strings = ["none"]>(positive)
        number = ai.onnx.ml.LabelEncoder<keys_strings = ["none"], values_floats = [1.0]>(word)
        y = Relu(number)
    }""",
}
"""Graphs in which one partition has strings or maps, which only onnxruntime computes."""


def one_node(folder: Path) -> tuple[Path, Feeds]:
    nodes = [helper.make_node("Relu", ["x"], ["y"])]
    return _save(folder / "one-node.onnx", nodes, {}, (1, 16))


def with_fallback(folder: Path, name: str) -> tuple[Path, Feeds]:
    header = '<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]>'
    model = parser.parse_model(f"{header} small {WITH_FALLBACK[name]}")
    onnx.save(model, path := folder / f"{name}.onnx")
    if model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.STRING:
        return path, {"x": np.array([["mortise", "tenon"]], object)}
    return path, inputs.normal("x", 1, 2)


def square_product(folder: Path, size: int) -> tuple[Path, Feeds]:
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    weights = inputs.normal("w", size, size)
    return _save(folder / f"product-{size}.onnx", nodes, weights, (size, size))


def chain(folder: Path, layers: int) -> tuple[Path, Feeds]:
    """Residual layers of three nodes, each with a weight of its own."""
    random = np.random.default_rng(0)
    values = ["x", *(f"x{number}" for number in range(1, layers)), "y"]
    nodes, weights = [], {}
    for number in range(layers):
        x, w, product, step = values[number], f"w{number}", f"p{number}", f"s{number}"
        weights[w] = random.standard_normal((CHAIN_WIDTH,) * 2, np.float32) / (4 * CHAIN_WIDTH)
        nodes += [
            helper.make_node("MatMul", [x, w], [product]),
            helper.make_node("Tanh", [product], [step]),
            helper.make_node("Add", [x, step], [values[number + 1]]),
        ]
    return _save(folder / f"chain-{layers}.onnx", nodes, weights, (64, CHAIN_WIDTH))


def with_all_bits(folder: Path, source: Path) -> Path:
    """A copy of a model whose float32 matrices have their last bit set, zeros aside."""
    model = onnx.load(source)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) == 2:
            values = numpy_helper.to_array(tensor)
            bits = values.view(np.uint32) | (values != 0)
            tensor.CopyFrom(numpy_helper.from_array(bits.view(np.float32), tensor.name))
    onnx.save(model, folder / source.name)
    return folder / source.name


def _save(
    path: Path, nodes: Sequence[onnx.NodeProto], weights: Feeds, shape: tuple[int, int]
) -> tuple[Path, Feeds]:
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in "xy")
    stored = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, path.stem, [x], [y], stored)
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path, inputs.normal("x", *shape)
