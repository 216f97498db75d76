"""What a provider tells the passes."""

from collections.abc import Callable
from dataclasses import dataclass

from mortise.compiler.ir.anchors import Conv
from mortise.compiler.problems.gemm import MatMulProblem
from mortise.compiler.sizes.indexing import Shape


@dataclass(frozen=True)
class PassOptions:
    optimise: bool = True
    """Without it, every tensor is stored and nothing is rewritten. Tests compare against that."""
    bfloat16: bool = False
    bfloat16_dots: bool = False
    """Whether `bfloat16` rounds both operands of a product, or only weights too large to cache."""
    is_faster_in_float32: Callable[[Conv, Shape], bool] = lambda conv, shape: False
    """For a convolution and its result's shape: whether a kernel beats those dot products."""
    expand_thin: bool = False
    """Whether products with a row or two become reductions. OpenCL's rules choose that later."""
    split_sums: bool = False
    """Whether small products with long sums are split for threads. OpenCL's rules do that later."""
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
