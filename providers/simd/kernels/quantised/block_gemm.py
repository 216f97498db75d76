"""Products with weights that are quantised in blocks, and unpacked in registers.

Lanes are columns, so nothing is ever summed across a vector. Both operands are one stream each:

    a panel          for each block:  words of codes[width] ...  scales[width]  zeros[width]
    a tile of rows   for each block, for each row:  values[block]  scale  offset

Within a block the codes are multiplied as they are. Its sum is then moved and scaled once:
`sum(a * (code - zero) * scale) = (sum(a * code) - zero * sum(a)) * scale`.

The values are int8 where the model allows that, and else float32. A float meets a code that was
masked out of its word but not shifted down, so it is divided by that power of two beforehand.
"""

from dataclasses import dataclass

from mortise.compiler.dtypes import F32, I8, I32, I64, U8, U32, DType
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.kernel.builder import Int, Memory, Value, Variable
from mortise.compiler.kernel.conversions import from_storage, storage_type
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div, round_up
from mortise.providers.simd.kernels.quantised.dots import EACH_BYTE, WORD, Dots
from mortise.providers.simd.kernels.quantised.product import Place, Product, Tile
from mortise.providers.simd.kernels.task import TaskBuilder, cost_of
from mortise.providers.simd.native.function import CACHE_LINE, NativeFunction
from mortise.providers.simd.native.target import Target

_RUN = 16
"""Every block is a multiple of this, and this is a multiple of the codes in a word."""
_LARGEST_INT8 = 127
_LEAST_SCALE = 2.0**-126
"""One over anything smaller could overflow; such a block counts as zeros."""
_MOST_ROWS = 8
_MOST_UNROLLED = 128
"""Products in one pass of the innermost loop."""
_PREFETCH_BYTES = 3072
"""What one core has to keep in flight to draw all the bandwidth that it can."""


