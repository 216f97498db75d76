"""Machine code and what runs it: the target, the JIT, memory and the worker pool."""
