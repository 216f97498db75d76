"""The operators of the domain com.microsoft that optimised files contain."""

from mortise.ops.microsoft import (
    activations,
    attention,
    grouped_attention,
    images,
    norms,
    products,
    recurrent,
)

__all__ = [
    "activations",
    "attention",
    "grouped_attention",
    "images",
    "norms",
    "products",
    "recurrent",
]
