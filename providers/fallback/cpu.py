"""CPUExecutionProvider: onnxruntime's CPU kernels, with one inner session for each partition."""

from collections.abc import Mapping

from mortise.providers.contract import Capabilities, Executable, Settings
from mortise.providers.graph import Graph, Node
from mortise.providers.stock import is_shareable
from mortise.providers.storable import Fingerprint, NotStorable, StorableProvider
from mortise.providers.value_type import ValueType


class CpuProvider(StorableProvider):
    name = "CPUExecutionProvider"
    capabilities = Capabilities(async_execution=True)
    wants_original_graph = True

    def __init__(
        self, options: Mapping[str, object] | None = None, settings: Settings | None = None
    ) -> None:
        """As in onnxruntime, any option is accepted, and none has an effect."""
        super().__init__({}, settings)
        self._probes: dict[object, list[ValueType] | str] = {}

    def fingerprint(self) -> Fingerprint:
        if self.settings.custom_op_libraries:
            raise NotStorable("it has libraries of custom operators")
        return {}

    def query(self, node: Node, graph: Graph) -> str | None:
        outcome = self._probe(node, graph)
        return outcome if isinstance(outcome, str) else None

    def output_types(self, node: Node, graph: Graph) -> Mapping[str, ValueType]:
        outcome = self._probe(node, graph)
        names = filter(None, node.outputs)
        return {} if isinstance(outcome, str) else dict(zip(names, outcome, strict=True))

    def _probe(self, node: Node, graph: Graph) -> list[ValueType] | str:
        # onnxruntime is imported late: most sessions list this provider, and never ask it.
        from mortise.providers.fallback.inner_session import probe

        key = node.signature(graph)
        if key not in self._probes:
            self._probes[key] = probe(node, graph, self.settings)
        return self._probes[key]

    def copy_reason(self, value_type: ValueType) -> str | None:
        if value_type.dtype is not None and is_shareable(value_type.dtype):
            return None
        return f"onnxruntime keeps a {value_type} in a form of its own"

    def compile(self, graph: Graph) -> Executable:
        from mortise.providers.fallback.inner_session import InnerSession

        return InnerSession(graph, self)
