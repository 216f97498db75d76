"""The shapes of a model's outputs, as onnxruntime infers them. Running a model needs none."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from mortise.compiler.deferred import deferring
from mortise.compiler.lazy import LazyModule
from mortise.providers import Graph, ValueType, stock

if TYPE_CHECKING:
    import onnx

    from mortise.runtime.loading.model import Model
else:
    onnx = LazyModule("onnx")

Shape = list[int | str | None]

_MOST_KEPT_BYTES = 1024
"""A constant that decides a shape is small. Of larger ones only the type and shape are kept."""


def declared_shape(known: ValueType) -> Shape:
    """An optional has that of its tensor."""
    held = known.element if known.kind == "optional" and known.element else known
    return list(held.shape or ())


@deferring("_large", "_graph", "_declared", "_inputs")
class OutputShapes:
    """Made before a session takes the model apart, and cheap until a shape is asked for."""

    def __init__(self, model: Model, libraries: list[str]) -> None:
        graph = model.graph
        small = {n: w for n, w in graph.constants.items() if w.nbytes <= _MOST_KEPT_BYTES}
        self._large = {n: (w.dtype, w.shape) for n, w in graph.constants.items() if n not in small}
        self._graph = Graph(list(graph.nodes), [], list(model.outputs), small, {})
        self._declared: Mapping[str, ValueType] = graph.types
        self._inputs, self._outputs = model.inputs, model.outputs
        self._libraries = libraries

    def of(self, name: str) -> Shape:
        declared = self._outputs[name].shape
        if declared is not None and all(isinstance(length, int) for length in declared):
            return list(declared)
        return list(self._inferred.get(name, declared or ()))

    @cached_property
    def _inferred(self) -> dict[str, Shape]:
        model = self._outline()
        try:
            return self._by_onnxruntime(model)
        except Exception:  # It lacks a kernel, or needs a weight that was left out.
            return _by_onnx(model)

    def _outline(self) -> onnx.ModelProto:
        """The model with inputs in place of its large constants."""
        inputs = self._inputs | {n: ValueType.tensor(*kind) for n, kind in self._large.items()}
        types = {**self._declared, **self._outputs, **inputs}
        model = replace(self._graph, inputs=list(inputs), types=types).to_onnx()
        made = {name for node in self._graph.nodes for name in node.outputs} - self._outputs.keys()
        declared = {name: known.proto for name, known in self._declared.items() if name in made}
        model.graph.value_info.extend(map(onnx.helper.make_value_info, declared, declared.values()))
        for output in model.graph.output:
            if not types[output.name].is_known:
                output.ClearField("type")
        return model

    def _by_onnxruntime(self, model: onnx.ModelProto) -> dict[str, Shape]:
        import onnxruntime

        options = stock.quiet_options()
        # Folding constants settles the shapes that the graph computes. Later levels only fuse.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        for path in self._libraries:
            options.register_custom_ops_library(path)
        return {y.name: y.shape for y in stock.open_on_cpu(model, options).get_outputs()}


def _by_onnx(model: onnx.ModelProto) -> dict[str, Shape]:
    try:
        outputs = onnx.shape_inference.infer_shapes(model).graph.output
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    # ONNX makes up such a name for each length that it does not know.
    return {
        y.name: [None if str(n).startswith("unk__") else n for n in ValueType(y.type).shape or ()]
        for y in outputs
    }
