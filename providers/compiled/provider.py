"""The base of providers that generate code from the loop IR."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mortise.compiler.lazy import LazyModule
from mortise.providers.compiled.stage import Stage
from mortise.providers.contract import Capabilities, Executable, Option
from mortise.providers.graph import Graph, Node
from mortise.providers.storable import Fingerprint, NotStorable, StorableProvider
from mortise.providers.value_type import ValueType

if TYPE_CHECKING:
    import onnx

    from mortise.ops import foreign, legacy
    from mortise.providers import lowering
    from mortise.providers.compiled.program import Program, StageGraph
else:
    onnx = LazyModule("onnx")
    foreign = LazyModule("mortise.ops.foreign")
    legacy = LazyModule("mortise.ops.legacy")
    lowering = LazyModule("mortise.providers.lowering")


def _allocator(value: Any) -> Any:
    if not all(callable(getattr(value, name, None)) for name in ("allocate", "free")):
        raise ValueError("it needs the methods allocate(nbytes, alignment) and free(memory)")
    return value


ALLOCATOR = Option(
    "allocator", "An object that supplies the provider's memory (Python only).", parse=_allocator
)


class CompilingProvider(StorableProvider):
    capabilities = Capabilities(
        branches=True,
        async_execution=True,
        preimported_io=True,
        sub_tensors=True,
        sub_tensor_packing=True,
        in_place_updates=True,
        external_memory=True,
    )

    def fingerprint(self) -> Fingerprint:
        if self.allocator is not None:
            raise NotStorable("its weights are to lie in the memory of the caller's allocator")
        return {}

    def query(self, node: Node, graph: Graph) -> str | None:
        return lowering.refusal(node, graph)

    def output_types(self, node: Node, graph: Graph) -> Mapping[str, ValueType]:
        if node.op_type == "Cast" and (dtype := legacy.type_named(node.attributes.get("to"))):
            known = ValueType.tensor(onnx.helper.tensor_dtype_to_np_dtype(dtype))
            return dict.fromkeys(node.outputs, known)
        inputs = [graph.types[name].dtype if name else None for name in node.inputs]
        found = zip(
            node.outputs, foreign.output_types(node.domain, node.op_type, inputs), strict=False
        )
        return {name: ValueType.tensor(dtype) for name, dtype in found if dtype is not None}

    def compile(self, graph: Graph) -> Executable:
        return Stage(self, graph.with_inner_values(), graph.nodes, graph.inputs, graph.outputs)

    @abstractmethod
    def build(self, graph: StageGraph) -> Program:
        """Code that computes the graph's outputs for any values of its symbols."""
