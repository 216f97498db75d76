"""The kernels. Each is hashable data with an `emit` method, so like steps share one."""
