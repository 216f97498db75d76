"""The innermost loops of all products. `interface.py` says what a micro-kernel is."""
