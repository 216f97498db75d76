"""What a provider tells the passes."""

from collections.abc import Callable
from dataclasses import dataclass

from mortise.compiler.problems.gemm import MatMulProblem


@dataclass(frozen=True)
class PassOptions:
    optimise: bool = True
    """Without it, every tensor is stored and nothing is rewritten. Tests compare against that."""
    bfloat16: bool = False
    bfloat16_dots: bool = False
    """Whether `bfloat16` rounds both operands of a product, or only weights too large to cache."""
    expand_thin: bool = False
    """Whether products with a row or two become reductions. OpenCL's rules choose that later."""
    expand_grouped: bool = True
    """Whether grouped products become reductions, because the provider has no kernel for them."""
    spare_launches: bool = False
    """Whether to repeat work to save launches, as on a GPU, where each launch is costly."""
    flush_subnormals: bool = False
    """Whether subnormal weights are slow on the device."""
    cached_image_bytes: int | None = None
    """A larger image leaves the cache between two layers, unless they are fused. A provider that
    has no kernel for fused inverted residuals gives None."""
    cached_weight_bytes: int = 0
    """How large a layer's weights may be to stay in the cache beside those of others."""
    pack_weights: Callable[[MatMulProblem], object] | None = None
    """Packs a product's constants now, if the provider's other kernels can read them packed."""
