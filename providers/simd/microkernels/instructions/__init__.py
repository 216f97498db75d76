"""The multiply-accumulate instructions. To add one, write its class and list it here."""

from mortise.compiler.dtypes import DType
from mortise.providers.simd.microkernels.dot_instruction import DotInstruction, MatrixInstruction
from mortise.providers.simd.microkernels.instructions.avx512_bf16 import Avx512Bf16
from mortise.providers.simd.microkernels.instructions.float32 import Fma, MultiplyThenAdd
from mortise.providers.simd.microkernels.instructions.i8mm import Smmla, Usdot, Usmmla
from mortise.providers.simd.microkernels.instructions.neon_bf16 import Bfdot, Bfmmla
from mortise.providers.simd.microkernels.instructions.pmaddubsw import Pmaddubsw
from mortise.providers.simd.microkernels.instructions.sdot import Sdot
from mortise.providers.simd.microkernels.instructions.smull import Smull
from mortise.providers.simd.microkernels.instructions.vnni import Vnni
from mortise.providers.simd.microkernels.instructions.widening import Pmaddwd
from mortise.providers.simd.microkernels.packed import PackedMicroKernel
from mortise.providers.simd.native.target import Target

INSTRUCTIONS: list[DotInstruction] = [
    Fma(),
    MultiplyThenAdd(),
    Avx512Bf16(),
    Bfdot(),
    Vnni(),
    Usdot(),
    Sdot(),
    Pmaddubsw(),
    Pmaddwd(),
    Smull(),
]
"""Of those for one type, the fastest comes first."""

MATRIX_INSTRUCTIONS: list[MatrixInstruction] = [Usmmla(), Smmla(), Bfmmla()]
"""The planner prefers these for constant weights, on cores that run them fast."""

PACKED_KERNELS: list[type[PackedMicroKernel]] = []
"""For instructions of any other shape. The planner prefers the first that suits to all above."""


def instructions_for(target: Target, a_type: DType) -> list[DotInstruction]:
    return [dot for dot in INSTRUCTIONS if dot.a_type == a_type and dot.runs_on(target)]


def matrix_instruction(target: Target, a_type: DType) -> MatrixInstruction | None:
    fast = MATRIX_INSTRUCTIONS if target.has_fast_matrices else ()
    return next((x for x in fast if x.a_type == a_type and x.runs_on(target)), None)


def best_instruction(
    target: Target, a_type: DType, *, may_saturate: bool = False
) -> DotInstruction:
    return next(x for x in instructions_for(target, a_type) if may_saturate or not x.saturates)
