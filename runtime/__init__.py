"""Loads a model, partitions it and runs it. It knows providers only by their contract."""
