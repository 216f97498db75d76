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


def inner_loops(assembly):
    """The blocks that branch back to their own start."""
    blocks = re.split(r"(?m)^(\.?LBB\w+):", assembly)[1:]
    for label, text in zip(blocks[::2], blocks[1::2], strict=True):
        if back := re.search(rf"{re.escape(label)}\b", text):
            yield text[: back.start()]


@pytest.mark.parametrize("isa", BASELINES)
def test_inner_loops_multiply_whole_vectors_and_spill_none(isa):
    target = BASELINES[isa]
    tiles = {choose_tile(target, columns) for columns in range(1, 200)}
    for tile in tiles | {replace(tile, indirect=True) for tile in tiles}:
        loops = list(inner_loops(jit.assembly(tile_function(target, tile, tile.rows))))
        counts = sorted(len(re.findall(MULTIPLY[isa], loop)) for loop in loops)
        assert counts[-2:] == [tile.rows * tile.vectors * steps for steps in (1, 4)], tile
        assert not any(re.search(VECTOR_ON_STACK, loop) for loop in loops), tile
