"""A provider of a few operators, as the base for ones that refuse, copy or miscalculate."""

import numpy as np

from mortise.providers import Executable, Provider


class Interpreter(Executable):
    def __init__(self, graph, kernels):
        self.graph, self.kernels = graph, kernels

    def run(self, inputs):
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        for node in self.graph.nodes:
            operands = (values[name] for name in node.inputs)
            values[node.outputs[0]] = self.kernels[node.op_type](*operands)
        return [values[name] for name in self.graph.outputs]


class NumpyProvider(Provider):
    name = "NumpyExecutionProvider"

    def kernels(self, graph):
        return {"Abs": np.abs, "Add": np.add, "Exp": np.exp, "Neg": np.negative}

    def query(self, node, graph):
        return None if node.op_type in self.kernels(graph) else f"it lacks {node.op_type}"

    def compile(self, graph):
        return Interpreter(graph, self.kernels(graph))


class CopyingProvider(NumpyProvider):
    name = "CopyingExecutionProvider"

    def copy_reason(self, value_type):
        return "its memory is far away"
