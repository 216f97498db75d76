"""The shapes that follow from the model alone. A loop that never runs has no others to give."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import onnx
from onnx import helper, shape_inference

from mortise.providers import Graph, ValueType
from mortise.providers.graph import StaticShape
from mortise.runtime.loading.model import Model

_MOST_KEPT_BYTES = 1024
"""A constant that decides a shape is small. Of larger ones only the type and shape are kept."""


def note_static_shapes(model: Model) -> None:
    """Call this while the graph still has its declared types. Nothing is inferred until asked."""
    loops = [node for node in model.graph.all_nodes() if node.op_type in ("Loop", "Scan")]
    if loops:
        shapes = _StaticShapes(model)
        for node in loops:
            node.static_shape = shapes.of


class _StaticShapes:
    def __init__(self, model: Model) -> None:
        graph = model.graph
        small = {n: w for n, w in graph.constants.items() if w.nbytes <= _MOST_KEPT_BYTES}
        large = {n: w for n, w in graph.constants.items() if n not in small}
        inputs = model.inputs | {n: ValueType.tensor(w.dtype, w.shape) for n, w in large.items()}
        self._declared = dict(graph.types)
        self._ends = Graph([], list(inputs), graph.outputs, small, self._declared | inputs)
        self._protos = [node.proto for node in graph.nodes]
        self._imports = [helper.make_opsetid(*pair) for pair in model.opsets.items()]

    def of(self, name: str) -> StaticShape | None:
        return self._inferred.get(name)

    @cached_property
    def _inferred(self) -> dict[str, StaticShape | None]:
        outline = self._ends.to_onnx()
        outline.graph.node.extend(self._protos)
        outline.graph.value_info.extend(
            helper.make_value_info(name, self._declared[name].proto)
            for proto in self._protos
            for name in proto.output
            if name in self._declared and name not in self._ends.outputs
        )
        _copy_constants_inward(outline.graph, {})
        model = helper.make_model(outline.graph, opset_imports=self._imports)
        try:
            inferred = shape_inference.infer_shapes(model, data_prop=True)
        except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return {}
        return {value.name: ValueType(value.type).shape for value in _values(inferred.graph)}


def _subgraphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    return (a.g for node in graph.node for a in node.attribute if a.HasField("g"))


def _copy_constants_inward(graph: onnx.GraphProto, outer: Mapping[str, onnx.TensorProto]) -> None:
    """ONNX's inference reads no constant of an enclosing graph, and onnxruntime's does."""
    needed = {name for node in graph.node for name in node.input}
    graph.initializer.extend(outer[name] for name in needed if name in outer)
    known = {**outer, **{tensor.name: tensor for tensor in graph.initializer}}
    for subgraph in _subgraphs(graph):
        _copy_constants_inward(subgraph, known)


def _values(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    """Those of subgraphs come first: one that hands on an outer value may know less of it."""
    for subgraph in _subgraphs(graph):
        yield from _values(subgraph)
    yield from (*graph.output, *graph.value_info, *graph.input)
