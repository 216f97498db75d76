"""Our CPU provider: vector kernels compiled by llvmlite, run by a native pool of workers."""
