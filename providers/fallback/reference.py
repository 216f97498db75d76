"""ReferenceExecutionProvider: `onnx.reference`, which is slow but knows nearly every operator."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mortise.compiler.errors import Fail
from mortise.providers.contract import Executable, Provider
from mortise.providers.graph import Graph, Node


class ReferenceProvider(Provider):
    name = "ReferenceExecutionProvider"
    wants_original_graph = True

    def query(self, node: Node, graph: Graph) -> str | None:
        alone = graph.part([node], list(filter(None, node.outputs)))
        try:
            _Evaluator(replace(alone, inputs=list(node.needs), constants={}))
        except Exception as error:  # It raises whatever the operator's constructor does.
            return f"onnx.reference refuses it: {str(error).splitlines()[0][:200]}"
        return None

    def compile(self, graph: Graph) -> Executable:
        return _Evaluator(graph)


class _Evaluator(Executable):
    def __init__(self, graph: Graph) -> None:
        from onnx.reference import ReferenceEvaluator

        model = graph.to_onnx()
        # Its operators and function bodies are picked by the model's own versions.
        opsets = {node.domain: node.opset for node in graph.all_nodes()}
        for opset in model.opset_import:
            opset.version = opsets.get(opset.domain, opset.version)
        self._inputs = graph.inputs
        self._dtypes = [
            known.dtype if (known := graph.types.get(n)) else None for n in graph.outputs
        ]
        self._evaluator = ReferenceEvaluator(model)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        try:
            with np.errstate(all="ignore"):
                outputs = self._evaluator.run(None, dict(zip(self._inputs, inputs, strict=True)))
        except Exception as error:
            raise Fail(f"in onnx.reference's partition: {error.__cause__ or error}") from error
        # It may return NumPy scalars, views of its inputs, or a wider type than the operator's.
        return [
            value if dtype is None else np.array(value, dtype)
            for value, dtype in zip(outputs, self._dtypes, strict=True)
        ]
