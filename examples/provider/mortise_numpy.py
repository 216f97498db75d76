"""A whole execution provider: it runs a few floating-point operators with NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mortise import InvalidArgument
from mortise.providers import Capabilities, Executable, Graph, Node, Option, Provider

KERNELS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "MatMul": np.matmul,
    "Mul": np.multiply,
    "Relu": lambda x: np.maximum(x, 0),
    "Tanh": np.tanh,
}


class NumpyProvider(Provider):
    name = "NumpyExecutionProvider"
    capabilities = Capabilities(async_execution=True)
    accepted_options = (Option("overflow", "What to do.", "ignore", choices=("ignore", "raise")),)

    def query(self, node: Node, graph: Graph) -> str | None:
        if node.domain or node.op_type not in KERNELS:
            return f"it has only {', '.join(KERNELS)}"
        if (given := graph.types[node.inputs[0]]).dtype not in (np.float32, np.float64):
            return f"it has no {node.op_type} for {given}"
        return None

    def compile(self, graph: Graph) -> Executable:
        return Interpreter(graph, self.options["overflow"])


class Interpreter(Executable):
    def __init__(self, graph: Graph, overflow: Any) -> None:
        self.graph, self.overflow = graph, overflow
        self.constants = {name: weight.array() for name, weight in graph.constants.items()}

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        values = self.constants | dict(zip(self.graph.inputs, inputs, strict=True))
        for node in self.graph.nodes:
            try:
                with np.errstate(all="ignore", over=self.overflow):
                    result = KERNELS[node.op_type](*(values[name] for name in node.inputs))
            except (ValueError, FloatingPointError) as error:
                raise InvalidArgument(f"{node}: {error}") from None
            values[node.outputs[0]] = np.asarray(result)
        return [values[name] for name in self.graph.outputs]
