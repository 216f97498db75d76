"""ReferenceExecutionProvider: `onnx.reference`, which is slow but knows nearly every operator."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mortise.compiler.errors import Fail, InvalidArgument
from mortise.providers.contract import Executable
from mortise.providers.graph import Graph, Node
from mortise.providers.storable import Fingerprint, StorableProvider
from mortise.providers.value_type import ValueType

_LONGEST_REASON = 200
"""The evaluator's error messages go on to list every operator that it knows."""


class ReferenceProvider(StorableProvider):
    name = "ReferenceExecutionProvider"
    wants_original_graph = True

    def fingerprint(self) -> Fingerprint:
        return {}

    def query(self, node: Node, graph: Graph) -> str | None:
        # It imports `onnx.reference`, which takes long, and which most sessions never need.
        from mortise.providers.fallback.corrections import refusal

        if reason := refusal(node, graph):
            return reason
        alone = graph.part([node], list(filter(None, node.outputs)))
        try:
            _Evaluator(replace(alone, inputs=list(node.needs), constants={}))
        except Exception as error:  # It raises whatever the operator's constructor does.
            return f"onnx.reference refuses it: {textwrap.shorten(str(error), _LONGEST_REASON)}"
        return None

    def compile(self, graph: Graph) -> Executable:
        return _Evaluator(graph)


class _Evaluator(Executable):
    def __init__(self, graph: Graph) -> None:
        from onnx.reference import ReferenceEvaluator

        from mortise.providers.fallback.corrections import operators_for

        model = graph.to_onnx()
        # Its operators and function bodies are picked by the model's own versions.
        opsets = {node.domain: node.opset for node in graph.all_nodes()}
        for opset in model.opset_import:
            opset.version = opsets.get(opset.domain, opset.version)
        self._inputs = graph.inputs
        self._types = [graph.types[name] for name in graph.outputs]
        self._evaluator = ReferenceEvaluator(model, new_ops=operators_for(graph))

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        try:
            with np.errstate(all="ignore"):
                outputs = self._evaluator.run(None, dict(zip(self._inputs, inputs, strict=True)))
        except InvalidArgument:
            raise
        except Exception as error:
            raise Fail(f"in onnx.reference's partition: {error.__cause__ or error}") from error
        return [_owned(value, known) for value, known in zip(outputs, self._types, strict=True)]


def _owned(value: Any, known: ValueType) -> Any:
    """A copy of the right type. The evaluator may return scalars, views or wider types."""
    if known.kind == "sequence" and known.element:
        return [_owned(item, known.element) for item in value]
    if known.kind == "optional" and known.element and value is not None:
        return _owned(value, known.element)
    return value if known.dtype is None else np.array(value, known.dtype)
