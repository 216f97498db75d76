"""One of our providers in one of onnxruntime's sessions: its `OrtEp`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from mortise.adapters.options import DISABLE_FALLBACK
from mortise.adapters.plugin import abi
from mortise.adapters.plugin.abi import Pointer, api, check, ffi, forever, get, get_text, text
from mortise.adapters.plugin.fused import FusedNode
from mortise.adapters.plugin.graphs import GraphReader
from mortise.compiler.errors import InvalidArgument
from mortise.providers import Node, Provider, Settings
from mortise.providers.fallback.cpu import CpuProvider
from mortise.runtime.accommodation import ask
from mortise.runtime.partitioning.waves import group_in_waves

_THREADS = "intra_op_num_threads"
"""An option of every provider here, since a plugin is not told the session's own."""
_INFO = 1

_WORTH_A_CALL = 4 << 20
"""Bytes of weights in a loop's body. Reading them takes longer than a call into Python."""

_alive: dict[Pointer, Any] = forever({})
"""By the address of its structure, each object that onnxruntime has not released yet."""


def create(kind: type[Provider], session_options: Pointer, logger: Pointer) -> Pointer:
    entries, prefix = _config_entries(session_options), f"ep.{kind.name.lower()}."
    options = {k.removeprefix(prefix): v for k, v in entries.items() if k.startswith(prefix)}
    threads = options.pop(_THREADS, "0")
    if not threads.isdecimal():
        raise InvalidArgument(f"{kind.name} cannot take {_THREADS}={threads!r}")
    provider = kind(options, Settings(threads=int(threads)) if int(threads) else Settings())
    struct = ffi.new("Ep *", _EP)
    _alive[struct] = _Ep(provider, logger, may_fall_back=entries.get(DISABLE_FALLBACK) != "1")
    return struct


def release(struct: Pointer, _pop: Callable[..., Any] = _alive.pop) -> None:
    """It uses no global, because Python clears those before it frees the last sessions."""
    _pop(struct, None)


def _config_entries(session_options: Pointer) -> dict[str, str]:
    entries = get("GetSessionOptionsConfigEntries", "void *", session_options)
    keys, values, count = ffi.new("char ***"), ffi.new("char ***"), ffi.new("size_t *")
    api["GetKeyValuePairs"](entries, keys, values, count)
    found = {text(keys[0][number]): text(values[0][number]) for number in range(count[0])}
    api["ReleaseKeyValuePairs"](entries)
    return found


def _is_a_loops_body(graph: Pointer) -> bool:
    parent = get("Graph_GetParentNode", "void *", graph)
    return bool(parent) and get_text("Node_GetOperatorType", parent) in ("Loop", "Scan")


class _Ep:
    def __init__(self, provider: Provider, logger: Pointer, *, may_fall_back: bool) -> None:
        self.name = ffi.new("char[]", provider.name.encode())
        self._provider, self._logger = provider, logger
        self._fallbacks = [CpuProvider({}, provider.settings)] if may_fall_back else []

    def claim(self, source: Pointer, support: Pointer) -> None:
        reader = GraphReader(source)
        graph = reader.graph
        reasons = {n: reader.withheld.get(n) or ask(self._provider, n, graph) for n in graph.nodes}
        weights = sum(weight.nbytes for weight in graph.constants.values())
        if _is_a_loops_body(source) and weights < _WORTH_A_CALL:
            reasons = dict.fromkeys(
                reasons, "a call in each iteration would cost more than it saves"
            )
        fusion = ffi.new("FusionOptions *", [abi.STRUCT_VERSION, True])
        # onnxruntime ignores a group if a path between its members leads through another node.
        for wave in group_in_waves(graph.nodes, [reason is None for reason in reasons.values()]):
            if reasons[wave[0]] is None:
                members = [reader.pointers[node] for node in wave]
                check(api["EpGraphSupportInfo_AddNodesToFuse"](support, members, len(wave), fusion))
        self._explain(reasons)

    def _explain(self, reasons: dict[Node, str | None]) -> None:
        groups = defaultdict(list)
        for node, reason in reasons.items():
            groups[reason].append(node)
        lines = [f"takes {len(groups.pop(None, ()))} of {len(reasons)} nodes"]
        lines += [f"left out {len(n)}, such as {n[0]}: {reason}" for reason, n in groups.items()]
        for line in lines:
            message = f"{self._provider.name} {line}".encode(errors="backslashreplace")
            no_file = bytes(2)  # It is empty in wide characters too, which Windows uses here.
            check(api["Logger_LogMessage"](self._logger, _INFO, message, no_file, 0, b"claim"))

    def compile(self, graphs: Pointer, fused: Pointer, count: int, infos: Pointer) -> None:
        providers = [self._provider, *self._fallbacks]
        nodes = [FusedNode(providers, graphs[number], fused[number]) for number in range(count)]
        for number, node in enumerate(nodes):
            infos[number] = struct = ffi.new("ComputeInfo *", _COMPUTE_INFO)
            _alive[struct] = node


def _release_all(_: Pointer, infos: Pointer, count: int, _release: Any = release) -> None:
    for info in infos[0:count]:
        _release(info)


def _create_state(info: Pointer, _: Pointer, state: Pointer) -> None:
    state[0] = info


_EP = abi.methods(
    "Ep",
    GetName=lambda ep: _alive[ep].name,
    GetCapability=lambda ep, graph, support: _alive[ep].claim(graph, support),
    Compile=lambda ep, *arguments: _alive[ep].compile(*arguments[:-1]),
    ReleaseNodeComputeInfos=_release_all,
)
_COMPUTE_INFO = abi.methods(
    "ComputeInfo",
    CreateState=_create_state,
    Compute=lambda info, _, context: _alive[info].compute(context),
    ReleaseState=lambda *_: None,
)
