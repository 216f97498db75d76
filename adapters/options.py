"""onnxruntime's option objects. docs/onnxruntime.md says which options have an effect."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from mortise.compiler.errors import Fail, InvalidArgument

if TYPE_CHECKING:
    from mortise.providers.tensors import Tensor

DISABLE_FALLBACK = "session.disable_cpu_ep_fallback"
PROTECTED_CONTENT = "session.protected_content"
COMPILED_MODEL = "session.compiled_model"
REQUIRE_COMPILED_MODEL = "session.require_compiled_model"
COMPILE_IN_BACKGROUND = "session.compile_in_background"
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
OUR_ENTRIES = (
    DISABLE_FALLBACK,
    PROTECTED_CONTENT,
    COMPILED_MODEL,
    REQUIRE_COMPILED_MODEL,
    COMPILE_IN_BACKGROUND,
    DATA_FOLDER,
)

Call = tuple[str, tuple[Any, ...], dict[str, Any]]
"""A method's name, its arguments and its keywords."""


class _StandIn:
    """onnxruntime's native functions accept this in place of their own class.

    They are bound with pybind11, which asks an object of any other class for a pointer this way.
    """

    __slots__ = ()

    def _pybind11_conduit_v1_(self, *request: object) -> object:
        from mortise.adapters.stock_options import counterpart

        return counterpart(self)._pybind11_conduit_v1_(*request)


class GraphOptimizationLevel(_StandIn, IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(_StandIn, IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(_StandIn, IntEnum):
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


def _array_of(value: Any) -> Any:
    from mortise.providers import stock

    return stock.from_value(value) if stock.is_value(value) else value.numpy()


def _without_counterpart(options: Any) -> tuple[None, dict[str, Any]]:
    """The state for pickles and copies: onnxruntime's own object has no place in either."""
    state = {entry.name: getattr(options, entry.name) for entry in fields(options)}
    return None, state | {"_counterpart": None}


def _left_to_onnxruntime(name: str) -> Callable[..., None]:
    def method(self: "SessionOptions", *arguments: Any, **keywords: Any) -> None:
        """A session with these options is onnxruntime's."""
        self._unimplemented.append((name, arguments, keywords))

    method.__name__ = name
    return method


@dataclass(slots=True, eq=False)
class SessionOptions(_StandIn):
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
    """Asks for onnxruntime's optimiser, so the session is onnxruntime's."""

    # Except for `enable_cpu_mem_arena`, these tune onnxruntime's machinery, and have no effect.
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
    _external_values: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    _external_files: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    _unimplemented: list[Call] = field(default_factory=list, init=False, repr=False)
    _counterpart: Any = field(default=None, init=False, repr=False)

    add_provider = _left_to_onnxruntime("add_provider")
    add_provider_for_devices = _left_to_onnxruntime("add_provider_for_devices")
    clear_ep_context_data_read_func = _left_to_onnxruntime("clear_ep_context_data_read_func")
    set_ep_context_data_read_func = _left_to_onnxruntime("set_ep_context_data_read_func")
    set_load_cancellation_flag = _left_to_onnxruntime("set_load_cancellation_flag")
    set_provider_selection_policy = _left_to_onnxruntime("set_provider_selection_policy")
    set_provider_selection_policy_delegate = _left_to_onnxruntime(
        "set_provider_selection_policy_delegate"
    )

    def has_providers(self) -> bool:
        return any("provider" in name for name, _, _ in self._unimplemented)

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
        self._initializers[name] = _array_of(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """Supply `OrtValue`s for initializers whose data the model keeps in other files."""
        if len(names) != len(values):
            raise InvalidArgument(f"{len(values)} values came for {len(names)} names")
        self._external_values |= zip(names, map(_array_of, values), strict=True)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Supply the bytes of the files in which the model keeps its data."""
        if not len(names) == len(buffers) == len(lengths):
            raise InvalidArgument("each file needs one name, one buffer and one length")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._external_files[os.path.normpath(name)] = np.frombuffer(buffer, np.uint8)[:length]

    def register_custom_ops_library(self, path: str | os.PathLike[str]) -> None:
        """Its operators run on CPUExecutionProvider."""
        if not os.path.isfile(path):
            raise Fail(f"there is no custom-operator library {os.fspath(path)!r}")
        self._libraries.append(os.path.abspath(path))

    __getstate__ = _without_counterpart


@dataclass(slots=True, eq=False)
class RunOptions(_StandIn):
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
    _adapters: list[Any] = field(default_factory=list, init=False, repr=False)
    _counterpart: Any = field(default=None, init=False, repr=False)

    __getstate__ = _without_counterpart

    def add_active_adapter(self, adapter: Any) -> None:
        """Runs with a `LoraAdapter` are onnxruntime's."""
        self._adapters.append(adapter)
        if self._counterpart is not None:
            self._counterpart.add_active_adapter(adapter)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries.add(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return self._entries[key]


def asks_to_shrink(options: Any) -> bool:
    """For our `RunOptions`, and for onnxruntime's, which raise an error for an absent entry."""
    key = "memory.enable_memory_arena_shrinkage"
    if isinstance(options, RunOptions):
        return bool(options._entries.get(key))
    try:
        return bool(options.get_run_config_entry(key))
    except RuntimeError:
        return False


def _mirrored(slot: Any) -> property:
    """For `terminate`, which has to reach a run that onnxruntime has begun with the counterpart."""

    def write(options: RunOptions, value: bool) -> None:
        slot.__set__(options, value)
        if (theirs := getattr(options, "_counterpart", None)) is not None:
            theirs.terminate = bool(value)

    return property(slot.__get__, write)


RunOptions.terminate = _mirrored(RunOptions.terminate)  # type: ignore[assignment, misc]
