"""onnxruntime's option objects. docs/onnxruntime.md says which options have an effect."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from mortise.compiler.errors import Fail, Unsupported

if TYPE_CHECKING:
    from mortise.providers.tensors import Tensor

DISABLE_FALLBACK = "session.disable_cpu_ep_fallback"
PROTECTED_CONTENT = "session.protected_content"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Entries(dict[str, str]):
    def add(self, key: str, value: str) -> None:
        if not isinstance(value, str):
            raise TypeError(f"the value for {key!r} has to be a string, such as '1'")
        self[key] = value

    def __missing__(self, key: str) -> str:
        raise Fail(f"the options have no entry {key!r}")


@dataclass(slots=True, eq=False)
class SessionOptions:
    intra_op_num_threads: int = 0
    """0 means one for each core that the process may use."""
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    """`ORT_DISABLE_ALL` turns fusion off; the other levels are alike."""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    log_severity_level: int = -1
    """At 0 or 1, a new session prints its placement. -1 means the default logger's level."""
    logid: str = ""
    optimized_model_filepath: str = ""
    """Draws a warning: our optimised form is machine code, which is cached."""

    # These only tune onnxruntime's own machinery, so they have no effect.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_verbosity_level: int = 0
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    _entries: _Entries = field(default_factory=_Entries, init=False, repr=False)
    _lengths_by_name: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _lengths_by_denotation: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    _libraries: list[str] = field(default_factory=list, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries.add(key, value)

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        self._lengths_by_name[name] = value

    def add_free_dimension_override_by_denotation(self, denotation: str, value: int) -> None:
        self._lengths_by_denotation[denotation.lower()] = value

    def add_initializer(self, name: str, value: Any) -> None:
        """Use an `OrtValue`, which must not change afterwards, for one of the model's constants."""
        self._initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        raise Unsupported("keep external data beside the model's file, or use add_initializer")

    def register_custom_ops_library(self, path: str | os.PathLike[str]) -> None:
        """Its operators run on CPUExecutionProvider."""
        if not os.path.isfile(path):
            raise Fail(f"there is no custom-operator library {os.fspath(path)!r}")
        self._libraries.append(os.path.abspath(path))


@dataclass(slots=True, eq=False)
class RunOptions:
    terminate: bool = False
    """Set it, from any thread, to end the runs that were given these options."""
    working_memory: "dict[str, Tensor]" = field(default_factory=dict)
    """By provider, the memory to work in; `InferenceSession.get_working_memory` says how much."""

    # These have no effect.
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    _entries: _Entries = field(default_factory=_Entries, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries.add(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return self._entries[key]
