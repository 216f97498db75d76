"""The operators of the domain com.microsoft that optimised transformer files contain."""

from mortise.ops.microsoft import activations, attention, grouped_attention, norms, products

__all__ = ["activations", "attention", "grouped_attention", "norms", "products"]
