"""The builder that kernels are written in, and its renderers."""
