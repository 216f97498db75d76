"""OpenCLExecutionProvider: the loop IR as OpenCL C 1.2, written for GPUs."""
