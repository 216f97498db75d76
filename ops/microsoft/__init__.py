"""The operators of the domain com.microsoft that optimised files contain."""

from mortise.ops.microsoft import (
    activations,
    attention,
    experts,
    grouped_attention,
    hybrid,
    images,
    norms,
    products,
    recurrent,
)

__all__ = [
    "activations",
    "attention",
    "experts",
    "grouped_attention",
    "hybrid",
    "images",
    "norms",
    "products",
    "recurrent",
]
