"""Whatever implements the interfaces of instructions and micro-kernels works under the driver."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from mortise.compiler.dtypes import BF16, F32, U8, U32
from mortise.providers.simd.microkernels.broadcast import BroadcastMicroKernel
from mortise.providers.simd.microkernels.dot_instruction import DotInstruction
from mortise.providers.simd.microkernels.instructions import INSTRUCTIONS
from mortise.providers.simd.native.caches import Caches
from mortise.providers.simd.native.target import choose_target, host_targets
from mortise.providers.simd.planning import gemm
from tests.harness import SIMD, run_each, seeded, text_model
from tests.harness.error_bounds import assert_accurate, exact
from tests.providers.simd.expected import convolution, direct_convolution, names

ROWS = (1, 2, 5, 23)


def documented_instruction():
    text = (Path(__file__).parents[3] / "CONTRIBUTING.md").read_text("utf-8")
    (sample,) = (x for x in re.findall(r"```python\n(.*?)```", text, re.S) if "DotInstruction" in x)
    exec(sample, scope := {"__name__": __name__})
    return scope["WideningMultiply"]()


class PortableBfloat16(DotInstruction):
    """Lets every CPU test the paths that bfloat16 dot products take."""

    name = "portable-bf16"
    a_type = b_type = BF16
    sum_type = F32
    operand_registers = 2

    @staticmethod
    def runs_on(target):
        return True

    def prepare_a(self, words):
        bits = words.bitcast(U32)
        return (bits << 16).bitcast(F32), (bits & 0xFFFF0000).bitcast(F32)

    prepare_b = prepare_a

    def accumulate(self, sums, a, b):
        return sums + a[0] * b[0] + a[1] * b[1]


def runnable(*a_types):
    """Each instruction with each of this CPU's instruction sets that has it."""
    return [
        pytest.param(dot, isa, id=f"{dot.name}-{isa}")
        for dot in [*INSTRUCTIONS, documented_instruction(), PortableBfloat16()]
        for isa, target in host_targets().items()
        if dot.a_type in a_types and dot.runs_on(target)
    ]


@pytest.fixture
def preferred(dot, isa, monkeypatch):
    """The planner chooses this instruction, and takes bfloat16 dot products to be fast."""
    listed = "mortise.providers.simd.microkernels.instructions.INSTRUCTIONS"
    monkeypatch.setattr(listed, [dot, *INSTRUCTIONS])
    monkeypatch.setitem(host_targets(), isa, replace(choose_target(isa), has_fast_bfloat16=True))


def instructions_in(plans):
    return {kernel.micro.dot for plan in plans for kernel in plan if hasattr(kernel, "micro")}


@pytest.mark.parametrize(("dot", "isa"), runnable(U8))
def test_an_instruction_for_bytes_gives_exact_sums(dot, isa, preferred, plans):
    random = np.random.default_rng(0)
    w, filters = (random.integers(-64, 64, shape, np.int8) for shape in ((70, 37), (9, 8, 3, 3)))
    w[:2, 0], w[2:4, 1] = 127, -128
    graph = """(uint8[m,70] x, uint8[1,8,m,5] image) => (y, z) {
        y = MatMulInteger(x, w)  z = ConvInteger<pads=[1,1,1,1]>(image, filters) }"""
    runs = [
        {
            "x": random.integers(0, 256, (m, 70), U8),
            "image": random.integers(0, 256, (1, 8, m, 5), U8),
        }
        for m in ROWS
    ]
    results = run_each((SIMD, {"isa": isa}), text_model(graph, w=w, filters=filters), *runs)
    assert instructions_in(plans) == {dot}
    for feeds, (y, z) in zip(runs, results, strict=True):
        np.testing.assert_array_equal(y, feeds["x"].astype(int) @ w)
        np.testing.assert_array_equal(z, convolution(feeds["image"], filters, pads=[1] * 4))


@pytest.mark.parametrize(("dot", "isa"), runnable(F32, BF16))
def test_an_instruction_for_floats_sums_in_float32(dot, isa, preferred, plans):
    w, runs = seeded(302, 37), [{"x": seeded(m, 302)} for m in ROWS]
    options = {"isa": isa, "precision": "bf16" if dot.a_type == BF16 else "fp32"}
    model = text_model("(float[m,302] x) => (y) { y = MatMul(x, w) }", w=w)
    results = run_each((SIMD, options), model, *runs)
    assert instructions_in(plans) == {dot}
    for feeds, (y,) in zip(runs, results, strict=True):
        a, b = (x.astype(dot.a_type).astype(float) for x in (feeds["x"], w))
        assert_accurate(y, exact(a) @ b, l2=5e-6)


@dataclass(frozen=True)
class PackedLeft(BroadcastMicroKernel):
    """Reads all rows of a step from one place, as a matrix instruction would."""

    name = "packed-left"
    can_accumulate = False

    def pack_a(self, k, elements, to):
        to.viewed(F32).store(0, elements.load(0))

    def emit(self, k, given, rows):
        tile, panel = k.memory(given.a_rows.load(0), F32), given.b.viewed(F32)
        for row in range(rows):
            for column in range(0, self.nr, self.lanes):
                total = k.variable(k.value(0, F32, self.lanes))
                with k.loop(0, given.steps) as step:
                    a = tile.load(step * self.mr + row).splat(self.lanes)
                    total.value += a * panel.load(step * self.nr + column, self.lanes)
                given.c.store(given.c_pitch * row + column, total.value)


def test_the_driver_packs_the_left_operand_for_a_micro_kernel_that_asks(plans, monkeypatch):
    monkeypatch.setattr(gemm, "BroadcastMicroKernel", PackedLeft)
    w, runs = seeded(70, 37), [{"x": seeded(m, 70)} for m in (*ROWS, 500)]
    model = text_model("(float[m,70] x) => (y) { a = Abs(x)  y = MatMul(a, w) }", w=w)
    for feeds, (y,) in zip(runs, run_each(SIMD, model, *runs), strict=True):
        assert_accurate(y, exact(abs(feeds["x"])) @ w, l2=1e-6)
    assert names(plans[0])[-2:] == ["PackA", "Gemm"]


@pytest.mark.parametrize("l2", [256 << 10, 1280 << 10, 2 << 20])
def test_blocks_that_follow_from_any_cache_size_cover_the_result(l2, monkeypatch):
    target = choose_target(None)
    monkeypatch.setitem(host_targets(), target.isa, replace(target, caches=Caches(l2)))
    w, filters = seeded(2100, 150), seeded(40, 48, 3, 3)
    graph = """(float[m,2100] x, float[1,48,h,50] image) => (y, z) {
        y = MatMul(x, w)  z = Conv<pads=[1,1,1,1]>(image, filters) }"""
    feeds = {"x": seeded(170, 2100), "image": seeded(1, 48, 61, 50)}
    model = text_model(graph, w=w, filters=filters)
    ((y, z),) = run_each((SIMD, {"winograd": "off"}), model, feeds)
    assert_accurate(y, exact(feeds["x"]) @ w, l2=1e-6)
    assert_accurate(z, direct_convolution(feeds["image"], filters, pads=[1] * 4), l2=1e-6)
