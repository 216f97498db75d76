"""The base of providers that generate code from the loop IR."""

from abc import abstractmethod
from typing import Any

from mortise.providers.compiled.program import Program, Recipe
from mortise.providers.compiled.stage import Stage
from mortise.providers.contract import Capabilities, Executable, Option, Provider
from mortise.providers.graph import Graph, Node
from mortise.providers.lowering import refusal


def _allocator(value: Any) -> Any:
    if not all(callable(getattr(value, name, None)) for name in ("allocate", "free")):
        raise ValueError("it needs the methods allocate(nbytes, alignment) and free(memory)")
    return value


ALLOCATOR = Option(
    "allocator", "Where working memory and packed weights come from.", parse=_allocator
)


class CompilingProvider(Provider):
    capabilities = Capabilities(
        branches=True,
        async_execution=True,
        preimported_io=True,
        sub_tensors=True,
        sub_tensor_packing=True,
        in_place_updates=True,
        external_memory=True,
    )

    def query(self, node: Node, graph: Graph) -> str | None:
        return refusal(node, graph)

    def compile(self, graph: Graph) -> Executable:
        return Stage(self, graph.with_inner_values(), graph.nodes, graph.inputs, graph.outputs)

    @abstractmethod
    def build(self, recipe: Recipe) -> Program:
        """Code that computes the recipe's outputs for any values of its symbols."""
