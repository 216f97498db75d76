"""Whatever implements the interfaces of instructions and micro-kernels works under the driver."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mortise.compiler.dtypes import BF16, F32, I8, I32, U8, U32
from mortise.providers.simd.microkernels.dot_instruction import DotInstruction, MatrixInstruction
from mortise.providers.simd.microkernels.instructions import (
    INSTRUCTIONS,
    MATRIX_INSTRUCTIONS,
    PACKED_KERNELS,
)
from mortise.providers.simd.microkernels.packed import PackedMicroKernel
from mortise.providers.simd.native.caches import Caches
from mortise.providers.simd.native.target import choose_target, host_targets
from mortise.providers.simd.planning import gemm
from tests.harness import SIMD, open_session, run_each, seeded, text_model
from tests.harness.error_bounds import assert_accurate, exact
from tests.providers.simd.expected import convolution, direct_convolution

ROWS = (1, 2, 5, 23)


def documented(name):
    text = (Path(__file__).parents[3] / "CONTRIBUTING.md").read_text("utf-8")
    (sample,) = (x for x in re.findall(r"```python\n(.*?)```", text, re.S) if f"class {name}" in x)
    exec(sample, scope := {"__name__": __name__})
    return scope[name]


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


class Quadruples(PackedMicroKernel):
    """Covers four bytes in a step, as the matrix instructions for int8 do."""

    name = "quadruples"
    a_type, sum_type, k_group = U8, I32, 4

    @classmethod
    def for_target(cls, target):
        return cls(target, mr=3, vectors=1, lanes=target.lanes)

    def emit(self, k, given, rows):
        a, b, nr = k.memory(given.a_rows.load(0), U8), given.b.viewed(I8), self.nr
        for row in range(rows):
            total = k.variable(k.value(0, I32, nr))
            with k.loop(0, given.steps) as step:
                columns = b.load(step * 4 * nr, 4 * nr).cast(I32)
                for n in range(4):
                    term = a.load((step * self.mr + row) * 4 + n).cast(I32)
                    total.value += term * columns.shuffle(range(n, 4 * nr, 4))
            given.c.store(row * given.c_pitch, total.value)


EXAMPLES = documented("WideningMultiply")(), PortableBfloat16(), documented("Pairs"), Quadruples
KERNELS = [*INSTRUCTIONS, *MATRIX_INSTRUCTIONS, *PACKED_KERNELS, *EXAMPLES]


def runnable(*a_types):
    """Each kernel with each of this CPU's instruction sets that has it, or a skip if none has."""
    for kernel in (x for x in KERNELS if x.a_type in a_types):
        runs_on = kernel.runs_on if isinstance(kernel, DotInstruction) else kernel.for_target
        isas = [isa for isa, target in host_targets().items() if runs_on(target)]
        yield from (pytest.param(kernel, isa, id=f"{kernel.name}-{isa}") for isa in isas)
        if not isas:
            skip = pytest.mark.skip(reason=f"this CPU cannot run {kernel.name}")
            yield pytest.param(kernel, None, id=kernel.name, marks=skip)


def prefer(kernel, isa, monkeypatch):
    """The planner chooses this kernel, and takes bfloat16 dot products to be fast."""
    is_dot, is_matrix = (isinstance(kernel, x) for x in (DotInstruction, MatrixInstruction))
    dots = [kernel] * (is_dot and not is_matrix) + INSTRUCTIONS + [PortableBfloat16()]
    monkeypatch.setattr("mortise.providers.simd.microkernels.instructions.INSTRUCTIONS", dots)
    monkeypatch.setattr(gemm, "PACKED_KERNELS", [] if is_dot else [kernel])
    target = replace(choose_target(isa), has_fast_bfloat16=True, has_fast_matrices=is_matrix)
    monkeypatch.setitem(host_targets(), isa, target)


