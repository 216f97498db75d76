"""Which variant of a kernel runs: by heuristics, or by what the tuner measured."""
