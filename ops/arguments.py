"""Reads the inputs and attributes that steer an operator: axes, sizes and types."""

from collections.abc import Sequence

from onnx import helper

from mortise.compiler.dtypes import STORABLE, DType, Number, working_type
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.movement import reshape
from mortise.compiler.ir.shape_tensors import read_sizes
from mortise.compiler.ir.tensor import Tensor, full
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.symbolic import Size
from mortise.ops.checks import require_rank

Integers = Tensor | Sequence[int]
"""An input, or in older opsets the attribute that it replaced."""


def sizes_of(values: Integers) -> list[Size]:
    """Integers that may change from run to run without another compilation."""
    if not isinstance(values, Tensor):
        return list(values)
    require_rank(values, "a list of sizes or axes", 1, 1)
    return read_sizes(values)


def numbers_of(values: Integers) -> list[int]:
    """Integers that the code is specialised on. Keep this for what decides an axis or a rank."""
    return [guards.pin(size) for size in sizes_of(values)]


def size_of(value: Tensor | int) -> Size:
    return read_sizes(scalar_of(value))[0] if isinstance(value, Tensor) else value


def scalar_of(x: Tensor) -> Tensor:
    if not guards.is_equal(x.size, 1):
        raise guards.invalid("one value was expected, not the shape {}", x.shape)
    return reshape(x, ())


def as_scalar(value: Tensor | Number, dtype: DType) -> Tensor:
    return scalar_of(value).cast(dtype) if isinstance(value, Tensor) else full((), value, dtype)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidArgument(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Integers, rank: int) -> list[int]:
    given = numbers_of(axes)
    found = [axis_of(axis, rank) for axis in given]
    if len(set(found)) < len(found):
        raise InvalidArgument(f"the axes {given} name one axis twice")
    return found


def axis_set(axes: Integers, rank: int) -> list[int]:
    """In order, for operators where naming an axis twice means the same as naming it once."""
    return sorted({axis_of(axis, rank) for axis in numbers_of(axes)})


def dtype_of(code: int, default: DType | None = None) -> DType:
    if not code and default is not None:
        return default
    is_code = code in helper.get_all_tensor_dtypes()
    if is_code and (dtype := helper.tensor_dtype_to_np_dtype(code)) in STORABLE:
        return dtype
    raise InvalidArgument(f"{code} is not the code of a type of real number")


def widened(x: Tensor) -> Tensor:
    """For operators of several steps, which should round to a half type only at their end."""
    return x.cast(working_type(x.dtype))
