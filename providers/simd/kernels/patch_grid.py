"""Where a convolution's patches lie in its input and output, and how they lie in scratch."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from mortise.compiler.dtypes import BOOL
from mortise.compiler.ir.anchors import Window
from mortise.compiler.kernel.builder import Int, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div
from mortise.providers.simd.kernels.loops import split
from mortise.providers.simd.kernels.task import TaskBuilder
from mortise.providers.simd.kernels.toom_cook import Transform


@dataclass(frozen=True)
class PatchAxis:
    window: Window
    transform: Transform
    output: Index
    source: Index

    @property
    def length(self) -> int:
        assert isinstance(self.window.length, int)
        return self.window.length

    @property
    def pieces(self) -> int:
        return math.ceil(self.length / self.transform.taps)

    @property
    def _interleaved(self) -> int:
        """A dilated filter's patch takes every n-th output, so n patches interleave."""
        return self.window.dilation if self.transform.outputs > 1 else 1

    @property
    def patches(self) -> Size:
        spacing = self._interleaved
        return ceil_div(self.output.extent, self.transform.outputs * spacing) * spacing

    def first_output(self, patch: Int) -> Int:
        spacing = self._interleaved
        return patch + patch // spacing * (spacing * (self.transform.outputs - 1))


Corner = dict[PatchAxis, Int]
"""The first position of a patch along each axis."""


def patch_pitches(axes: Sequence[PatchAxis], channels: int, lanes: int) -> tuple[int, int]:
    """The elements from one point of a gathered patch to the next, and from patch to patch."""
    # Whole vectors are stored, so the last of a ragged piece runs over.
    depth = math.prod(axis.pieces for axis in axes) * channels + -channels % lanes
    point_pitch = -(-depth // lanes) * lanes
    # Rows a power of two apart would share cache sets.
    return point_pitch, math.prod(axis.transform.points for axis in axes) * point_pitch | lanes


class PatchGrid:
    """A patch is gathered as `[point, piece, channel]`. *Steps* number its points or its outputs
    along each transformed axis."""

    def __init__(
        self, k: TaskBuilder, batch: Index, axes: Sequence[PatchAxis], channels: int
    ) -> None:
        self.k, self.batch, self.axes, self.channels = k, batch, axes, channels
        self.transformed = [axis for axis in axes if axis.transform.points > 1]
        self.points = math.prod(axis.transform.points for axis in axes)
        self.pieces = math.prod(axis.pieces for axis in axes)
        self.taps = math.prod(axis.length for axis in axes)
        self.point_pitch, self.pitch = patch_pitches(axes, channels, k.lanes)

    def corner(self, at: Emitter, patch: Value) -> tuple[Emitter, Corner]:
        """The emitter for the patch's image, and its first output."""
        corner = {}
        rest = patch
        for axis in reversed(self.axes):
            rest, number = split(rest, self.k.size(axis.patches))
            corner[axis] = axis.first_output(number)
        return at.at({self.batch: rest}), corner

    def moved(self, corner: Corner, steps: Sequence[Int]) -> dict[PatchAxis, Value]:
        moves = dict(zip(self.transformed, steps, strict=True))
        return {
            axis: self.k.value(corner[axis] + moves.get(axis, 0) * axis.window.dilation)
            for axis in self.axes
        }

    def point(self, steps: Sequence[Int]) -> Int:
        point: Int = 0
        for axis, step in zip(self.transformed, steps, strict=True):
            point = point * axis.transform.points + step
        return point

    @contextmanager
    def each_piece(self, corner: Corner) -> Iterator[tuple[Int, Corner, Value]]:
        """The piece's number, its first input, and whether it has all of a transform's taps."""
        k = self.k
        number: Int = 0
        sources, is_whole = {}, k.value(True, BOOL)
        with k.loops([axis.pieces for axis in self.axes]) as pieces:
            for axis, piece in zip(self.axes, pieces, strict=True):
                number = number * axis.pieces + piece
                window, tap = axis.window, piece * axis.transform.taps
                start = corner[axis] * window.stride - k.size(window.before)
                sources[axis] = start + tap * window.dilation
                is_whole &= k.value(tap) <= axis.length - axis.transform.taps
            yield number, sources, is_whole

    @contextmanager
    def each_tap(self) -> Iterator[tuple[Int, Int]]:
        """The tap's number in the window, and where its channels lie in an untransformed patch,
        counted from the point that has its output's steps."""
        k = self.k
        number: Int = 0
        piece: Int = 0
        steps = []
        with k.loops([axis.length for axis in self.axes]) as taps:
            for axis, tap in zip(self.axes, taps, strict=True):
                own, step = split(k.value(tap), axis.transform.taps)
                number, piece = number * axis.length + tap, piece * axis.pieces + own
                steps += [step] * (axis in self.transformed)
            yield number, self.point(steps) * self.point_pitch + piece * self.channels

    @contextmanager
    def input_at(self, at: Emitter, sources: Corner, steps: Sequence[Int]) -> Iterator[Emitter]:
        """A block for one point of a piece, which is skipped if the point is padding."""
        place = {axis.source: n for axis, n in self.moved(sources, steps).items()}
        with self.k.when(self._inside(place)):
            yield at.at(place)

    @contextmanager
    def output_at(self, at: Emitter, corner: Corner, steps: Sequence[Int]) -> Iterator[Emitter]:
        """A block for one output of a patch, which is skipped if it lies past the edge."""
        place = {axis.output: n for axis, n in self.moved(corner, steps).items()}
        with self.k.when(self._inside({a.output: place[a.output] for a in self.transformed})):
            yield at.at(place)

    def _inside(self, place: dict[Index, Value]) -> Value:
        inside = self.k.value(True, BOOL)
        for index, position in place.items():
            inside &= (position >= 0) & (position < self.k.size(index.extent))
        return inside
