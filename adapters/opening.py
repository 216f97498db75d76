"""From the arguments of onnxruntime's `InferenceSession` to a session of our runtime."""

import contextlib
import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import onnx

from mortise.adapters.environment import is_informative, log
from mortise.adapters.options import DISABLE_FALLBACK, PROTECTED_CONTENT, SessionOptions
from mortise.compiler.errors import InvalidArgument
from mortise.providers import Settings, ValueType, Weight
from mortise.providers.host import usable_cores
from mortise.runtime.loading.model import Model, load
from mortise.runtime.loading.source import Source
from mortise.runtime.selection import Request, create_providers, with_defaults
from mortise.runtime.session import Session

Providers = Sequence[str | Request]
ProviderOptions = Sequence[Mapping[str, object]]


def own_options(given: Any) -> SessionOptions:
    """A copy of our options, or of onnxruntime's, that later changes do not reach."""
    options = SessionOptions()
    if given is None:
        return options
    # The class that `install` puts in onnxruntime keeps a twin, for what cannot be read back.
    twin = getattr(given, "mortise_twin", given)
    for name in (field.name for field in fields(options)):
        default = getattr(options, name)
        if name.startswith("_"):
            setattr(options, name, copy.copy(getattr(twin, name, default)))
        else:
            value = getattr(given, name)
            setattr(options, name, type(default)(getattr(value, "value", value)))
    for key in (DISABLE_FALLBACK, PROTECTED_CONTENT):
        with contextlib.suppress(RuntimeError):
            options.add_session_config_entry(key, given.get_session_config_entry(key))
    return options


def requests_of(providers: Providers | None, options: ProviderOptions | None) -> list[Request]:
    if isinstance(providers, str):
        raise InvalidArgument(f"providers come as a list: [{providers!r}]")
    listed = list(providers or ())
    if listed and options and len(options) != len(listed):
        raise InvalidArgument(f"{len(options)} provider_options came for {len(listed)} providers")
    requests: list[Request] = []
    for entry, own in zip(listed, options or [{}] * len(listed), strict=False):
        match entry:
            case str(name) if isinstance(own, Mapping):
                requests.append((name, dict(own)))
            case (str(name), Mapping() as paired) if not options:
                requests.append((name, dict(paired)))
            case _:
                raise InvalidArgument(
                    "a provider is a name, with a dict if there are provider_options, or else a "
                    f"(name, options) pair, not {(entry, own) if options else entry!r}"
                )
    return requests


def open_session(source: Source, options: SessionOptions, requests: Sequence[Request]) -> Session:
    if options.intra_op_num_threads < 0:
        raise InvalidArgument(f"intra_op_num_threads is {options.intra_op_num_threads}")
    if options.optimized_model_filepath:
        warnings.warn("optimized_model_filepath is ignored: Mortise writes no model", stacklevel=4)
    settings = Settings(
        threads=options.intra_op_num_threads or usable_cores(),
        optimize=options.graph_optimization_level != 0,
        custom_op_libraries=tuple(options._libraries),
    )
    may_fall_back = options._entries.get(DISABLE_FALLBACK) != "1"
    protected = options._entries.get(PROTECTED_CONTENT) == "1"
    providers = create_providers(
        with_defaults(requests), settings, may_fall_back=may_fall_back, protected=protected
    )
    model = load(source)
    _fix_lengths(model, options)
    _replace_constants(model, options)
    session = Session(model, providers, may_fall_back=may_fall_back)
    if is_informative(options.log_severity_level):
        log(options.logid, f"placement:\n{session.placement()}")
    return session


def _fix_lengths(model: Model, options: SessionOptions) -> None:
    if not options._lengths_by_name and not options._lengths_by_denotation:
        return
    by_name = dict(options._lengths_by_name)
    for declared in (model.inputs, model.outputs):
        for name, known in declared.items():
            proto = onnx.TypeProto()
            proto.CopyFrom(known.proto)
            for axis in proto.tensor_type.shape.dim:
                length = options._lengths_by_denotation.get(axis.denotation.lower())
                length = by_name.get(axis.dim_param, length)
                if length is None:
                    continue
                if length < 0 or (axis.dim_value > 0 and axis.dim_value != length):
                    raise InvalidArgument(f"an axis of {name!r} cannot be overridden to {length}")
                if axis.dim_param:
                    by_name[axis.dim_param] = length
                axis.dim_value = length
            declared[name] = ValueType(proto)


def _replace_constants(model: Model, options: SessionOptions) -> None:
    """As in onnxruntime, one set of options may serve models that lack some of the names."""
    for constants in (model.graph.constants, model.defaults):
        for name in constants.keys() & options._initializers.keys():
            old, new = constants[name], options._initializers[name]
            if (old.dtype, old.shape) != (new.dtype, new.shape):
                raise InvalidArgument(
                    f"the initializer {name!r} is {old.dtype} {list(old.shape)}, but "
                    f"{new.dtype} {list(new.shape)} was added for it"
                )
            constants[name] = Weight(new.view())
