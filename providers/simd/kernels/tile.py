"""The register tile: the inner loop of every matrix product, convolution and attention.

                      panel: `depth` packed rows of `width` floats
                    +---------------+
                  k | b0  b1  b2  b3|
                    +---------------+
    row 0  ... a0   | s00 s01 s02 s03|     each `a` is broadcast straight from its row, wherever
    row 1  ... a1   | s10 s11 s12 s13|     that lies, so the left operand is never packed
    ...                 sums, in registers

Tiles are functions of their own, one for each height, so that they are compiled once for all
layers of all models, and the height can follow the sizes of the run.
"""

from dataclasses import dataclass

from mortise.compiler.dtypes import F32, I64
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.providers.simd.native.function import CACHE_LINE, NativeFunction
from mortise.providers.simd.native.target import Target

_MOST_ROWS = 8
"""Each row needs a general register for its address."""
_UNROLL = 4
_SETUP_COST = 0.3
"""Weighs a tile's loads per multiply-add against the columns that padding wastes."""


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int
    indirect: bool = False
    """Whether a table gives the offset of each step along a row; otherwise steps are 1 apart."""

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def prefetches(self) -> int:
        """Per unrolled pass: enough to fetch a panel of its size during two tiles."""
        return max(1, _UNROLL * self.width * F32.itemsize // (2 * CACHE_LINE))


def tile_of(target: Target, vectors: int, *, indirect: bool = False) -> Tile:
    # Beside the sums: the panel's vectors, the broadcast, and without FMA, the product.
    spare = vectors + 1 + (target.isa == "sse")
    return Tile(
        min((target.registers - spare) // vectors, _MOST_ROWS), vectors, target.lanes, indirect
    )


def choose_tile(target: Target, columns: int, *, indirect: bool = False) -> Tile:
    def cost(tile: Tile) -> float:
        padded = -(-columns // tile.width) * tile.width
        return padded * (1 + _SETUP_COST * (1 / tile.rows + 1 / tile.vectors))

    widest = 4 if target.registers > 16 else 3
    return min((tile_of(target, n, indirect=indirect) for n in range(1, widest + 1)), key=cost)


def tile_function(target: Target, tile: Tile, height: int) -> NativeFunction:
    """See `multiply` for the arguments."""
    k = NativeFunction(target)
    addresses, offsets, panel = (k.pointer_argument(dtype) for dtype in (I64, I64, F32))
    depth, out, pitch = k.integer_argument(), k.pointer_argument(F32), k.integer_argument()
    resume, ahead, ahead_step = k.integer_argument(), k.pointer_argument(F32), k.integer_argument()

    lanes = tile.lanes
    rows = [k.memory(addresses.load(row), F32) for row in range(height)]
    places = [(row, vector) for row in range(height) for vector in range(tile.vectors)]
    sums = {place: k.variable(k.value(0, F32, lanes)) for place in places}
    with k.when(resume > 0):
        for row, vector in places:
            sums[row, vector].value = out.load(pitch * row + vector * lanes, lanes)

    def step(first: Value, extra: int) -> None:
        packed = panel.at(first * tile.width).at(extra * tile.width)
        columns = [packed.load(vector * lanes, lanes) for vector in range(tile.vectors)]
        offset, shift = (offsets.at(first).load(extra), 0) if tile.indirect else (first, extra)
        for row in range(height):
            left = rows[row].at(offset).load(shift).spread(lanes)
            for vector, right in enumerate(columns):
                sums[row, vector].value = left.multiply_add(right, sums[row, vector].value)

    bulk = depth // _UNROLL * _UNROLL
    fetched = k.variable(0)
    with k.loop(0, bulk, _UNROLL) as first:
        for extra in range(_UNROLL):
            step(first, extra)
            for _ in range(extra, tile.prefetches, _UNROLL):
                k.prefetch(ahead.at(fetched.value), level=2)
                fetched.value += ahead_step
    with k.loop(bulk, depth) as first:
        step(first, 0)
    for row, vector in places:
        out.store(pitch * row + vector * lanes, sums[row, vector].value)
    return k


def multiply(
    k: NativeFunction,
    functions: Memory,
    height: Int,
    addresses: Memory,
    panel: Memory,
    depth: Int,
    out: Memory,
    pitch: Int,
    *,
    offsets: Memory | None = None,
    resume: Int = 0,
    ahead: Memory | None = None,
    ahead_step: Int = 0,
) -> None:
    """Multiply `height` rows, at `addresses`, by a panel, into rows of `out`, `pitch` apart.

    `functions` holds a tile's functions by height. With `resume`, the sums go on from what `out`
    holds. Meanwhile the memory from `ahead` on is prefetched, `ahead_step` floats at a time.
    """
    function = functions.load(height - 1)
    offsets, ahead = offsets or addresses, ahead or out
    k.call(function, addresses, offsets, panel, depth, out, pitch, resume, ahead, ahead_step)


def prefetches_in(tile: Tile, depth: Int) -> Int:
    return depth // _UNROLL * tile.prefetches
