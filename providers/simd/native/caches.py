"""How the kernels divide a core's L2 cache. Every blocking size in Simd derives from this."""

from dataclasses import dataclass
from typing import Self

from mortise.system import host

CACHE_LINE = 64

_USUAL_L2, _SMALLEST_L2, _LARGEST_L2 = 1 << 20, 256 << 10, 2 << 20
"""A larger cache than the largest is shared by several cores."""


@dataclass(frozen=True)
class Caches:
    """All sizes are in bytes."""

    l2: int = _USUAL_L2

    @classmethod
    def of_host(cls) -> Self:
        return cls(min(max(host.level2_bytes() or _USUAL_L2, _SMALLEST_L2), _LARGEST_L2))

    @property
    def resident_weights(self) -> int:
        """A layer's weights up to this size stay in L2 while its activations stream past."""
        return self.l2 // 3

    @property
    def resident_activations(self) -> int:
        """Activations up to this size stay in L2, within a kernel or from one to the next."""
        return self.l2 // 2

    @property
    def operand_block(self) -> int:
        """A GEMM keeps five of these: rows of A, two slices of B, its sums, and its output."""
        return self.l2 // 5

    @property
    def working_set(self) -> int:
        """What a kernel can keep near, beside its weights and the streams in and out."""
        return self.l2 // 8
