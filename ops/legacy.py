"""Operators before opset 7, when broadcasting had to be asked for and began at a given axis."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from onnx import TensorProto

from mortise.compiler.dtypes import I64
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.movement import replaced, reshape
from mortise.compiler.ir.tensor import Tensor, tabulate
from mortise.compiler.sizes import guards
from mortise.ops import table
from mortise.ops.arguments import axis_of, size_of
from mortise.ops.checks import broadcast_one_way, require_shape
from mortise.ops.table import Attributes, Lowering

FIRST_MODERN = 7

BROADCASTING = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Equal", "Greater", "Less", "And", "Or", "Xor"}
)

_SUFFIX = -1
"""The `axis` with which Caffe2 lines up the last axes, as leaving it out does."""

_HINTS = ("consumed_inputs", "output_sequence")
"""Attributes that only told a runtime what it may overwrite or leave out."""

_OLD_DEFAULTS: dict[str, tuple[int, Attributes]] = {
    "Concat": (4, {"axis": 1}),
    "Selu": (6, {"alpha": 1.6732, "gamma": 1.0507}),
}
"""With the opset that changed them."""

Function = Callable[..., Any]


def upgraded_attributes(name: str, opset: int, given: Attributes, outputs: int) -> Attributes:
    """A node's attributes, as the operator's lowering takes them."""
    found = {key: value for key, value in given.items() if key not in _HINTS}
    until, defaults = _OLD_DEFAULTS.get(name, (0, {}))
    if opset < until:
        found = {**defaults, **found}
    match name, found:
        case "Gemm", _:
            found.pop("broadcast", None)
        case "Dropout", _:  # onnxruntime removes the node, whatever its mode.
            found.pop("is_test", None)
        case "BatchNormalization", {"is_test": is_test} if is_test and outputs == 1:
            del found["is_test"]
        case "Cast", {"to": to} if code := type_named(to):
            found["to"] = code
        case "Pad", {"paddings": _}:
            found["pads"] = found.pop("paddings")
        case "Upsample", {"height_scale": _, "width_scale": _}:
            found["scales"] = [1.0, 1.0, found.pop("height_scale"), found.pop("width_scale")]
            if found.get("mode") == "bilinear":
                found["mode"] = "linear"
    return found


def type_named(name: object) -> int | None:
    """The code of a type, which before opset 6 a `Cast` gives by its name."""
    return dict(TensorProto.DataType.items()).get(name) if isinstance(name, str) else None


@cache
def find(name: str, opset: int) -> Lowering | None:
    """The lowering of an operator of the default domain at an opset before `FIRST_MODERN`."""
    modern = table.find("", name, FIRST_MODERN if name in ("Pad", "Upsample") else opset)
    if modern is None:
        return None
    if name in BROADCASTING:
        return replace(modern, function=_broadcasting(modern.function))
    if name == "PRelu":
        return replace(modern, function=_by_channel(modern.function))
    if name == "Tile" and opset < 6:
        return replace(modern, function=_tile_one_axis)
    return modern


def _broadcasting(function: Function) -> Function:
    def lowering(a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int = _SUFFIX) -> Any:
        if not broadcast:
            require_shape(b, a.shape, "without broadcast=1, its second input")
            return function(a, b)
        return function(a, _lined_up(b, a, axis, "its second input"))

    return lowering


def _by_channel(function: Function) -> Function:
    def lowering(x: Tensor, slope: Tensor) -> Any:
        return function(x, _lined_up(slope, x, 1 if slope.rank < x.rank else 0, "the slope"))

    return lowering


def _lined_up(x: Tensor, other: Tensor, axis: int, what: str) -> Tensor:
    """`x` with axes added, so that its first one broadcasts along that axis of the other."""
    if axis != _SUFFIX and 0 <= axis <= other.rank - x.rank:
        x = reshape(x, (*x.shape, *[1] * (other.rank - x.rank - axis)))
    elif axis != _SUFFIX and not guards.is_equal(x.size, 1):
        raise InvalidArgument(
            f"{what} has the shape {guards.describe(x.shape)}, which does not fit into "
            f"{guards.describe(other.shape)} from axis {axis}"
        )
    return broadcast_one_way(x, other.shape, f"{what}, from axis {axis}," if axis > 0 else what)


def _tile_one_axis(x: Tensor, tiles: Tensor, axis: Tensor) -> Tensor:
    along = axis_of(guards.pin(size_of(axis.cast(I64))), x.rank)
    length = x.shape[along]
    shape = replaced(x.shape, along, length * size_of(tiles.cast(I64)))
    return tabulate(shape, lambda at: x[replaced(at, along, at[along] % (length or 1))])
