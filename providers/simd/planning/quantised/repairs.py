"""Lets x86 cores without VNNI multiply constant weights with `pmaddubsw`, and stay exact.

That instruction saturates where two neighbouring weights of one sign add up to more than 128.
Trained weights rarely do. From each such pair the second is taken out, and multiplied afterwards
by a *repair*: one more step of the sum, for one vector of columns.
"""

from typing import NamedTuple

import numpy as np

from mortise.compiler.dtypes import I8, I16, I32, Array
from mortise.compiler.ir.interpreter import interpret
from mortise.compiler.schedule.constants import constant_key
from mortise.compiler.schedule.layout import Buffer, PreparedBuffer
from mortise.compiler.schedule.steps import Step
from mortise.providers.simd.kernels.quantised.product import Tile
from mortise.providers.simd.planning.packing import as_panels
from mortise.providers.simd.planning.plan import SimdPlan

_LARGEST_PAIR = 128
"""255 times this fits in 16 bits."""
_MOST_REPAIRS = 0.5
"""For each step. With more, widening all bytes is faster."""


class Tamed(NamedTuple):
    panels: Buffer
    repairs: Buffer
    """Where each vector's repairs begin in this buffer, and the last end; then the repairs. One is
    a vector of words, followed by the number of its step."""


def tamed(plan: SimdPlan, matrix: Step, batch_rank: int, tile: Tile) -> Tamed | None:
    """For a constant matrix of words that needs few repairs."""
    constant = constant_key(matrix)
    if constant is None:
        return None

    def make() -> Tamed | None:
        words = np.ascontiguousarray(interpret([matrix.output])[0])
        words = words.reshape(int(np.prod(words.shape[:batch_rank])), -1, words.shape[-1])
        pairs = words.view(I8).reshape(*words.shape, 2, 2)
        wild = abs(pairs[..., 0].astype(I16) + pairs[..., 1]) > _LARGEST_PAIR
        taken = np.zeros_like(pairs)
        taken[..., 1] = pairs[..., 1] * wild
        removed = taken.reshape(*words.shape[:-1], -1).view(words.dtype)
        repairs = _repairs(removed, tile)
        if repairs is None:
            return None
        return Tamed(
            *map(PreparedBuffer, (as_panels(plan, words ^ removed, 1, tile.width), repairs))
        )

    return constant[0].derived(("tamed", constant[1], batch_rank, tile), make)


def _repairs(removed: Array, tile: Tile) -> Array | None:
    batch, steps, columns = removed.shape
    padded = np.pad(removed.view(I32), [(0, 0), (0, 0), (0, -columns % tile.width)])
    vectors = padded.reshape(batch, steps, -1, tile.lanes).swapaxes(1, 2)
    needed: Array = np.asarray(vectors.any(-1))
    if needed.mean() > _MOST_REPAIRS:
        return None
    records = np.column_stack([vectors[needed], np.nonzero(needed)[2]])
    counts = np.append(0, needed.sum(-1))
    starts = len(counts) + counts.cumsum() * (tile.lanes + 1)
    return np.append(starts, records).astype(I32)
