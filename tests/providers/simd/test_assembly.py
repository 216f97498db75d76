"""Reads the code for every instruction set, whichever this machine has."""

import re
from dataclasses import replace

import pytest

from mortise.providers.simd.kernels.tile import choose_tile, tile_function
from mortise.providers.simd.native import jit
from mortise.providers.simd.native.target import BASELINES

MULTIPLY = {
    "avx512": r"vfmadd\d+ps\s.*%zmm",
    "avx2": r"vfmadd\d+ps\s.*%ymm",
    "sse": r"mulps\s.*%xmm",
    "neon": r"fmla\s+v\d+\.4s",
}
VECTOR_ON_STACK = r"mm\d+.*\(%rsp\)|\(%rsp\).*mm\d+|\b[qsd]\d+, .*\[sp"


def inner_loops(assembly, isa):
    """Their bodies: the stretches between labels and branches that multiply."""
    blocks = re.split(r"\.?LBB\w+", assembly)
    return [block for block in blocks if re.search(MULTIPLY[isa], block)]


@pytest.mark.parametrize("isa", BASELINES)
def test_inner_loops_multiply_whole_vectors_and_spill_none(isa):
    target = BASELINES[isa]
    tiles = {choose_tile(target, columns) for columns in range(1, 200)}
    for tile in tiles | {replace(tile, indirect=True) for tile in tiles}:
        loops = inner_loops(jit.assembly(tile_function(target, tile, tile.rows)), isa)
        counts = sorted(len(re.findall(MULTIPLY[isa], loop)) for loop in loops)
        assert counts[-2:] == [tile.rows * tile.vectors * steps for steps in (1, 4)], tile
        assert not any(re.search(VECTOR_ON_STACK, loop) for loop in loops), tile
