"""Mutates small models. Each has to give the right answer, or an error that names the cause."""
