"""From the arguments of onnxruntime's `InferenceSession` to a session of ours, or of its own."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx

from mortise.adapters import seeds
from mortise.adapters.environment import is_informative, log
from mortise.adapters.options import (
    DATA_FOLDER,
    DISABLE_FALLBACK,
    PROTECTED_CONTENT,
    SessionOptions,
)
from mortise.adapters.shapes import OutputShapes
from mortise.adapters.stock_options import hides_changes, to_stock
from mortise.compiler.errors import InvalidArgument
from mortise.providers import Settings, ValueType, Weight, registry, stock
from mortise.providers.host import usable_cores
from mortise.runtime.loading.model import Model, load
from mortise.runtime.loading.source import NeedsOnnxruntime, Source
from mortise.runtime.loading.tensors import ExternalData
from mortise.runtime.selection import Request, create_providers, with_defaults
from mortise.runtime.session import Session

Providers = Sequence[str | Request]
ProviderOptions = Sequence[Mapping[str, object]]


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


def stock_opener(
    options: SessionOptions,
    providers: Any,
    provider_options: Any,
    keywords: Mapping[str, Any],
    source: Callable[[], Source],
    stock_options: Any = None,
    *,
    spare: bool = False,
) -> Callable[[], Any]:
    """What opens a real onnxruntime session with these arguments, less our own providers.

    A `spare` one only takes the calls that our runtime cannot, so it writes no files.
    """
    with contextlib.suppress(InvalidArgument, TypeError):  # Else onnxruntime judges the list.
        requests = requests_of(providers, provider_options)
        theirs = [r for r in requests if r[0] == stock.CPU or not registry.contains(r[0])]
        providers, provider_options = theirs or None, None

    def opener() -> Any:
        given = stock_options or to_stock(options)
        if spare:
            given.enable_profiling, given.optimized_model_filepath = False, ""
        return stock.open_session(source(), given, providers, provider_options, **keywords)

    return opener


def open_session(
    source: Source,
    options: SessionOptions,
    requests: Sequence[Request],
    opaque_options: Any = None,
    seeded: bool = False,
) -> tuple[Session, OutputShapes]:
    """`opaque_options` are onnxruntime's, of which `options` may be only a part."""
    if options.intra_op_num_threads < 0:
        raise InvalidArgument(f"intra_op_num_threads is {options.intra_op_num_threads}")
    settings = Settings(
        threads=options.intra_op_num_threads or usable_cores(),
        optimize=options.graph_optimization_level != 0,
        custom_op_libraries=tuple(options._libraries),
        keep_host_arenas=options.enable_cpu_mem_arena,
    )
    may_fall_back = options._entries.get(DISABLE_FALLBACK) != "1"
    protected = options._entries.get(PROTECTED_CONTENT) == "1"
    listed = with_defaults(requests)
    providers = create_providers(listed, settings, may_fall_back=may_fall_back, protected=protected)
    # As with onnxruntime, the caller may reuse this memory once the session is open.
    for supplied in (options._external_values, options._external_files):
        supplied.update({name: array.copy() for name, array in supplied.items()})
    folder = options._entries.get(DATA_FOLDER, "")
    model = load(source, ExternalData(folder, options._external_values, options._external_files))
    if opaque_options is not None and may_fall_back and hides_changes(opaque_options, model):
        raise NeedsOnnxruntime(
            "its SessionOptions change the model in a way that Mortise cannot read back; "
            "make them after mortise.install()"
        )
    if seeded:
        seeds.follow_onnxruntime(model.graph)
    _fix_lengths(model, options)
    _replace_constants(model, options)
    shapes = OutputShapes(model, options._libraries)
    session = Session(model, providers, may_fall_back=may_fall_back)
    if is_informative(options.log_severity_level):
        log(options.logid, f"placement:\n{session.placement()}")
    return session, shapes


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
