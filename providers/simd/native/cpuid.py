"""Asks an x86-64 CPU what it can do. Loading LLVM for that would take longer than a warm start."""

import ctypes
from typing import NamedTuple

from mortise.providers.simd.native.loader import Code, MachineCode

# Both take the address of four words, for EAX, EBX, ECX and EDX.
_CPUID = bytes.fromhex(
    "53 8b07 8b4f08"  # push rbx; mov eax, [rdi]; mov ecx, [rdi+8]
    "0fa2"  # cpuid
    "8907 895f04 894f08 89570c"  # mov [rdi], eax; and the other three
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 8907 c3")  # xor ecx, ecx; xgetbv; mov [rdi], eax; ret

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED, _HAS_XGETBV = 0x80000000, 1 << 27
_SSE, _AVX, _AVX512 = 0, 0x06, 0xE6
"""The bits of XCR0 by which the system says that it saves those registers."""

_FEATURES = [
    # The leaf, the subleaf, the register, the saved state, and each bit by LLVM's name for it.
    (1, 0, _EDX, _SSE, {"sse2": 26}),
    (1, 0, _ECX, _SSE, {"ssse3": 9, "sse4.1": 19, "sse4.2": 20, "popcnt": 23}),
    (1, 0, _ECX, _AVX, {"fma": 12, "avx": 28, "f16c": 29}),
    (7, 0, _EBX, _SSE, {"bmi": 3, "bmi2": 8}),
    (7, 0, _EBX, _AVX, {"avx2": 5}),
    (7, 0, _EBX, _AVX512, {"avx512f": 16, "avx512dq": 17, "avx512bw": 30, "avx512vl": 31}),
    (7, 0, _ECX, _AVX512, {"avx512vbmi": 1, "avx512vnni": 11}),
    (7, 1, _EAX, _AVX, {"avxvnni": 4}),
    (7, 1, _EAX, _AVX512, {"avx512bf16": 5}),
    (_EXTENDED + 1, 0, _ECX, _SSE, {"sse4a": 6}),
]
KNOWN_FEATURES = frozenset(name for *_, bits in _FEATURES for name in bits)


class Processor(NamedTuple):
    family: int
    features: frozenset[str]


def identify() -> Processor:
    code = Code([MachineCode(_CPUID), MachineCode(_XGETBV)])
    cpuid, xgetbv = map(ctypes.CFUNCTYPE(None, ctypes.c_void_p), code.entry_points())

    def ask(leaf: int, subleaf: int = 0) -> list[int]:
        cpuid(words := (ctypes.c_uint32 * 4)(leaf, 0, subleaf, 0))
        return list(words)

    saved, basic = ctypes.c_uint32(), ask(1)
    if basic[_ECX] & _HAS_XGETBV:
        xgetbv(ctypes.byref(saved))
    last_leaf = {first: ask(first)[_EAX] for first in (0, _EXTENDED)}
    features: set[str] = set()
    for leaf, subleaf, register, state, bits in _FEATURES:
        if leaf <= last_leaf[leaf & _EXTENDED] and saved.value & state == state:
            word = ask(leaf, subleaf)[register]
            features.update(name for name, bit in bits.items() if word >> bit & 1)
    family = (basic[_EAX] >> 8 & 0xF) + (basic[_EAX] >> 20 & 0xFF)
    return Processor(family, frozenset(features))
