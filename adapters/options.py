"""onnxruntime's option objects."""

from dataclasses import dataclass, field
from enum import IntEnum

from mortise.compiler.errors import InvalidArgument

DISABLE_FALLBACK = "session.disable_cpu_ep_fallback"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class SessionOptions:
    intra_op_num_threads: int = 0
    """0 means one for each core that the process may use."""
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    """`ORT_DISABLE_ALL` turns fusion off; the other levels are alike."""

    # These only tune onnxruntime's own machinery, so they have no effect.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if not isinstance(value, str):
            raise TypeError(f"the value for {key!r} has to be a string, such as '1'")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise InvalidArgument(f"the session options have no entry {key!r}")
        return self._entries[key]


@dataclass(slots=True)
class RunOptions:
    terminate: bool = False
    """Set it, from any thread, to end the runs that were given these options."""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
