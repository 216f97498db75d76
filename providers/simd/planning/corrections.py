"""Makes constant weights safe for an instruction that saturates, such as `pmaddubsw`.

It saturates where two neighbouring weights of one sign add up to more than 128, which trained
weights rarely do. The second of each such pair is taken out, and is multiplied afterwards as a
*correction*: one more step of the sum, for one vector of columns.

The table of corrections is int32. It begins with `vectors + 1` entries for each panel, which say
where each vector's corrections begin and where the last end, counted from the first of these
entries. A correction is a vector of words, followed by the number of its step.
"""

import math

import numpy as np

from mortise.compiler.dtypes import I8, I16, I32, Array
from mortise.compiler.ir.interpreter import interpret
from mortise.compiler.problems.k_groups import constant_in_words
from mortise.compiler.schedule.constants import constant_key
from mortise.compiler.schedule.layout import PreparedBuffer
from mortise.compiler.schedule.steps import Step
from mortise.providers.simd.microkernels.interface import MicroKernel
from mortise.providers.simd.planning.packing import PackedB, as_panels
from mortise.providers.simd.planning.plan import SimdPlan

_LARGEST_PAIR = 128
"""255 times this fits in 16 bits."""
_MOST_CORRECTIONS = 0.5
"""For each step. With more, widening all bytes is faster."""


def pack_saturation_safe(
    plan: SimdPlan, matrix: Step, batch_rank: int, micro: MicroKernel
) -> PackedB | None:
    """None unless the matrix is constant and needs few corrections."""

    def make() -> PackedB | None:
        words = constant_in_words(interpret([matrix.output])[0], I8)
        words = words.reshape(math.prod(words.shape[:batch_rank]), -1, words.shape[-1])
        pairs = words.view(I8).reshape(*words.shape, 2, 2)
        saturates = abs(pairs[..., 0].astype(I16) + pairs[..., 1]) > _LARGEST_PAIR
        taken = np.zeros_like(pairs)
        taken[..., 1] = pairs[..., 1] * saturates
        removed = taken.reshape(*words.shape[:-1], -1).view(words.dtype)
        if (table := _table_of(removed, micro)) is None:
            return None
        return PackedB(*map(PreparedBuffer, (as_panels(plan, words ^ removed, 1, micro.nr), table)))

    constant = constant_key(matrix)
    return constant and constant[0].derived(("corrected", constant[1], batch_rank, micro), make)


def _table_of(removed: Array, micro: MicroKernel) -> Array | None:
    batch, steps, columns = removed.shape
    padded = np.pad(removed.view(I32), [(0, 0), (0, 0), (0, -columns % micro.nr)])
    vectors = padded.reshape(batch, steps, -1, micro.lanes).swapaxes(1, 2)
    needed: Array = np.asarray(vectors.any(-1))
    if needed.mean() > _MOST_CORRECTIONS:
        return None
    records = np.column_stack([vectors[needed], np.nonzero(needed)[2]])
    counts = np.pad(needed.sum(-1).reshape(-1, micro.vectors), [(0, 0), (1, 0)])
    starts = counts.size + counts.cumsum().reshape(counts.shape) * (micro.lanes + 1)
    panel_entries = np.arange(0, counts.size, micro.vectors + 1)[:, None]
    return np.append(starts - panel_entries, records).astype(I32)
