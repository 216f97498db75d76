"""Kernels for quantised models: exact products of bytes, and weights unpacked in registers."""
