"""Random small graphs, whose values NumPy computes as they are built."""
