"""What can be tested of macOS and Windows on any machine."""

import ctypes
import mmap
import os
from types import SimpleNamespace

import numpy as np
import pytest

from mortise.compiler.dtypes import I64
from mortise.providers.simd.native import jit
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.target import NAMED_TARGETS, arm_target, choose_target
from mortise.system import host, win64_calls

M4_PRO = {
    "hw.physicalcpu": 14,
    "hw.perflevel0.physicalcpu": 10,
    "hw.perflevel0.l2cachesize": 16 << 20,
    "hw.perflevel0.cpusperl2": 5,
    "hw.l2cachesize": 4 << 20,
    "hw.optional.arm.FEAT_I8MM": 1,
    "hw.optional.arm.FEAT_BF16": 1,
}
INTEL_MAC = {"hw.physicalcpu": 6, "hw.l2cachesize": 256 << 10}


def mac(answers=M4_PRO, *, is_hardened=False):
    """With a C library that answers as a Mac's does, and notes its calls in `calls`."""
    from mortise.system.macos import MacOS

    def sysctlbyname(name, value, size, *_):
        value.contents.value = answers.get(name.decode(), 0)
        return 0 if name.decode() in answers else -1

    system = MacOS()
    system.calls = calls = []
    system._jit_pages = lambda nbytes: calls.append("MAP_JIT") or mmap.mmap(-1, nbytes)
    system.libc = SimpleNamespace(
        sysctlbyname=sysctlbyname,
        mprotect=lambda *_: -is_hardened,
        pthread_jit_write_protect_np=calls.append,
        sys_icache_invalidate=lambda address, size: calls.append((address.value, size.value)),
    )
    return system


@pytest.mark.posix
@pytest.mark.parametrize(
    ("answers", "found"), [(M4_PRO, (10, (16 << 20) // 5)), (INTEL_MAC, (6, 256 << 10))]
)
def test_a_mac_gives_its_fast_cores_and_their_share_of_the_cache(answers, found):
    assert (mac(answers).usable_cores(), mac(answers).level2_bytes()) == found


@pytest.mark.posix
@pytest.mark.parametrize(("is_hardened", "steps"), [(False, []), (True, ["MAP_JIT", 0, 1])])
def test_a_mac_invalidates_its_instruction_cache_last(is_hardened, steps):
    system = mac(is_hardened=is_hardened)
    code = system.load_code(b"some code")
    assert system.calls == [*steps, (code.address, 9)]
    assert ctypes.string_at(code.address, 9) == b"some code"


@pytest.mark.posix
@pytest.mark.parametrize(
    ("answers", "like"),
    [(M4_PRO, "neon-i8mm"), ({"hw.optional.arm.FEAT_I8MM": 0}, "neon-dotprod")],
)
def test_a_mac_has_its_extensions_but_no_fast_matrices(answers, like):
    target = arm_target(mac(answers).arm_core())
    assert target.features == NAMED_TARGETS[like].features
    assert not target.has_fast_matrices
    assert not target.has_fast_bfloat16


def crowded(target):
    """It keeps more integers alive than there are registers."""
    k = NativeFunction(target)
    memory = k.pointer_argument(I64)
    values = [k.opaque(memory.load(n)) for n in range(40)]
    k.call(memory.load(40))
    for n, value in enumerate(values):
        memory.store(n, value)
    with k.loop(0, memory.load(41)) as turn:
        for n, value in enumerate([k.atomic_load(memory.at(n)) for n in range(40)]):
            k.atomic_store(memory.at(n), value + turn)
    return k


def test_arm_code_leaves_apples_register_alone():
    assembly = jit.assembly(crowded(NAMED_TARGETS["neon-dotprod"]))
    assert ("x17" in assembly, "x18" in assembly) == (True, False)


@pytest.mark.skipif(not choose_target(None).is_x86, reason="it runs x86 code")
def test_arguments_survive_the_way_into_windows_convention_and_back():
    k = NativeFunction(choose_target(None))
    memory, *numbers = k.pointer_argument(I64), *(k.integer_argument() for _ in range(3))
    for place, number in enumerate(numbers):
        memory.store(place, number)
    code, found = jit.load(k), np.zeros(3, np.int64)
    inner = host.load_code(win64_calls.calling_system_v(code.addresses[0]))
    outer = host.load_code(win64_calls.calling_windows(inner.address))
    entry = host.entry_point(outer.address)
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(entry.address)(found.ctypes.data, 7, -8, 9)
    assert found.tolist() == [7, -8, 9]


@pytest.mark.skipif(os.name != "nt", reason="the module loads Windows' libraries")
@pytest.mark.parametrize(
    ("descriptor", "reason"),
    [
        ("O:S-1-5-21-7D:(A;ID;FA;;;SY)(A;ID;FA;;;S-1-5-21-7)(A;ID;0x1200a9;;;BU)", None),
        ("O:BAD:AI(A;ID;FA;;;BA)(A;ID;0x1301bf;;;AU)", "other users can write to one"),
        ("O:S-1-5-21-7D:(A;;FW;;;WD)", "other users can write to one"),
        ("O:S-1-5-21-8D:(A;;FA;;;SY)", "one belongs to the user S-1-5-21-8"),
    ],
)
def test_windows_trusts_a_file_that_no_other_user_can_write(descriptor, reason):
    from mortise.system.windows import distrust_of

    assert distrust_of(descriptor, "S-1-5-21-7") == reason
