"""Notices the guards that keep a stage compiling."""

from dataclasses import dataclass, field

from mortise.compiler.sizes.guard_set import Relaxation
from mortise.providers.compiled.trace import Trace

_TOLERATED_OUTCOMES = 2
"""A decoder has one variant for its empty KV cache and one for all others, and both are tuned."""


@dataclass
class GuardHistory:
    """How the guards of a stage's variants have turned out."""

    zeros: set[tuple[bool, ...]] = field(default_factory=set)
    choices: set[tuple[int, ...]] = field(default_factory=set)

    def relaxation_for(self, usual: Trace) -> Relaxation | None:
        """What the next variant should leave to run-time arithmetic, given its usual trace."""
        guards, tensors = usual.compilation.guards, (*usual.values.values(), *usual.inputs)
        is_empty = [0 in x.shape for x in tensors] + [n == 0 for n in guards.shape_hints]
        self.zeros.add(tuple(is_empty) if any(is_empty) else ())
        self.choices.add(tuple(guards.choices))
        choices, zeros = (len(seen) > _TOLERATED_OUTCOMES for seen in (self.choices, self.zeros))
        return Relaxation(choices, zeros) if choices or zeros else None
