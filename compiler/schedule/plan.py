"""The part of planning launches that is the same for all providers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from mortise.compiler.ir.tensor import Form, Tensor
from mortise.compiler.schedule.steps import Step


class LaunchPlan(ABC):
    """A provider's launches for one stage, while they are being chosen."""

    @abstractmethod
    def compute(self, step: Step, order: Sequence[int] | None = None) -> Tensor:
        """Launch a step that has no anchor. Its axes lie in `order`, or as its source's do."""

    def stored(self, operand: Step, order: Sequence[int] | None = None) -> Step:
        """Launch an anchor's operand, and give the step that merely reads the copy."""
        # The operand's own tensor is a view, and reading that would reach past the copy.
        tensor = Tensor(operand.output.shape, operand.output.dtype, Form())
        self.compute(replace(operand, output=tensor), order)
        return operand.rearranged(tensor.shape, tensor.__getitem__)
