"""The inner loops of matrix products, as functions that kernels call."""
