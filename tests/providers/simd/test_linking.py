"""Our linker and loader, and what they find out about the CPU."""

import ctypes
import math
import platform

import llvmlite.binding as llvm
import numpy as np
import pytest
from numpy.testing import assert_allclose

from mortise.compiler.dtypes import F64
from mortise.providers.simd.native import cpuid, jit
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.loader import Code
from mortise.providers.simd.native.target import NAMED_TARGETS, choose_target
from tests.harness import SIMD, open_session, seeded, text_model


def scaled_sine(target, factor):
    k = NativeFunction(target)
    memory = k.pointer_argument(F64)
    memory.store(0, memory.load(0).call("sin") * factor)
    return jit.compiled(k)


def test_functions_reach_their_constants_and_libm_wherever_they_lie():
    factors = [0.3, 1.7, -2.9] * 3
    code = Code([scaled_sine(choose_target(None), factor) for factor in factors])
    for factor, address in zip(factors, code.entry_points(), strict=True):
        x = np.array([1.25])
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(x.ctypes.data)
        assert_allclose(x, factor * math.sin(1.25), rtol=1e-15)


@pytest.mark.parametrize("name", NAMED_TARGETS)
def test_code_for_any_cpu_links_with_a_place_for_each_import(name):
    code = scaled_sine(NAMED_TARGETS[name], 0.3)
    ((place, function),) = code.imports
    assert (function, place % 8, code.content[place : place + 8]) == ("sin", 0, bytes(8))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has CPUID")
def test_the_cpu_has_the_features_that_llvm_finds():
    theirs = llvm.get_host_cpu_features()
    assert cpuid.identify().features == {name for name in cpuid.KNOWN_FEATURES if theirs[name]}


def test_a_later_stage_compiles_no_micro_kernel_again(monkeypatch):
    model = text_model("(float[n, 40] x) => (y) { y = MatMul(x, w) }", w=seeded(40, 72))
    first, compiled = open_session(SIMD, model), []
    first.run(None, {"x": seeded(5, 40)})
    monkeypatch.setattr(jit, "source_of", compiled.append)
    open_session(SIMD, model).run(None, {"x": seeded(5, 40)})
    assert compiled == []