def depth_for(kernel, depth):
    """A matrix instruction is chosen only for sums that fill its words."""
    return -(-depth // 8) * 8 if isinstance(kernel, MatrixInstruction) else depth


def multiplied_with(plans):
    micros = (kernel.micro for plan in plans for kernel in plan if hasattr(kernel, "micro"))
    return {getattr(micro, "dot", type(micro)) for micro in micros}


def test_every_kernel_has_a_type_that_products_have():
    others = [kernel.name for kernel in KERNELS if kernel.a_type not in (U8, BF16, F32)]
    assert others == ["smmla"]  # It serves weight-only products, which test_arm.py runs.


@pytest.mark.parametrize(("kernel", "isa"), list(runnable(U8)))
def test_a_kernel_for_bytes_gives_exact_sums(kernel, isa, plans, monkeypatch):
    prefer(kernel, isa, monkeypatch)
    random, k, c = np.random.default_rng(0), depth_for(kernel, 70), depth_for(kernel, 7)
    w, filters = (random.integers(-64, 64, shape, I8) for shape in ((2, k, 37), (9, c, 3, 3)))
    w[0, :2, 0], w[1, 2:4, 1] = 127, -128
    graph = f"""(uint8[2,m,{k}] x, uint8[1,{c},m,5] image) => (y, z) {{
        y = MatMulInteger(x, w)  z = ConvInteger<pads=[1,1,1,1]>(image, filters, zero) }}"""
    shapes = [{"x": (2, m, k), "image": (1, c, m, 5)} for m in ROWS]
    runs = [{name: random.integers(0, 256, x, U8) for name, x in run.items()} for run in shapes]
    model = text_model(graph, w=w, filters=filters, zero=np.uint8(9))
    results = run_each((SIMD, {"isa": isa}), model, *runs)
    assert multiplied_with(plans) == {kernel}
    for feeds, (y, z) in zip(runs, results, strict=True):
        np.testing.assert_array_equal(y, feeds["x"].astype(int) @ w)
        np.testing.assert_array_equal(z, convolution(feeds["image"] - 9.0, filters, pads=[1] * 4))


@pytest.mark.parametrize(("kernel", "isa"), list(runnable(F32, BF16)))
def test_a_kernel_for_floats_sums_in_float32(kernel, isa, plans, monkeypatch):
    prefer(kernel, isa, monkeypatch)
    k = depth_for(kernel, 302)
    w, runs = seeded(k, 37), [{"x": seeded(m, k)} for m in ROWS]
    options = {"isa": isa, "precision": "bf16" if kernel.a_type == BF16 else "fp32"}
    model = text_model(f"(float[m,{k}] x) => (y) {{ y = MatMul(x, w) }}", w=w)
    results = run_each((SIMD, options), model, *runs)
    assert multiplied_with(plans) == {kernel}
    for feeds, (y,) in zip(runs, results, strict=True):
        a, b = (x.astype(kernel.a_type).astype(float) for x in (feeds["x"], w))
        assert_accurate(y, exact(a) @ b, l2=5e-6)


@pytest.mark.parametrize(("kernel", "isa"), list(runnable(BF16)))
@pytest.mark.parametrize("groups", [1, 2])
def test_bfloat16_serves_windows_that_gain_little_from_winograd(
    kernel, isa, groups, plans, monkeypatch
):
    prefer(kernel, isa, monkeypatch)
    geometry = {"pads": [1, 2, 0, 1], "strides": [2, 3], "dilations": [2, 1], "group": groups}
    listed = ", ".join(f"{name}={value}" for name, value in geometry.items())
    graph = f"(float[n,{12 * groups},h,w] x) => (y) {{ y = Conv<{listed}>(x, filters) }}"
    filters = seeded(19 * groups, 12, 3, 2)
    runs = [{"x": seeded(n, 12 * groups, h, w)} for n, h, w in ((2, 11, 9), (1, 5, 30))]
    options = {"isa": isa, "precision": "bf16"}
    results = run_each((SIMD, options), text_model(graph, filters=filters), *runs)
    assert multiplied_with(plans) == {kernel}
    for feeds, (y,) in zip(runs, results, strict=True):
        x, rounded = (a.astype(BF16).astype(float) for a in (feeds["x"], filters))
        np.testing.assert_allclose(y, convolution(x, rounded, **geometry), atol=2e-5)


@pytest.mark.parametrize(("winograd", "expected"), [("auto", F32), ("off", BF16)])
def test_winograd_keeps_float32_where_it_gains_more(winograd, expected, plans, monkeypatch):
    prefer(PortableBfloat16(), choose_target(None).isa, monkeypatch)
    graph = "(float[1,64,48,48] x) => (y) { y = Conv<pads=[1,1,1,1]>(x, filters) }"
    request = SIMD, {"precision": "bf16", "winograd": winograd}
    run_each(request, text_model(graph, filters=seeded(64, 64, 3, 3)), {"x": seeded(1, 64, 48, 48)})
    assert {dot.a_type for dot in multiplied_with(plans)} == {expected}


@pytest.mark.parametrize(("kernel", "isa"), list(runnable(F32)))
def test_a_kernel_takes_batches_windows_and_fed_operands(kernel, isa, plans, monkeypatch):
    prefer(kernel, isa, monkeypatch)
    graph = """(float[3,m,k] a, float[3,k,n] b, float[2,6,m,9] image) => (y, z) {
        y = MatMul(a, b)  z = Conv<group=2, strides=[1,2]>(image, filters) }"""
    filters = seeded(40, 3, 3, 3)
    feeds = {"a": seeded(3, 11, 63), "b": seeded(3, 63, 21), "image": seeded(2, 6, 11, 9)}
    ((y, z),) = run_each((SIMD, {"isa": isa}), text_model(graph, filters=filters), feeds)
    assert multiplied_with(plans) == {kernel}
    assert_accurate(y, exact(feeds["a"]) @ feeds["b"], l2=1e-6)
    wanted = direct_convolution(feeds["image"], filters, group=2, strides=[1, 2])
    assert_accurate(z, wanted, l2=1e-6)


class Misspelt(PortableBfloat16):
    a_type = b_type = F32

    def accumulate(self, sums, a, b):
        return sums.kernel.intrinsic("llvm.no.such.thing", F32, sums.lanes, sums)


def test_a_kernel_that_cannot_be_compiled_is_reported(monkeypatch):
    prefer(Misspelt(), choose_target(None).isa, monkeypatch)
    model = text_model("(float[3,8] x) => (y) { y = MatMul(x, w) }", w=seeded(8, 8))
    with pytest.raises(ValueError, match=r"LLVM has no intrinsic named llvm\.no\.such\.thing"):
        open_session(SIMD, model).run(None, {"x": seeded(3, 8)})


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
