"""Four products of an unsigned and a signed byte, added to each 32-bit lane. All are exact.

| instruction set | how |
|---|---|
| VNNI | `vpdpbusd` |
| AVX2 and AVX-512, if the operands cannot saturate it | `pmaddubsw`, then `pmaddwd` by ones |
| other x86 | even and odd bytes, widened, through `pmaddwd` |
| NEON with dot product | `sdot`, which takes the unsigned side less 128 |
| other NEON | even and odd bytes multiplied in 16 bits, which one product fits, then `sadalp` |
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mortise.compiler.dtypes import I8, I16, I32, U16, DType
from mortise.compiler.kernel.builder import Value
from mortise.providers.simd.native.target import Target

WORD = 4
"""How many bytes one lane sums at a time."""
EACH_BYTE = 0x01010101

Parts = tuple[Value, ...]
"""A vector of words, made ready for `add` once however often it is used."""

_PAIR_SUMS = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}
_BYTE_PAIR_SUMS = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}


def relaned(x: Value, dtype: DType) -> Value:
    """The same bits, in lanes of another width."""
    return x.kernel.compute("bitcast", dtype, x.lanes * x.dtype.itemsize // dtype.itemsize, x)


@dataclass(frozen=True)
class Dots:
    target: Target
    small: bool = False
    """Whether the unsigned bytes are all below 128."""
    tame: bool = False
    """Whether each two neighbouring signed bytes add up to at most 128 in size."""

    @cached_property
    def _method(self) -> str:
        target = self.target
        if "avx512vnni" in target.features or (target.lanes == 8 and "avxvnni" in target.features):
            return "vnni"
        if "dotprod" in target.features:
            return "sdot"
        fits = self.small or self.tame
        return "bytes" if fits and target.lanes in _BYTE_PAIR_SUMS else "halves"

    @property
    def temporaries(self) -> int:
        """How many registers `add` takes beside its operands."""
        return {"bytes": 2, "halves": 1}.get(self._method, 0)

    @property
    def parts(self) -> int:
        """How many registers an operand takes."""
        return 2 if self._method == "halves" else 1

    @property
    def bias(self) -> int:
        """By how much less than its value an unsigned byte counts."""
        return 128 if self._method == "sdot" and not self.small else 0

    def unsigned(self, words: Value) -> Parts:
        if self.parts == 1:
            return (relaned(words ^ (self.bias * EACH_BYTE) if self.bias else words, I8),)
        pairs = relaned(words, U16)
        return (pairs & 0xFF).bitcast(I16), (pairs >> 8).bitcast(I16)

    def signed(self, words: Value) -> Parts:
        if self.parts == 1:
            return (relaned(words, I8),)
        pairs = relaned(words, I16)
        return (pairs << 8) >> 8, pairs >> 8

    def start(self, lanes: int, signed: Sequence[Parts]) -> Value:
        """What a sum with these signed operands has to start from, to make up for the bias."""
        total = zero = signed[0][0].kernel.value(0, I32, lanes)
        for parts in signed if self.bias else ():
            total = self.add(total, self.unsigned(zero), parts)
        return -total

    def add(self, sums: Value, unsigned: Parts, signed: Parts) -> Value:
        lanes = sums.lanes

        def intrinsic(name: str, *operands: Value, dtype: DType = I32) -> Value:
            count = lanes * WORD // dtype.itemsize
            return sums.kernel.compute("intrinsic", dtype, count, *operands, detail=name)

        for a, b in zip(unsigned, signed, strict=True):
            if self._method == "vnni":
                sums = intrinsic(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", sums, a, b)
            elif self._method == "sdot":
                sums = intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", sums, a, b)
            elif self._method == "bytes":
                pairs = intrinsic(_BYTE_PAIR_SUMS[lanes], a, b, dtype=I16)
                sums += intrinsic(_PAIR_SUMS[lanes], pairs, sums.kernel.value(1, I16, 2 * lanes))
            elif self.target.is_x86:
                sums += intrinsic(_PAIR_SUMS[lanes], a, b)
            else:
                sums += intrinsic("llvm.aarch64.neon.saddlp.v4i32.v8i16", a * b)
        return sums
