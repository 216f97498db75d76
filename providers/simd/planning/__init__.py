"""Chooses kernels, layouts and packings for fused steps."""
