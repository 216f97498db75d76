"""From a file to a typed graph."""
