"""Reads a model, with the data and the overrides that a session's options hold."""

import onnx

from mortise.adapters.options import DATA_FOLDER, SessionOptions
from mortise.compiler.errors import InvalidArgument
from mortise.providers import ValueType, Weight
from mortise.runtime.loading.model import Model, load
from mortise.runtime.loading.source import Source
from mortise.runtime.loading.tensors import ExternalData


def load_with_options(source: Source, options: SessionOptions) -> Model:
    folder = options._entries.get(DATA_FOLDER, "")
    return load(source, ExternalData(folder, options._external_values, options._external_files))


def apply_overrides(model: Model, options: SessionOptions) -> None:
    _fix_lengths(model, options)
    _replace_constants(model, options)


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
