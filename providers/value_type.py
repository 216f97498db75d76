"""The type of a value in a graph."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from mortise.compiler.arrays import DType
from mortise.compiler.deferred import deferring, state_of
from mortise.compiler.lazy import LazyModule

if TYPE_CHECKING:
    import onnx
else:
    onnx = LazyModule("onnx")

Dimension = int | str | None


@deferring("proto")
class ValueType:
    """A tensor, sequence, map or optional, with its element type."""

    def __init__(self, proto: onnx.TypeProto) -> None:
        self.proto = proto

    def __getstate__(self) -> dict[str, Any]:
        """With all that a run asks of it, so that the run needs no protobuf."""
        known = ("kind", "element", "dtype", "shape", "_text")
        return state_of(self) | {name: getattr(self, name) for name in known}

    @staticmethod
    @cache
    def tensor(dtype: DType, shape: Sequence[Dimension] | None = None) -> ValueType:
        code = (
            onnx.TensorProto.STRING
            if dtype.kind in "OU"
            else onnx.helper.np_dtype_to_tensor_dtype(dtype)
        )
        return ValueType(onnx.helper.make_tensor_type_proto(code, shape))

    @staticmethod
    def parse(text: str) -> ValueType:
        """From the form that `str` gives, such as `seq(tensor(float))`."""
        kind, _, inner = text.removesuffix(")").partition("(")
        if kind == "map":
            key, _, value = inner.partition(",")
            element = ValueType.parse(value.strip()).proto
            return ValueType(onnx.helper.make_map_type_proto(_code(key), element))
        if kind in ("seq", "optional"):
            make = (
                onnx.helper.make_sequence_type_proto
                if kind == "seq"
                else onnx.helper.make_optional_type_proto
            )
            return ValueType(make(ValueType.parse(inner).proto))
        return ValueType(onnx.helper.make_tensor_type_proto(_code(inner or kind), None))

    @cached_property
    def kind(self) -> str:
        """`tensor`, `sequence`, `map`, `optional` or `sparse_tensor`; empty if unknown."""
        return (self.proto.WhichOneof("value") or "").removesuffix("_type")

    @cached_property
    def element(self) -> ValueType | None:
        """What a sequence or an optional holds, or the values of a map."""
        if self.kind == "map":
            return ValueType(self.proto.map_type.value_type)
        if self.kind in ("sequence", "optional"):
            return ValueType(getattr(self.proto, f"{self.kind}_type").elem_type)
        return None

    @cached_property
    def dtype(self) -> DType | None:
        """A tensor's element type; None for any other kind of value."""
        code = self.proto.tensor_type.elem_type
        return (
            onnx.helper.tensor_dtype_to_np_dtype(code)
            if code in onnx.helper.get_all_tensor_dtypes()
            else None
        )

    @property
    def is_known(self) -> bool:
        return self.element.is_known if self.element else self.dtype is not None

    @cached_property
    def shape(self) -> tuple[Dimension, ...] | None:
        """As declared. Only the shapes of a model's inputs are enforced, and so kept."""
        if not self.proto.tensor_type.HasField("shape"):
            return None
        return tuple(
            axis.dim_value
            if axis.HasField("dim_value") and axis.dim_value >= 0
            else axis.dim_param or None
            for axis in self.proto.tensor_type.shape.dim
        )

    def with_shape(self, shape: Sequence[Dimension]) -> ValueType:
        """For a tensor, or an optional one."""
        if self.element:
            return ValueType(
                onnx.helper.make_optional_type_proto(self.element.with_shape(shape).proto)
            )
        return ValueType(
            onnx.helper.make_tensor_type_proto(self.proto.tensor_type.elem_type, shape)
        )

    def without_shape(self) -> ValueType:
        return ValueType.parse(str(self)) if self.is_known else self

    @cached_property
    def _text(self) -> str:
        if self.kind == "map":
            return f"map({_name(self.proto.map_type.key_type)},{self.element})"
        if self.element:
            return f"{'seq' if self.kind == 'sequence' else self.kind}({self.element})"
        return f"tensor({_name(self.proto.tensor_type.elem_type)})"

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__


def _name(code: int) -> str:
    known = code in onnx.TensorProto.DataType.values()
    return onnx.TensorProto.DataType.Name(code).lower() if known else f"type {code}"


def _code(name: str) -> int:
    return onnx.TensorProto.DataType.Value(name.upper())


def held_type(known: ValueType) -> str:
    """Equal for types that can stand in for each other, as a value can for an optional."""
    return str(known.element if known.kind == "optional" else known)
