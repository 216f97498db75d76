"""Arithmetic, logic and activations."""

from tests.sweep import recipe


@recipe("Abs", "Neg", "Floor", "Ceil", "Not", "And", "Or", "Xor", "Equal")
def from_the_schema_alone(draw):
    """The inputs broadcast together, and any attributes are floats or flags."""
