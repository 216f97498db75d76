"""How a tiled product's operands pass from global memory, through registers, to local memory.

A panel is filled from any expression, which is how prologues, padding and im2col are fused.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import product
from typing import NamedTuple

from mortise.compiler.dtypes import working_type
from mortise.compiler.ir.scalar import Expr, Result, walk
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.routines.work_group import unravel
from mortise.compiler.sizes.symbolic import Index, Size, all_atoms, has_lookups
from mortise.providers.opencl.kernels.configs import panel_size
from mortise.providers.opencl.kernels.group import (
    LANES,
    WorkGroupBuilder,
    has_vectors,
    lane,
    reads_of,
    step_along,
)

_RUN_BYTES = 64
"""Neighbouring work-items fetch at least this much in one piece, where the operand allows it."""


class Operand(NamedTuple):
    """One side of a product: its element at a position `across` the tile and `deep` in the sum."""

    element: Expr
    across: Index
    deep: Index

    @property
    def by_depth(self) -> bool:
        """Whether its memory runs along the sum."""
        reads = reads_of(self.element)
        return bool(reads) and step_along(reads[0], self.deep) < step_along(reads[0], self.across)

    @property
    def lanes(self) -> int:
        """How many elements one load can bring, along the way that its memory runs."""
        along = self.deep if self.by_depth else self.across
        return LANES if has_vectors(reads_of(self.element), along) else 1

    def emitter_at(self, emitter: Emitter, position: Int, lanes: int, tile: int) -> Emitter:
        """For a position across a tile of this width. Past the end, it repeats the last."""
        k, extent = emitter.k, self.across.extent
        at = position if extent % tile == 0 else k.min(position, k.size(extent - lanes))
        own = emitter.vector(self.across, at, lanes) if lanes > 1 else emitter.at({self.across: at})
        self._compute_early(own)
        return own

    def _compute_early(self, at: Emitter) -> None:
        """What is known so far of the offsets, and of the test for padding. Compilers do not
        move a division out of a branch."""
        known = {*at.indices}
        for expr in walk(self.element):
            for size in expr.sizes * (not isinstance(expr, Result)):
                for atom in all_atoms(size):
                    if atom.indices and atom.indices <= known and not has_lookups(atom):
                        at.size(atom)
        if self.element.operation == "when" and not reads_of(test := self.element.operands[0]):
            at.hoist(test, test.indices - known)

    def load(self, emitter: Emitter, deep: Int, lanes: int) -> Value:
        self._compute_early(emitter)
        if self.by_depth and lanes > 1:
            return emitter.vector(self.deep, deep, lanes).value(self.element).splat(lanes)
        return emitter.at({self.deep: deep}).value(self.element).splat(lanes)


class LocalMatrix(NamedTuple):
    """A matrix in local memory, with one line for each step of the sum.

    A gap after every four lines spreads a column over the banks. Work-items that transpose their
    vectors into it, and so write four lines apart, then have no conflicts.
    """

    memory: Memory
    width: int
    gap: int = 2 * LANES

    def line(self, block: Int, within: Int) -> Memory:
        """The line `4 * block + within`."""
        return self.memory.at(block * (LANES * self.width + self.gap) + within * self.width)

    def after(self, chunk: Int, depth: int) -> "LocalMatrix":
        """The same from the n-th chunk on. A chunk of fewer than four lines has to be the first."""
        return self._replace(memory=self.line(chunk * (depth // LANES), 0))


class Panel:
    """A `depth` by `width` window of an operand, which some work-items fetch and share."""

    def __init__(
        self,
        k: WorkGroupBuilder,
        operand: Operand,
        shape: tuple[int, int],
        memory: Memory | None = None,
        crew: tuple[Int, int] | None = None,
    ) -> None:
        """`crew` is a work-item's number among those that share, and their count."""
        self.k, self.operand, (self.depth, self.width) = k, operand, shape
        self._member, size = crew or (k.local_id, k.group_size)
        dtype = working_type(operand.element.dtype)
        self.shared = LocalMatrix(memory or k.local(dtype, panel_size(*shape)), self.width)

        # Neighbouring work-items go whichever way the operand lies in memory.
        self._by_depth = operand.by_depth
        slow, fast = shape[::-1] if self._by_depth else shape
        fills_crew = fast * slow >= LANES * size // 2 and fast >= LANES
        self._lanes = operand.lanes if fills_crew else 1
        vectors = fast // self._lanes
        # A work-item keeps to few lines, since each costs an address and a test for padding.
        run = _RUN_BYTES // (4 * self._lanes) if self._by_depth else 8
        side = min(vectors, size, max(size // slow, run))
        lines = min(slow, size // side)
        self._fetchers = side * lines if side * lines < size else None
        line, vector = unravel(self._member, (lines, side))
        start = line, vector * self._lanes
        places = list(product(range(0, slow, lines), range(0, fast, side * self._lanes)))
        self._start = start if self._by_depth else start[::-1]
        self._places = places if self._by_depth else [place[::-1] for place in places]
        """Where each of this work-item's vectors lies, from its start: across, and in depth."""
        self._staged = [k.variable(k.value(0, dtype, self._lanes)) for _ in places]
        self._emitters: list[Emitter] = []

    def _if_fetcher(self) -> AbstractContextManager[None]:
        return self.k.below(self._member, self._fetchers or 0, needed=self._fetchers is not None)

    def move(self, emitter: Emitter, first: Int) -> None:
        """Go to the window that begins at `first` across."""
        lanes = 1 if self._by_depth else self._lanes
        self._emitters = [
            self.operand.emitter_at(emitter, first + self._start[0] + across, lanes, self.width)
            for across, _ in self._places
        ]

    def fetch(self, indices: Mapping[Size, Int], first: Int, end: Int | None = None) -> None:
        """Start loading into registers, from `first` in depth. Past the end there are zeros.

        `end` has to be given if the window may begin beyond it.
        """
        k, extent = self.k, self.operand.deep.extent
        ragged = end is not None or extent % self.depth != 0
        with self._if_fetcher():
            for deep in dict.fromkeys(deep for _, deep in self._places):
                numbers = [n for n, place in enumerate(self._places) if place[1] == deep]
                for number in numbers if ragged else ():
                    self._staged[number].value = 0
                at = first + self._start[1] + deep
                with k.below(at, k.size(extent) if end is None else end, needed=ragged):
                    for number in numbers:
                        emitter = self._emitters[number].at(indices)
                        self._staged[number].value = self.operand.load(emitter, at, self._lanes)

    def share(self) -> None:
        (across, deep), is_turned = self._start, self._by_depth and self._lanes > 1
        block, within = (deep // LANES, 0) if is_turned else unravel(deep, (0, LANES))
        with self._if_fetcher():
            for (along, down), staged in zip(self._places, self._staged, strict=True):
                value = staged.value.cast(self.shared.memory.dtype)
                for number in range(LANES if is_turned else 1):
                    # `down` is a multiple of more than any start, so no block is overrun.
                    line = self.shared.line(block + down // LANES, within + down % LANES + number)
                    line.at(across).store(along, lane(value, number) if is_turned else value)


def pipelined_step(
    k: WorkGroupBuilder,
    panels: Sequence[Panel],
    is_last: Value,
    fetch_next: Callable[[], None],
    consume: Callable[[], None],
    fetch_after: Callable[[], None] = lambda: None,
    *,
    alternates: bool = False,
) -> None:
    """Share the chunk that has been fetched, and consume it while the next is loading.

    If each chunk `alternates` with the last in memory, it need not wait until that is consumed.
    """
    for panel in panels:
        panel.share()
    k.barrier()
    with k.when(is_last):
        fetch_after()
    with k.otherwise():
        fetch_next()
    consume()
    if not alternates:
        k.barrier()
