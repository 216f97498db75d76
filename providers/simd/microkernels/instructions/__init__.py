"""The multiply-accumulate instructions. To add one, write its class and list it here."""

from mortise.compiler.dtypes import DType
from mortise.providers.simd.microkernels.dot_instruction import DotInstruction
from mortise.providers.simd.microkernels.instructions.avx512_bf16 import Avx512Bf16
from mortise.providers.simd.microkernels.instructions.float32 import Fma, MultiplyThenAdd
from mortise.providers.simd.microkernels.instructions.pmaddubsw import Pmaddubsw
from mortise.providers.simd.microkernels.instructions.sdot import Sdot
from mortise.providers.simd.microkernels.instructions.vnni import Vnni
from mortise.providers.simd.microkernels.instructions.widening import Pmaddwd, Sadalp
from mortise.providers.simd.microkernels.packed import PackedMicroKernel
from mortise.providers.simd.native.target import Target

INSTRUCTIONS: list[DotInstruction] = [
    Fma(),
    MultiplyThenAdd(),
    Avx512Bf16(),
    Vnni(),
    Sdot(),
    Pmaddubsw(),
    Pmaddwd(),
    Sadalp(),
]
"""Of those for one type, the fastest comes first."""

PACKED_KERNELS: list[type[PackedMicroKernel]] = []
"""For instructions of any other shape. The planner prefers the first that suits to all above."""


def instructions_for(target: Target, a_type: DType) -> list[DotInstruction]:
    return [dot for dot in INSTRUCTIONS if dot.a_type == a_type and dot.runs_on(target)]


def best_instruction(
    target: Target, a_type: DType, *, may_saturate: bool = False
) -> DotInstruction:
    return next(x for x in instructions_for(target, a_type) if may_saturate or not x.saturates)
