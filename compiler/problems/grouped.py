"""The product of a mixture of experts, as a provider with a kernel for it sees it."""

from dataclasses import dataclass

from mortise.compiler.ir.grouped import GroupedMatMul
from mortise.compiler.schedule.steps import Problem
from mortise.compiler.sizes.symbolic import Size


@dataclass(frozen=True)
class GroupedProblem(Problem):
    form: GroupedMatMul

    @property
    def flops(self) -> Size:
        return 2 * self.step.output.size * self.step.operands[0].output.shape[1]
