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

The registers sum one block of the depth at a time, and are then added to the output. That loses
far less to rounding than one long sum; see `compiler/kernel/summation.py`.
"""

from dataclasses import dataclass, replace

from mortise.compiler.dtypes import F32, I64, DType
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.conversions import from_storage, storage_type
from mortise.compiler.kernel.summation import BLOCK, MOST_PLAIN_CARRIES, kahan_add
from mortise.providers.simd.native.function import CACHE_LINE, NativeFunction
from mortise.providers.simd.native.target import Target

LONGEST_PLAIN_DEPTH = BLOCK * MOST_PLAIN_CARRIES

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
    weights: DType = F32
    """The panel's type. Halves are widened as they are loaded, which costs a quarter of the speed.
    So at full height the tile also stores them, at the address behind those of its rows, where
    the tiles of further rows find plain float32."""
    paired: bool = False
    """Whether each step is two bfloat16 values, in the panel and in the rows alike."""

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def prefetches(self) -> int:
        """Per unrolled pass: enough to fetch a panel of its size during two tiles."""
        return -(-_UNROLL * self.width * F32.itemsize // (2 * CACHE_LINE))

    @property
    def row_prefetch_step(self) -> int:
        """The `ahead_step` that fetches as much as the rows hold."""
        nbytes = _UNROLL * self.rows * F32.itemsize // self.prefetches
        return min(nbytes, CACHE_LINE) // F32.itemsize


def tile_of(target: Target, vectors: int, *, indirect: bool = False) -> Tile:
    # Beside the sums: the panel's vectors, the broadcast, and without FMA, the products.
    spare = vectors + 1 + vectors * (target.isa == "sse")
    rows = min((target.registers - spare) // vectors, _MOST_ROWS)
    return Tile(rows, vectors, target.lanes, indirect)


def choose_tile(
    target: Target, columns: int, *, indirect: bool = False, halves: bool = False
) -> Tile:
    """With `halves`, a lone panel may be made of half vectors, where those take half the time."""

    def cost(tile: Tile) -> float:
        padded = -(-columns // tile.width) * tile.width
        return padded * (1 + _SETUP_COST * (1 / tile.rows + 1 / tile.vectors))

    counts = range(1, (4 if target.registers > 16 else 3) + 1)
    tiles = [tile_of(target, n, indirect=indirect) for n in counts]
    if halves and target.splits_vectors:
        narrow = [replace(tile, lanes=target.lanes // 2) for tile in tiles]
        tiles += [tile for tile in narrow if tile.width >= columns and tile.vectors % 2]
    return min(tiles, key=cost)


def tile_functions(target: Target, tile: Tile) -> list[NativeFunction]:
    """One for each height. For a panel of halves, those for the widened panel follow."""
    tiles = dict.fromkeys([tile, replace(tile, weights=F32)])
    return [tile_function(target, x, rows) for x in tiles for rows in range(1, tile.rows + 1)]


def tile_function(target: Target, tile: Tile, height: int) -> NativeFunction:
    """See `multiply` for the arguments."""
    k = NativeFunction(target)
    stored = storage_type(tile.weights)
    addresses, offsets, panel = (k.pointer_argument(dtype) for dtype in (I64, I64, stored))
    depth, out, pitch = k.integer_argument(), k.pointer_argument(F32), k.integer_argument()
    resume, ahead = k.integer_argument(), k.pointer_argument(F32)
    ahead_step = k.integer_argument()
    wishes, wish_count = k.pointer_argument(I64), k.integer_argument()

    lanes, firsts = tile.lanes, range(0, tile.width, tile.lanes)
    rows = [k.memory(addresses.load(row), F32) for row in range(height)]
    keeps = tile.weights != F32 and height == tile.rows
    widened = k.memory(addresses.load(height), F32) if keeps else None
    places = [(row, first) for row in range(height) for first in firsts]
    sums = {place: k.variable(k.value(0, F32, lanes)) for place in places}

    def add(left: Value, right: Value, total: Value) -> Value:
        if target.isa != "sse":
            return (k.add_pair_products if tile.paired else Value.multiply_add)(left, right, total)
        product = left * right
        total += product
        k.hold(product, total)  # Else the sum moves into the product's register.
        return total

    def step(number: Value, extra: int) -> None:
        packed = panel.at(number * tile.width).at(extra * tile.width)
        columns = [from_storage(packed.load(first, lanes), tile.weights) for first in firsts]
        if widened:
            for first, right in zip(firsts, columns, strict=True):
                widened.at(number * tile.width).store(extra * tile.width + first, right)
        offset, shift = (offsets.at(number).load(extra), 0) if tile.indirect else (number, extra)
        for row in range(height):
            left = rows[row].at(offset).load(shift).splat(lanes)
            for first, right in zip(firsts, columns, strict=True):
                sums[row, first].value = add(left, right, sums[row, first].value)
            # With AVX-512, a lone multiply-add does the broadcast itself.
            if tile.vectors > 1 or target.isa != "avx512":
                k.hold(left, *columns, *(sums[row, first].value for first in firsts))

    fetched = k.variable(k.address(ahead))

    def fetch_ahead(extra: int) -> None:
        for _ in range(extra, tile.prefetches, _UNROLL):
            k.prefetch(k.memory(fetched.value), level=2)
            fetched.value = k.opaque(fetched.value + ahead_step * F32.itemsize)

    # The first block takes the single steps, so that all others are whole passes.
    first_block = depth.minimum(BLOCK - (-depth & (_UNROLL - 1)))
    single = first_block - (first_block - wish_count).maximum(0) // _UNROLL * _UNROLL
    with k.loop(first_block, wish_count) as number:
        k.prefetch(k.memory(wishes.load(number)), level=2)
    with k.loop(0, single) as number:
        k.prefetch(k.memory(wishes.load(number)), level=2)
        step(number, 0)
        fetch_ahead(0)
    start = k.variable(single)
    with k.loop(first_block, depth + BLOCK, BLOCK) as bound:
        with k.loop(start.value, bound.minimum(depth), _UNROLL) as number:
            for extra in range(_UNROLL):
                step(number, extra)
                fetch_ahead(extra)
        with k.when(bound + resume > first_block):
            for row, first in places:
                sums[row, first].value += out.load(pitch * row + first, lanes)
        for row, first in places:
            out.store(pitch * row + first, sums[row, first].value)
            sums[row, first].value = 0
        start.value = bound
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
    wishes: tuple[Memory, Int] | None = None,
) -> None:
    """Multiply `height` rows, at `addresses`, by a panel, into rows of `out`, `pitch` apart.

    `functions` holds a tile's functions by height. With `resume`, the sums go on from what `out`
    holds. Meanwhile the memory from `ahead` on is prefetched, `ahead_step` floats at a time,
    and so are the lines in `wishes`: addresses, with three spare words behind, and their count.
    """
    function = functions.load(height - 1)
    offsets, ahead = offsets or addresses, ahead or out
    fetching = ahead, ahead_step, *(wishes or (out, 0))
    k.call(function, addresses, offsets, panel, depth, out, pitch, resume, *fetching)


def carry_slice(
    k: NativeFunction, tile: Tile, totals: Memory, out: Memory, rows: Int, start: Value, ends: Value
) -> None:
    """Keep a sum of more than `LONGEST_PLAIN_DEPTH` steps from drifting.

    Call it after each slice that `multiply` has added to `rows` adjacent rows of `out`. The slice
    began at the step `start`. If it `ends` the sum, `out` is left holding the whole sum.
    """
    with k.loop(0, rows * tile.width, tile.lanes) as n:
        before = where(start > 0, totals.load(n, tile.lanes), 0)
        total, residual = kahan_add(before, out.load(n, tile.lanes))
        totals.store(n, total)
        out.store(n, where(ends, total, residual))


def prefetches_in(tile: Tile, depth: Int) -> Int:
    return depth // _UNROLL * tile.prefetches


class NextPanel:
    """Spreads the fetch of `depth` steps of a panel over all passes over the current one."""

    def __init__(
        self, k: NativeFunction, tile: Tile, panel: Memory, depth: Int, passes: Int
    ) -> None:
        self._panel, self._fetched = panel.viewed(F32), k.variable(0)
        self._each = prefetches_in(tile, depth)
        count = k.max(passes * self._each, 1)
        floats = depth * (tile.width * tile.weights.itemsize // F32.itemsize)
        self.step = k.min((floats + count - 1) // count, CACHE_LINE // F32.itemsize)

    def advance(self) -> Memory:
        """`ahead` for the next pass."""
        start = self._fetched.value
        self._fetched.value = start + self.step * self._each
        return self._panel.at(start)
