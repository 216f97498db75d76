"""Pack and Unpack. A group of values is one number, and the numbers are packed bit by bit."""

from typing import NamedTuple

from mortise.compiler.dtypes import U8, U32, U64, DType, bit_width
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.movement import load_or, replaced
from mortise.compiler.ir.scalar import Expr, at_least, size_value, when
from mortise.compiler.ir.tensor import Tensor, fold, from_sizes, tabulate
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, ceil_div
from mortise.ops.arguments import axis_of, dtype_of, size_of
from mortise.ops.checks import require_shape
from mortise.ops.table import op


class _Grouping(NamedTuple):
    radix: int
    size: int

    @classmethod
    def of(cls, bits: int | None, radix: int | None, size: int | None) -> "_Grouping":
        if bits is not None and radix is size is None and 1 <= bits <= 8:
            return cls(1 << bits, 1)
        in_range = radix in range(2, 257) and size in range(1, 64)
        if bits is None and radix and size and in_range and radix**size < 1 << 63:
            return cls(radix, size)
        raise InvalidArgument(
            "give either bits from 1 to 8, or a radix from 2 to 256 with a group_size "
            "whose numbers fit into 63 bits"
        )

    @property
    def bits(self) -> int:
        return int(self.radix**self.size - 1).bit_length()

    def words(self, count: Size, dtype: DType) -> Size:
        return ceil_div(ceil_div(count, self.size) * self.bits, bit_width(dtype))

    def weight(self, digit: Size) -> Expr:
        return from_sizes([self.radix**n for n in range(self.size)])[digit,].cast(U64)


def _recut(x: Tensor, axis: int, old_bits: int, new_bits: int, count: Size) -> Tensor:
    """The bits of the numbers along an axis, low ones first, as `count` uint64 of another width."""

    def part(at: Shape, inner: Shape) -> Expr:
        start = at[axis] * new_bits
        source = start // old_bits + inner[0]
        number = load_or(x, replaced(at, axis, source), 0).cast(U64)
        ahead = source * old_bits - start
        up, down = (size_value(distance).cast(U64) for distance in (ahead, -ahead))
        return when(at_least(ahead, 0), number << up, number >> down) & ((1 << new_bits) - 1)

    return fold("or", replaced(x.shape, axis, count), [ceil_div(new_bits, old_bits) + 1], part)


@op("Pack", dtypes=(U8, U32))
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
    radix: int | None = None,
) -> Tensor:
    grouping, dtype = _Grouping.of(bits, radix, group_size), dtype_of(output_type)
    axis = axis_of(axis, x.rank)

    def digit(at: Shape, inner: Shape) -> Expr:
        value = load_or(x, replaced(at, axis, at[axis] * grouping.size + inner[0]), 0)
        return value.cast(U64) * grouping.weight(inner[0])

    shape = replaced(x.shape, axis, ceil_div(x.shape[axis], grouping.size))
    numbers = fold("add", shape, [grouping.size], digit)
    count = grouping.words(x.shape[axis], dtype)
    return _recut(numbers, axis, grouping.bits, bit_width(dtype), count).cast(dtype)


@op("Unpack")
def unpack(
    x: Tensor,
    count: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Tensor:
    grouping, length = _Grouping.of(bits, radix, group_size), size_of(count)
    axis = axis_of(axis, x.rank)
    require_shape(x, replaced(x.shape, axis, grouping.words(length, x.dtype)), "the packed input")
    numbers = _recut(x, axis, bit_width(x.dtype), grouping.bits, ceil_div(length, grouping.size))

    def value(at: Shape) -> Expr:
        number = numbers[replaced(at, axis, at[axis] // grouping.size)]
        return (number / grouping.weight(at[axis] % grouping.size) % grouping.radix).cast(U8)

    return tabulate(replaced(x.shape, axis, length), value)
