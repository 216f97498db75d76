"""The schemas of ONNX and of onnxruntime in one form, and the types that onnxruntime can run."""

from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

import onnx
from onnx import helper
from onnxruntime.capi import _pybind_state as state

from mortise.compiler.dtypes import STORABLE
from tests.sweep.registry import qualified

OLDEST_OPSET = 7
"""onnxruntime has no kernels for older ones."""

_DTYPES = {
    f"tensor({onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(x)).lower()})": x
    for x in STORABLE
}


class Parameter(NamedTuple):
    name: str
    type: str
    optional: bool
    variadic: bool


class Attribute(NamedTuple):
    type: int
    required: bool
    default: Any


class Schema(NamedTuple):
    domain: str
    op_type: str
    since: int
    inputs: list[Parameter]
    outputs: list[Parameter]
    attributes: dict[str, Attribute]
    dtypes: dict[str, list]
    """For each type of a parameter, the element types that it stands for."""
    deprecated: bool


def _parameter(formal):
    kind = formal.type_str if hasattr(formal, "type_str") else formal.typeStr
    option = formal.option.name
    return Parameter(formal.name, kind, option == "Optional", option == "Variadic")


def _attribute(formal):
    proto = onnx.AttributeProto.FromString(formal._default_value)
    default = helper.get_attribute_value(proto) if proto.type else None
    default = default.decode() if isinstance(default, bytes) else default
    return Attribute(int(formal.type), formal.required, default)


def _dtypes(names):
    return [_DTYPES[name] for name in sorted(names) if name in _DTYPES]


def _schema(raw):
    inputs, outputs = list(map(_parameter, raw.inputs)), list(map(_parameter, raw.outputs))
    allowed = {c.type_param_str: c.allowed_type_strs for c in raw.type_constraints}
    dtypes = {p.type: _dtypes(allowed.get(p.type, [p.type])) for p in inputs + outputs}
    attributes = {name: _attribute(raw.attributes[name]) for name in sorted(raw.attributes)}
    identity = raw.domain, raw.name, raw.since_version
    return Schema(*identity, inputs, outputs, attributes, dtypes, raw.deprecated)


def _by_name(schemas):
    found = defaultdict(list)
    for raw in sorted(schemas, key=lambda raw: raw.since_version):
        found[qualified(raw.domain, raw.name)].append(raw)
    return dict(found)


@cache
def of_onnx():
    return _by_name(onnx.defs.get_all_schemas_with_history())


@cache
def of_onnxruntime():
    return _by_name(state.get_all_operator_schema())


@cache
def newest_opset_of_onnxruntime():
    return max(raw[-1].since_version for raw in of_onnxruntime().values() if not raw[-1].domain)


@cache
def versions(operator):
    """Each of the operator's schemas, with the opsets of its domain that select it."""
    schemas = list(map(_schema, of_onnx().get(operator) or of_onnxruntime()[operator]))
    if schemas[0].domain:
        return [(schema, [schema.since]) for schema in schemas if not schema.deprecated]
    ends = [schema.since for schema in schemas[1:]]
    ends.append(max(schemas[-1].since, newest_opset_of_onnxruntime()) + 1)
    spans = [range(max(x.since, OLDEST_OPSET), end) for x, end in zip(schemas, ends, strict=True)]
    if schemas[-1].deprecated:  # The operator was withdrawn.
        spans[-1] = None
    return [(schema, span) for schema, span in zip(schemas, spans, strict=True) if span]


@cache
def _kernels():
    found = defaultdict(list)
    for kernel in state.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            found[kernel.domain, kernel.op_name].append(kernel)
    return found


def kernel_dtypes(schema, kind):
    """The element types that onnxruntime's kernels have for one of the schema's types."""
    return _dtypes(
        {
            name
            for kernel in _kernels()[schema.domain, schema.op_type]
            if kernel.version_range[0] <= schema.since <= kernel.version_range[1]
            for name in kernel.type_constraints.get(kind, ())
        }
    )
