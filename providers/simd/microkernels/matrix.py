"""The micro-kernel for a `MatrixInstruction`. It works on pairs of rows and pairs of columns.

                          a vector of the panel
                          | column 0 | column 1 |
    | row 0 | row 1 |  x                           ->  | c00 c01 c10 c11 |

Joining two rows' words takes one instruction, which all columns of the tile share. In return, A
needs no packing, and a convolution still reads its windows in place.
A single row leaves half of the sums empty, but gets through B as fast as a dot product would.
"""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

from mortise.compiler.dtypes import DType
from mortise.compiler.kernel.builder import Value, Variable
from mortise.providers.simd.microkernels import interface
from mortise.providers.simd.microkernels.in_place import InPlaceMicroKernel, RegisterTile
from mortise.providers.simd.microkernels.instructions import matrix_instruction
from mortise.providers.simd.microkernels.interface import MicroKernelArguments
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.target import Target

_LOW_HALVES, _HIGH_HALVES = (0, 1, 4, 5), (2, 3, 6, 7)
_SUMS = 24
"""The other registers hold the pairs of rows, and the next few vectors of B."""
_VECTORS = 2, 3, 4, 6
_CACHED_PANEL = 40 << 10
"""The widest tile has the fewest rows, and so reads B fastest. Its panel has to stay in the 64 KB
of L1, and its gain is too small to pay for compiling a partial panel."""


@dataclass(frozen=True)
class MatrixMicroKernel(InPlaceMicroKernel):
    @classmethod
    def tiles(cls, target: Target, a_type: DType) -> list[Self]:
        """The narrowest comes first. There are none without an instruction for the type."""
        dot = matrix_instruction(target, a_type)
        shapes = ((min(_SUMS // n, interface.MOST_ROWS), n) for n in _VECTORS)
        return [cls(target, mr, n, target.lanes, dot) for mr, n in shapes] if dot else []

    @classmethod
    def for_matrix(cls, target: Target, a_type: DType, terms: int, columns: int) -> Self | None:
        """The fastest for a B of about this size."""
        tiles = cls.tiles(target, a_type)
        widest = _VECTORS[-1] * target.lanes
        if columns % widest or widest * terms * a_type.itemsize > _CACHED_PANEL:
            tiles = tiles[:-1]
        # For each pair of rows, a panel takes one product for each two columns, and one join.
        return min(tiles, key=lambda x: -(-columns // x.nr) * (x.nr // 2 + 1), default=None)

    @property
    def unroll(self) -> int:
        return 2

    def tile(self, k: NativeFunction, given: MicroKernelArguments, rows: int) -> RegisterTile:
        return _MatrixTile(k, self, given, rows)


class _MatrixTile(RegisterTile):
    def new_sums(self) -> list[list[Variable]]:
        pairs = range(self.micro.nr // 2)
        return [[self.k.variable(self.zero) for _ in pairs] for _ in self.a[::2]]

    def multiply(self, first: Value, count: int) -> None:
        k, micro, dot, lanes = self.k, self.micro, self.micro.dot, self.micro.lanes
        panel = self.given.b.at(first * micro.b_step_bytes).viewed(micro.sum_type)
        for offset in range(count):
            words = [k.in_low_lanes(word.load(0, 2)) for word in self.words(first, offset)]
            pairs = [
                dot.prepare_a(x if y is None else x.shuffle(_LOW_HALVES, y))
                for x, y in zip_longest(words[::2], words[1::2])
            ]
            for vector in range(micro.vectors):
                start = (offset * micro.vectors + vector) * 2 * lanes
                for half in range(2):
                    b = dot.prepare_b(panel.load(start + half * lanes, lanes))
                    for sums, a in zip(self.sums, pairs, strict=True):
                        total = sums[2 * vector + half]
                        total.value = dot.accumulate(total.value, a, b)
                k.hold(*(x.value for sums in self.sums for x in sums[2 * vector : 2 * vector + 2]))
            self.prefetch(offset)

    def results(self) -> list[list[Value]]:
        return [
            [
                x.value.shuffle(_HIGH_HALVES if row % 2 else _LOW_HALVES, y.value)
                for x, y in zip(self.sums[row // 2][::2], self.sums[row // 2][1::2], strict=True)
            ]
            for row in range(len(self.a))
        ]
