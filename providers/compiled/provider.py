"""The base of providers that generate code from the loop IR."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from onnx import helper

from mortise.ops import legacy
from mortise.ops.foreign import output_types
from mortise.providers.compiled.program import Program, StageGraph
from mortise.providers.compiled.stage import Stage
from mortise.providers.contract import Capabilities, Executable, Option, Provider
from mortise.providers.graph import Graph, Node
from mortise.providers.lowering import refusal
from mortise.providers.value_type import ValueType


def _allocator(value: Any) -> Any:
    if not all(callable(getattr(value, name, None)) for name in ("allocate", "free")):
        raise ValueError("it needs the methods allocate(nbytes, alignment) and free(memory)")
    return value


ALLOCATOR = Option(
    "allocator", "An object that supplies the provider's memory (Python only).", parse=_allocator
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

    def output_types(self, node: Node, graph: Graph) -> Mapping[str, ValueType]:
        if node.op_type == "Cast" and (dtype := legacy.type_named(node.attributes.get("to"))):
            known = ValueType.tensor(helper.tensor_dtype_to_np_dtype(dtype))
            return dict.fromkeys(node.outputs, known)
        inputs = [graph.types[name].dtype if name else None for name in node.inputs]
        found = zip(node.outputs, output_types(node.domain, node.op_type, inputs), strict=False)
        return {name: ValueType.tensor(dtype) for name, dtype in found if dtype is not None}

    def compile(self, graph: Graph) -> Executable:
        return Stage(self, graph.with_inner_values(), graph.nodes, graph.inputs, graph.outputs)

    @abstractmethod
    def build(self, graph: StageGraph) -> Program:
        """Code that computes the graph's outputs for any values of its symbols."""
