"""The tolerance that suits the precision of two models and their providers."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

from mortise.runtime.loading.source import read_model
from mortise.runtime.selection import Request

_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 3e-2, "quantised": 5e-2}
_QUANTISED_TWIN = 0.25
"""Quantising a model moves its outputs much further than rounding the same one differently."""

_TYPES: dict[int, str] = {
    onnx.TensorProto.FLOAT16: "float16",
    onnx.TensorProto.BFLOAT16: "bfloat16",
}
_OPTIONS = {"fp16": "float16", "bf16": "bfloat16"}
_QUANTISED_OPERATORS = (
    "Quantize",
    "quantize",
    "QLinear",
    "Integer",
    "NBits",
    "QGemm",
    "QAttention",
)


def usual_tolerance(
    models: Sequence[Path], sides: Sequence[Sequence[Request]]
) -> tuple[float, str]:
    """With the lowest precision that is involved."""
    each = [set(_precisions(read_model(model).proto.graph)) for model in dict.fromkeys(models)]
    options = (str(own.get("precision")) for side in sides for _, own in side)
    found = {"float32", *(_OPTIONS.get(x, "float32") for x in options)}.union(*each)
    lowest = max(found, key=_TOLERANCES.__getitem__)
    is_twin = lowest == "quantised" and len(each) > 1
    return _QUANTISED_TWIN if is_twin else _TOLERANCES[lowest], lowest


def _precisions(graph: onnx.GraphProto) -> Iterator[str]:
    codes = [tensor.data_type for tensor in graph.initializer]
    codes += [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    for node in graph.node:
        if any(word in node.op_type for word in _QUANTISED_OPERATORS):
            yield "quantised"
        for attribute in node.attribute:
            codes += [attribute.i] * (attribute.name == "to")
            if attribute.HasField("g"):
                yield from _precisions(attribute.g)
    yield from (_TYPES[code] for code in codes if code in _TYPES)
