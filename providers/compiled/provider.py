"""The base of providers that generate code from the loop IR."""

from abc import abstractmethod
from collections.abc import Sequence

from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.sizes.formula import Symbol
from mortise.providers.compiled.stage import Program, Stage
from mortise.providers.contract import Executable, Provider
from mortise.providers.graph import Graph, Node
from mortise.providers.lowering import refusal

__all__ = ["CompilingProvider", "Program"]


class CompilingProvider(Provider):
    def query(self, node: Node, graph: Graph) -> str | None:
        return refusal(node, graph)

    def compile(self, graph: Graph) -> Executable:
        return Stage(graph, graph.nodes, graph.inputs, graph.outputs, self.build)

    @abstractmethod
    def build(
        self, symbols: Sequence[Symbol], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Program:
        """Code that computes the outputs for any values of the symbols."""
