"""Holds the hot OpenCL kernels to what the vendors' compilers make of them."""

import pytest

from models.benchmark.gpu import report
from models.benchmark.gpu.assembly import MainLoop, Syntax, main_loop
from models.benchmark.gpu.compilers import TARGETS
from models.benchmark.gpu.report import Workload
from mortise.providers.opencl.tuning.heuristics import LARGE

HOTTEST = 0.1
"""The benchmark compiles cooler kernels too, which takes many minutes."""
SOME = [
    Workload("resnet50"),
    Workload("vit", 32),
    Workload("minilm-int8"),
    Workload("whisper-encoder"),
]

SPILLING = """
kernel __attribute__((reqd_work_group_size(256, 1, 1))) void hot(global float *x, int n) {
    float sums[600];
    #pragma unroll
    for (int i = 0; i < 600; i++) sums[i] = x[get_local_id(0) + i];
    for (int step = 0; step < n; step++) {
        #pragma unroll
        for (int i = 0; i < 600; i++) sums[i] = sums[i] * x[step] + sums[(i + 1) % 600];
    }
    #pragma unroll
    for (int i = 0; i < 600; i++) x[get_local_id(0) + 256 * i] = sums[i];
}
"""


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("fma; nop", MainLoop(2, 1)),
        ("nop; a:; nop; b:; fma; fma; jump b; jump a; fma", MainLoop(3, 2)),
        ("a:; b:; fma; jump b; nop; c:; fma; jump c; jump a", MainLoop(6, 2)),
        ("a:; nop; b:; nop; jump a; fma; jump b; nop", MainLoop(5, 1)),
    ],
    ids=["no loop", "nested", "two products", "reordered blocks"],
)
def test_the_main_loop_is_the_innermost_with_most_multiply_adds(program, expected):
    syntax = Syntax(r"\w", r"(\w):", r"jump (\w)", "fma")
    assert main_loop(program.replace("; ", "\n"), syntax) == expected


@pytest.mark.compilers
@pytest.mark.parametrize("target", TARGETS)
def test_a_spill_is_noticed(target):
    assert TARGETS[target].compile(SPILLING, 256).spilled


@pytest.mark.compilers
@pytest.mark.parametrize("target", TARGETS)
def test_no_hot_kernel_spills(target):
    found = [kernel for workload in SOME for kernel in report.kernels(workload, target, HOTTEST)]
    assert len(found) > len(SOME)
    assert [kernel.variant for kernel in found if kernel.compiled.spilled] == []


@pytest.mark.compilers
def test_kernels_on_sm_90_are_mostly_multiply_adds():
    large = [x for x in report.kernels(Workload("vit", 32), "sm_90") if x.launch.config == LARGE]
    assert 0 < max(kernel.compiled.registers for kernel in large) <= 128
    for name in report.WEIGHED:
        found = report.kernels(Workload(name), "sm_90")
        assert report.weighted_share(found) >= 0.8
    (attention,) = (kernel for kernel in found if kernel.launch.operation == "attention")
    assert attention.compiled.loop.share >= 0.6


@pytest.mark.compilers
def test_int8_minilm_makes_few_launches():
    assert len(Workload("minilm-int8").launches("sm_90")) <= 100
