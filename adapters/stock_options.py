"""Turns our options into onnxruntime's, and onnxruntime's into ours."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import fields
from enum import Enum
from functools import cache
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from mortise.adapters.options import (
    OUR_ENTRIES,
    RunOptions,
    SessionOptions,
)
from mortise.compiler.lazy import LazyModule
from mortise.providers import stock

if TYPE_CHECKING:
    import onnx

    from mortise.runtime.loading.model import Model
else:
    onnx = LazyModule("onnx")

ONNXRUNTIME_ENTRIES = (
    "ep.context_enable",
    "session.collect_node_memory_stats_to_file",
    "session.compile_only",
    "session.enable_moe_expert_counting",
    "session.enable_moe_expert_statistics",
    "session.enable_profiling",
    "session.optimized_model_filepath",
)
"""The config entries that ask for a file or a report that only onnxruntime makes."""

twins: WeakKeyDictionary[Any, SessionOptions] = WeakKeyDictionary()
"""By onnxruntime's options, what their methods were given, which cannot be read back from them."""

_borrowed: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()
"""onnxruntime's options point to values without keeping them alive."""


def own_options(given: Any) -> SessionOptions:
    """A copy of our options, or of onnxruntime's, that later changes do not reach."""
    options = SessionOptions()
    if given is None:
        return options
    twin = given if isinstance(given, SessionOptions) else twins.get(given)
    for name in (field.name for field in fields(options) if field.name != "_counterpart"):
        default = getattr(options, name)
        if name.startswith("_"):
            setattr(options, name, copy.copy(getattr(twin, name, default)))
        else:
            value = getattr(given, name)
            setattr(options, name, type(default)(getattr(value, "value", value)))
    if twin is None:
        for key in (*OUR_ENTRIES, *ONNXRUNTIME_ENTRIES):
            with contextlib.suppress(RuntimeError):
                options.add_session_config_entry(key, given.get_session_config_entry(key))
    return options


def is_opaque(given: Any) -> bool:
    """Whether they are onnxruntime's options, and were filled in without our seeing it."""
    return not (given is None or isinstance(given, SessionOptions) or given in twins)


def hides_changes(opaque: Any, model: Model) -> bool:
    """Whether the options override a free dimension or an initializer of the model.

    They are tried on a model with the same inputs, and empty initializers of the same names.
    """
    names = [*model.graph.constants, *model.defaults] or [" "]
    required = {name: known for name, known in model.inputs.items() if name not in names}
    inputs = [onnx.helper.make_value_info(name, known.proto) for name, known in required.items()]
    empty = [onnx.helper.make_tensor(name, onnx.TensorProto.FLOAT, [0], []) for name in names]
    try:
        with _unprofiled(opaque):
            probe = stock.open_on_cpu(stock.small_model([], inputs, names, empty), opaque)
        binding = probe.io_binding()
        for name in names:
            binding.bind_output(name)
        probe.run_with_iobinding(binding)
    except Exception:  # External initializers, for one, cannot replace those of the probe.
        return True
    return any(value.shape() != [0] for value in binding.get_outputs()) or any(
        isinstance(found, int) and found != declared
        for argument in probe.get_inputs()
        for found, declared in zip(
            argument.shape, required[argument.name].shape or (), strict=False
        )
    )


@contextlib.contextmanager
def _unprofiled(options: Any) -> Iterator[None]:
    profiling, options.enable_profiling = options.enable_profiling, False
    try:
        yield
    finally:
        options.enable_profiling = profiling


def has_adapters(options: Any) -> bool:
    """Whether our run options, or onnxruntime's, have an active LoRA adapter."""
    if isinstance(options, RunOptions):
        return bool(options._adapters)
    try:
        _model_without_inputs().run(None, {}, options)
    except Exception:  # An adapter feeds inputs of its own, which this model lacks.
        return not options.terminate
    return False


@cache
def _model_without_inputs() -> Any:
    constant = onnx.numpy_helper.from_array(np.zeros(0, np.float32), "y")
    return stock.open_on_cpu(stock.small_model([], [], ["y"], [constant]))


def counterpart(ours: Any) -> Any:
    """onnxruntime's equal of our options or enumeration member, which lives as long as ours."""
    import onnxruntime

    if isinstance(ours, Enum):
        return getattr(getattr(onnxruntime, type(ours).__name__), ours.name)
    if isinstance(ours, SessionOptions):
        ours._counterpart = to_stock(ours)
        return ours._counterpart
    if ours._counterpart is None:  # Runs in other threads may be using it, so it is never replaced.
        made = onnxruntime.RunOptions()
        for adapter in ours._adapters:
            made.add_active_adapter(adapter)
        ours._counterpart = made
    _copy_attributes(ours, ours._counterpart)
    for key, value in ours._entries.items():
        with contextlib.suppress(RuntimeError):
            if ours._counterpart.get_run_config_entry(key) == value:
                continue
        ours._counterpart.add_run_config_entry(key, value)
    return ours._counterpart


def to_stock(ours: SessionOptions) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    _copy_attributes(ours, options)
    settings: list[tuple[Any, dict[str, Any]]] = [
        (options.add_session_config_entry, ours._entries),
        (options.add_free_dimension_override_by_name, ours._lengths_by_name),
        (options.add_free_dimension_override_by_denotation, ours._lengths_by_denotation),
    ]
    for method, pairs in settings:
        for pair in pairs.items():
            method(*pair)
    for path in ours._libraries:
        options.register_custom_ops_library(path)
    shared = {name: stock.to_value(array) for name, array in ours._initializers.items()}
    for pair in shared.items():
        options.add_initializer(*pair)
    if external := [stock.to_value(array) for array in ours._external_values.values()]:
        options.add_external_initializers(list(ours._external_values), external)
    if files := list(ours._external_files.values()):
        options.add_external_initializers_from_files_in_memory(
            list(ours._external_files), files, [len(file) for file in files]
        )
    for name, arguments, keywords in ours._unimplemented:
        getattr(options, name)(*arguments, **keywords)
    _borrowed[options] = [shared, external, files]
    return options


def _copy_attributes(ours: SessionOptions | RunOptions, theirs: Any) -> None:
    for name in (field.name for field in fields(ours)):
        if not name.startswith("_") and hasattr(theirs, name):
            value = getattr(ours, name)
            setattr(theirs, name, type(getattr(theirs, name))(getattr(value, "value", value)))
