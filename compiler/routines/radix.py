"""A stable radix sort for a single thread, which takes a few cycles for each key and byte."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mortise.compiler.dtypes import I64, U64, DType, highest, lowest
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.kernel.builder import Int, KernelBuilder, Value, Variable
from mortise.compiler.routines.planner import temporary
from mortise.compiler.routines.work_group import Access
from mortise.compiler.sizes.symbolic import Size

_DIGIT_BITS = 8
_BUCKETS = 1 << _DIGIT_BITS


@dataclass(frozen=True)
class RadixSort:
    """The work space of each line: keys and their numbers on two sides, and a histogram."""

    keys: Access
    numbers: Access
    starts: Access

    @staticmethod
    def temporaries(lines: Size, count: Size, dtype: DType) -> list[Tensor]:
        # One more, so that `append` may write a key that it then does not keep.
        sides = [temporary((lines, 2, count + 1), kind) for kind in (dtype, I64)]
        return [*sides, temporary((lines, _BUCKETS), I64)]

    def append(
        self, k: KernelBuilder, line: Value, count: Variable, key: Value, number: Value, keep: Value
    ) -> None:
        """Add a key to the first side, without a branch."""
        self.keys.store(k, (line, 0, count.value), key)
        self.numbers.store(k, (line, 0, count.value), number.cast(I64))
        count.value += keep.cast(k.index_type)

    def sort(self, k: KernelBuilder, line: Value, count: Value) -> Callable[[Int], Value]:
        """Gives the function from a rank to the number that has it."""
        dtype = self.keys.element.dtype
        low, high = (k.variable(k.value(x, dtype)) for x in (highest(dtype), lowest(dtype)))
        with k.loop(0, count) as place:
            key = self.keys.load(k, line, 0, place)
            low.value, high.value = low.value.minimum(key), high.value.maximum(key)
        least, side = low.value, k.variable(0)

        def rest(key: Value, shift: Value) -> Value:
            return (key - least).bitcast(np.dtype(f"u{dtype.itemsize}")).cast(U64) >> shift.cast(
                U64
            )

        with k.loop(0, 8 * dtype.itemsize, _DIGIT_BITS) as shift:
            k.leave_if(rest(high.value, shift).equals(0))
            self._distribute(k, line, count, side.value, lambda key: rest(key, shift))
            side.value ^= 1
        last = side.value
        return lambda rank: self.numbers.load(k, line, last, rank)

    def _distribute(
        self,
        k: KernelBuilder,
        line: Value,
        count: Value,
        side: Value,
        rest: Callable[[Value], Value],
    ) -> None:
        """Move the keys to the other side, in the order of one digit."""

        def take_place(key: Value) -> Value:
            digit = (rest(key) & (_BUCKETS - 1)).cast(k.index_type)
            place = self.starts.load(k, line, digit)
            self.starts.store(k, (line, digit), place + 1)
            return place.cast(k.index_type)

        with k.loop(0, _BUCKETS) as digit:
            self.starts.store(k, (line, digit), 0)
        with k.loop(0, count) as old:
            take_place(self.keys.load(k, line, side, old))
        total = k.variable(k.value(0, I64))
        with k.loop(0, _BUCKETS) as digit:
            size = self.starts.load(k, line, digit)
            self.starts.store(k, (line, digit), total.value)
            total.value += size
        with k.loop(0, count) as old:
            key, number = (x.load(k, line, side, old) for x in (self.keys, self.numbers))
            new = take_place(key)
            self.keys.store(k, (line, side ^ 1, new), key)
            self.numbers.store(k, (line, side ^ 1, new), number)
