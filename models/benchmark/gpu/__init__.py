"""What can be known of the OpenCL kernels without a GPU, from the vendors' own compilers."""
