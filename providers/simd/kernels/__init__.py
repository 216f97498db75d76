"""The Simd kernels. Each is a frozen description; equal descriptions share their code."""