def choose_tile(target: Target) -> Tile:
    """Two vectors wide, so that even a narrow matrix has a panel for each thread."""
    return Tile(min((target.registers - 7) // 2, _MOST_ROWS), 2, target.lanes)


@dataclass(frozen=True)
class Values:
    """How the rows are laid out."""

    target: Target
    bits: int
    block: int
    rounded: bool
    """Whether they are int8."""
    zero: float | None
    """The zero point of the weights, if it is the same for all blocks."""

    @property
    def tile(self) -> Tile:
        return choose_tile(self.target)

    @property
    def dots(self) -> Dots:
        return Dots(self.target, small=self.bits < 8)

    @property
    def bias(self) -> int:
        return self.dots.bias if self.rounded else 0

    @property
    def per_word(self) -> int:
        return 8 * WORD // self.bits

    @property
    def value_bytes(self) -> int:
        return self.block * (1 if self.rounded else F32.itemsize)

    @property
    def record_bytes(self) -> int:
        return self.value_bytes + 2 * F32.itemsize

    def nbytes(self, rows: Size, blocks: Size) -> Size:
        return round_up(rows, self.tile.rows) * blocks * self.record_bytes


@dataclass(frozen=True)
class Panels:
    """How the weights are laid out."""

    code_bytes: int
    """Of one column in one block."""
    width: int
    scale_type: DType
    zero_type: DType | None

    @property
    def scales_at(self) -> int:
        return self.code_bytes * self.width

    @property
    def zeros_at(self) -> int:
        return self.scales_at + self.width * self.scale_type.itemsize

    @property
    def record_bytes(self) -> int:
        return self.zeros_at + (self.width * self.zero_type.itemsize if self.zero_type else 0)


@dataclass(frozen=True)
class BlockValues:
    """Lays out the left operand. A unit is a row."""

    values: Values
    row: Index
    step: Index
    element: Expr
    out_slot: int

    @property
    def units(self) -> Size:
        return self.row.extent

    @property
    def unit_cost(self) -> Size:
        return ceil_div(self.step.extent, self.values.target.lanes) * (cost_of(self.element) + 16)

    def emit(self, k: TaskBuilder) -> None:
        values, rows = self.values, self.values.tile.rows
        depth = k.size(self.step.extent)
        blocks = k.size(ceil_div(self.step.extent, values.block))
        kept = k.scratch(F32, values.block)
        with k.loop(k.first, k.last) as row, k.loop(0, blocks) as block:
            tile = row // rows
            number = (tile * blocks + block) * rows + row - tile * rows
            record = k.buffer(self.out_slot, U8).at(number * values.record_bytes)
            largest = k.variable(k.value(0, I32, _RUN))
            with k.loop(0, values.block, _RUN) as done:
                x = self._read(k, row, block * values.block + done, depth)
                kept.store(done, x)
                # The bits of magnitudes are ordered as they are, and NaN is above them all.
                largest.value = largest.value.maximum(abs(x).bitcast(I32))
            self._write(k, kept, largest.value.reduce_lanes("maximum").bitcast(F32), record)

    def _read(self, k: TaskBuilder, row: Value, first: Value, depth: Int) -> Value:
        at = Emitter(k).at({self.row: row})
        if self.step.extent % self.values.block == 0:
            return at.vector(self.step, first, _RUN).value(self.element).splat(_RUN)
        x = k.variable(k.value(0, F32, _RUN))
        with k.when(first < depth):
            mask = k.first_lanes(depth - first, _RUN)
            x.value = where(mask, at.vector(self.step, first, _RUN, mask).value(self.element), 0)
        return x.value

    def _write(self, k: TaskBuilder, kept: Memory, largest: Value, record: Memory) -> None:
        values = self.values
        scale = largest / _LARGEST_INT8 if values.rounded else k.value(1, F32)
        total = k.variable(k.value(0, F32, _RUN))
        with k.loop(0, values.block, _RUN) as done:
            x = kept.load(done, _RUN)
            if values.rounded:
                x = (x * where(scale >= _LEAST_SCALE, 1 / scale, 0)).call("rint")
                codes = where(x.is_nan(), 0, x).cast(I32).cast(I8)
                record.viewed(I8).store(done, codes.shuffle(self._byte_order))
            else:
                shifts = (_shift_left_in(values, n % values.per_word) for n in range(_RUN))
                factors = Value(k, F32, _RUN, tuple(2.0**-shift for shift in shifts))
                record.viewed(F32).store(done, x * factors)
            total.value += x
        factor = -1.0 if values.zero is None else values.bias - values.zero
        ends = record.at(values.value_bytes).viewed(F32)
        ends.store(0, scale)
        ends.store(1, total.value.reduce_lanes("add") * scale * factor)

    @property
    def _byte_order(self) -> list[int]:
        """One mask takes a code from each byte of a word; their values have to be neighbours."""
        per_word, per_byte = self.values.per_word, 8 // self.values.bits
        return [
            first + byte * per_byte + field
            for first in range(0, _RUN, per_word)
            for field in range(per_byte)
            for byte in range(WORD)
        ]


def _shift_left_in(values: Values, field: int) -> int:
    """The highest code of a word is shifted down after all, for it holds the sign."""
    return field * values.bits if field < values.per_word - 1 else 0


def tile_function(values: Values, panels: Panels, height: int) -> NativeFunction:
    """`(rows, panel, blocks, out)`."""
    k = NativeFunction(values.target)
    rows, panel = k.pointer_argument(U8), k.pointer_argument(U8)
    blocks, out = k.integer_argument(), k.pointer_argument(F32)
    _BlockTile(k, values, panels, height).emit(rows, panel, blocks, out)
    return k


class _BlockTile:
    def __init__(self, k: NativeFunction, values: Values, panels: Panels, height: int) -> None:
        self.k, self.values, self.panels, self.height = k, values, panels, height
        self.tile = values.tile
        self.fields = 8 // values.bits if values.rounded else values.per_word
        self.chains = 2 if height <= 2 else 1  # A low tile has too few sums to hide latency.

    def emit(self, rows: Memory, panel: Memory, blocks: Value, out: Memory) -> None:
        k, values, tile = self.k, self.values, self.tile
        places = [(row, vector) for row in range(self.height) for vector in range(tile.vectors)]
        for row, vector in places:
            out.store(row * tile.width + vector * tile.lanes, k.value(0, F32, tile.lanes))
        words = run = values.block // values.per_word
        while run % 2 == 0 and run * self.fields * len(places) > _MOST_UNROLLED:
            run //= 2
        with k.loop(0, blocks) as block:
            left = rows.at(block * (tile.rows * values.record_bytes))
            records = [left.at(row * values.record_bytes) for row in range(self.height)]
            right = panel.at(block * self.panels.record_bytes)
            for line in range(0, self.panels.record_bytes, CACHE_LINE):
                k.prefetch(right.at(_PREFETCH_BYTES + line), level=1)
            zero = k.value(0, I32 if values.rounded else F32, tile.lanes)
            sums = {place: [k.variable(zero) for _ in range(self.chains)] for place in places}
            with k.loop(0, words, run) as first:
                for extra in range(run):
                    self._multiply_word(records, right, first, extra, sums)
            self._add_block(records, right, sums, out)

    def _multiply_word(
        self,
        records: list[Memory],
        right: Memory,
        first: Value,
        extra: int,
        sums: dict[tuple[int, int], list[Variable]],
    ) -> None:
        values, tile, dots = self.values, self.tile, self.values.dots
        codes = right.viewed(U32).at(first * tile.width).at(extra * tile.width)
        words = [codes.load(vector * tile.lanes, tile.lanes) for vector in range(tile.vectors)]
        mask = (1 << values.bits) - 1
        for field in range(self.fields):
            number, shift = extra * self.fields + field, field * values.bits
            if values.rounded:
                columns = [dots.unsigned((x >> shift) & (mask * EACH_BYTE)) for x in words]
            else:
                down = shift - _shift_left_in(values, field)
                masked = [(x & (mask << shift)) >> down for x in words]
                columns = [(x.bitcast(I32).cast(F32),) for x in masked]
            for row, record in enumerate(records):
                source = record.viewed(I32 if values.rounded else F32).at(first * self.fields)
                left = source.load(number).splat(tile.lanes)
                signed = dots.signed(left) if values.rounded else ()
                for vector, column in enumerate(columns):
                    total = sums[row, vector][number % self.chains]
                    if values.rounded:
                        total.value = dots.add(total.value, column, signed)
                    else:
                        total.value = left.multiply_add(column[0], total.value)
                if self.height > 2:
                    self.k.hold(*(sums[row, n][0].value for n in range(tile.vectors)))

    def _add_block(
        self,
        records: list[Memory],
        right: Memory,
        sums: dict[tuple[int, int], list[Variable]],
        out: Memory,
    ) -> None:
        panels, tile = self.panels, self.tile

        def per_column(start: int, dtype: DType) -> list[Value]:
            memory = right.at(start).viewed(storage_type(dtype))
            stored = (memory.load(n * tile.lanes, tile.lanes) for n in range(tile.vectors))
            return [from_storage(x, dtype).cast(F32) for x in stored]

        scales = per_column(panels.scales_at, panels.scale_type)
        zeros = per_column(panels.zeros_at, panels.zero_type) if panels.zero_type else []
        zeros = [zero - self.values.bias for zero in zeros]
        for row, record in enumerate(records):
            ends = record.at(self.values.value_bytes).viewed(F32)
            scale, offset = ends.load(0), ends.load(1)
            for vector in range(tile.vectors):
                first, *others = (chain.value for chain in sums[row, vector])
                total = sum(others, first).cast(F32)
                moved = zeros[vector] * offset if zeros else offset
                total = total.multiply_add(scale, moved) if self.values.rounded else total + moved
                place = out.at(row * tile.width + vector * tile.lanes)
                place.store(0, total.multiply_add(scales[vector], place.load(0, tile.lanes)))


@dataclass(frozen=True)
class BlockGemm(Product):
    values: Values
    blocks: int
    record_bytes: int
    """Of a panel."""
    values_slot: int
    panels_slot: int
    functions_slot: int

    @property
    def sum_type(self) -> DType:
        return F32

    @property
    def panel_bytes(self) -> int:
        return self.blocks * self.record_bytes

    @property
    def sum_cost(self) -> Size:
        return self.blocks * self.values.value_bytes // WORD

    def multiply(
        self, k: TaskBuilder, at: Emitter, place: Place, out: Memory, prepared: tuple[Memory, ...]
    ) -> None:
        row_bytes = self.blocks * self.values.record_bytes
        rows = k.buffer(self.values_slot, U8).at(place.row * row_bytes)
        panel = k.buffer(self.panels_slot, U8).at(place.panel * self.panel_bytes)
        function = k.buffer(self.functions_slot, I64).load(place.height - 1)
        k.call(function, rows, panel, self.blocks, out)
