"""Depthwise convolution of bytes over NHWC memory: lanes are channels.

A lane's word holds one column of the window, a byte from each of up to four *lines* of the input.
So a 3x3 window takes three dot products, and as it slides along a row of the output, each column
is put together once and then stays in a register.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_

import numpy as np

from mortise.compiler.dtypes import I32, U8, U64
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.kernel.builder import Int, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.problems.k_groups import WORD
from mortise.compiler.sizes.evaluation import estimate
from mortise.providers.simd.kernels.depthwise import DepthwiseConv
from mortise.providers.simd.kernels.requantisation import simplified_epilogue
from mortise.providers.simd.kernels.task import TaskBuilder
from mortise.providers.simd.microkernels.dot_instruction import EACH_BYTE
from mortise.providers.simd.microkernels.instructions import best_instruction


@dataclass(frozen=True)
class QuantisedDepthwiseConv(DepthwiseConv):
    """Its weights are words: `[channel // lanes, tap, line // 4, lanes]`."""

    def emit(self, k: TaskBuilder) -> None:
        loops = self.loops
        taps = np.ndindex(*(estimate(tap.extent) for tap in loops.taps[:-1]))
        lines = [loops.input_row(tap, clamped=True) for tap in taps]
        groups = [lines[first : first + WORD] for first in range(0, len(lines), WORD)]
        with k.loop(k.first, k.last) as unit:
            row = Emitter(k).at(k.position(unit, loops.rows))
            words = [
                (_word([row.value(exists).cast(I32) * 0xFF for exists, _ in x]), [e for _, e in x])
                for x in groups
            ]
            slide = partial(self._slide, k, words)
            k.each_vector(row, loops.channel, 0, k.size(loops.channel.extent), slide, unroll=False)

    def _slide(
        self, k: TaskBuilder, words: list[tuple[Value, list[Expr]]], at: Emitter, channel: Int
    ) -> None:
        """One vector of channels, along a row.

        Each of the `words` is a mask of the lines that are not padding, and the lines' elements.
        """
        loops, window, lanes = self.loops, self.loops.windows[-1], k.lanes
        dot = best_instruction(k.target, U8)
        reach = estimate(window.reach)
        across = loops.sources[-1]
        taps = list(np.ndindex(estimate(window.length), len(words)))
        memory = k.buffer(self.weights_slot, I32).at(channel * len(taps))
        weights = [dot.prepare_b(memory.load(n * lanes, lanes)) for n in range(len(taps))]
        initial = dot.initial_sums(lanes, weights)
        padding = (at.value(loops.padding).cast(I32) * EACH_BYTE).splat(lanes)
        columns = [[k.variable(padding) for _ in words] for _ in range(reach)]

        def fetch(pixel: Int, distance: int) -> None:
            source = k.value(pixel * window.stride + distance - k.size(window.before))
            with k.when(source.bitcast(U64) < k.value(k.size(across.extent)).bitcast(U64)):
                place = at.at({across: source})
                for column, (mask, lines) in zip(columns[distance], words, strict=True):
                    word = _interleaved(k, [place.value(x).splat(lanes) for x in lines])
                    column.value = (word & mask) | (padding & ~mask)
            with k.otherwise():
                for column in columns[distance]:
                    column.value = padding

        shared = max(reach - window.stride, 0)
        for distance in range(shared):
            fetch(0, distance)
        body = simplified_epilogue(loops.body)
        if loops.pixel.extent != 1:
            at.hoist(body, [loops.pixel])
        with k.loop(0, k.size(loops.pixel.extent)) as pixel:
            for distance in range(shared, reach):
                fetch(pixel, distance)
            total = initial
            for (tap, word), b in zip(taps, weights, strict=True):
                a = dot.prepare_a(columns[tap * window.dilation][word].value)
                total = dot.accumulate(total, a, b)
            at.at({loops.pixel: pixel}).given(0, total).assign(loops.target, body)
            for distance in range(shared):
                for old, new in zip(*columns[distance :: window.stride][:2], strict=True):
                    old.value = new.value


def _word(values: Sequence[Value]) -> Value:
    return reduce(or_, (x.cast(I32) << (8 * number) for number, x in enumerate(values)))


def _interleaved(k: TaskBuilder, lines: Sequence[Value]) -> Value:
    """Words of a byte from each vector. Their other bytes hold anything."""
    if "avx512vbmi" not in k.target.features or len(lines) == 1:
        return _word(lines)
    lanes = lines[0].lanes
    a, b, c, d = (*lines, *lines)[:WORD]
    low, high = a.shuffle(range(2 * lanes), b), c.shuffle(range(2 * lanes), d)
    picks = [min(n, len(lines) - 1) * lanes + lane for lane in range(lanes) for n in range(WORD)]
    return low.shuffle(picks, high).reinterpret(I32)
