"""Reads the code for every instruction set, whichever this machine has."""

import re
from dataclasses import replace

import pytest

from mortise.compiler.dtypes import BF16, U8
from mortise.providers.simd.microkernels.broadcast import BroadcastMicroKernel
from mortise.providers.simd.microkernels.instructions import instructions_for
from mortise.providers.simd.microkernels.matrix import MatrixMicroKernel
from mortise.providers.simd.native import jit
from mortise.providers.simd.native.target import BASELINES, NAMED_TARGETS

MULTIPLY = {
    "avx512": r"vfmadd\d+ps\s.*%zmm",
    "avx2": r"vfmadd\d+ps\s.*%ymm",
    "sse": r"mulps\s.*%xmm",
    "neon": r"fmla\s+v\d+\.4s",
}
VECTOR_ON_STACK = r"mm\d+.*\(%rsp\)|\(%rsp\).*mm\d+|\b[qsd]\d+, .*\[sp"


def inner_loops(assembly, multiply):
    """Their bodies: the stretches between labels and branches that multiply."""
    blocks = re.split(r"\.?LBB\w+", assembly)
    return [block for block in blocks if re.search(multiply, block)]


@pytest.mark.parametrize("isa", BASELINES)
def test_inner_loops_multiply_whole_vectors_and_spill_none(isa):
    target = BASELINES[isa]
    shapes = {BroadcastMicroKernel.for_columns(target, columns) for columns in range(1, 200)}
    for micro in shapes | {replace(micro, indirect=True) for micro in shapes}:
        loops = inner_loops(jit.assembly(micro.function(micro.mr)), MULTIPLY[isa])
        counts = sorted(len(re.findall(MULTIPLY[isa], loop)) for loop in loops)
        assert counts[-2:] == [micro.mr * micro.vectors * steps for steps in (1, 4)], micro.name
        assert not any(re.search(VECTOR_ON_STACK, loop) for loop in loops), micro.name


@pytest.mark.parametrize(
    ("isa", "feature", "a_type", "mnemonic"),
    [
        ("avx512", "avx512vnni", U8, r"vpdpbusd\s.*%zmm"),
        ("avx2", "avxvnni", U8, r"vpdpbusd\s.*%ymm"),
        ("avx512", "avx512bf16", BF16, r"vdpbf16ps\s.*%zmm"),
        ("neon", "dotprod", U8, r"sdot\s+v\d+\.4s"),
        ("neon", "bf16", BF16, r"bfdot\s+v\d+\.4s"),
    ],
)
def test_a_dot_product_instruction_compiles_where_the_cpu_has_it(isa, feature, a_type, mnemonic):
    target = replace(BASELINES[isa], features=BASELINES[isa].features | {feature})
    (dot,) = (x for x in instructions_for(target, a_type) if mnemonic.startswith(x.name))
    micro = BroadcastMicroKernel.for_columns(target, 256, dot)
    loops = inner_loops(jit.assembly(micro.function(micro.mr)), mnemonic)
    longest = max(loops, key=lambda loop: len(re.findall(mnemonic, loop)))
    assert len(re.findall(mnemonic, longest)) >= micro.mr * micro.vectors * micro.unroll
    assert not re.search(VECTOR_ON_STACK, longest)


@pytest.mark.parametrize(("a_type", "columns"), [(U8, 12), (U8, 48), (BF16, 64)])
def test_a_matrix_kernel_joins_each_pair_of_rows_once_and_moves_nothing_else(a_type, columns):
    micro = MatrixMicroKernel.for_matrix(NAMED_TARGETS["neon-i8mm"], a_type, 256, columns)
    loops = inner_loops(jit.assembly(micro.function(micro.mr)), micro.dot.name)
    longest = max(loops, key=lambda loop: loop.count(micro.dot.name))
    on_vectors = re.findall(r"^\t(\w+)\t(?:\{ )?v\d", longest, re.M)
    pairs = micro.unroll * micro.mr // 2
    assert on_vectors.count(micro.dot.name) == pairs * micro.nr // 2
    assert len(on_vectors) == pairs * (micro.nr // 2 + 1)
    assert not re.search(VECTOR_ON_STACK, longest)
