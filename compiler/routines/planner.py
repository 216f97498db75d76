"""What a provider offers to routines, and what it gets from them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from mortise.compiler.dtypes import DType
from mortise.compiler.ir.interpreter import interpret
from mortise.compiler.ir.scalar import Const, Load, children
from mortise.compiler.ir.tensor import Form, Tensor, from_weight
from mortise.compiler.kernel.builder import Value
from mortise.compiler.routines.byte_dot import ByteDot, WideningDot
from mortise.compiler.routines.work_group import Access, WorkGroup
from mortise.compiler.schedule.constants import constant_key
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.symbolic import Size
from mortise.compiler.weights import Weight

_ALIGNMENT = 64


@dataclass(frozen=True, kw_only=True)
class Routine(ABC):
    """A kernel for any provider, described by hashable data."""

    items: Size
    """How many independent pieces the work falls into."""
    item_cost: Size
    """Roughly the cycles that one takes on a CPU."""
    cooperative: bool = True
    """Whether an item gets a whole work-group, or a single work-item."""

    @abstractmethod
    def emit(self, group: WorkGroup, item: Value) -> None: ...


@dataclass(frozen=True)
class RoutinePlanner:
    lanes: int
    group_size: int
    compute: Callable[[Step, Sequence[int]], object]
    """Launches a step that has no anchor, with its output's axes in the given order."""
    launch_routine: Callable[[Callable[[Binding], Routine], Sequence[str]], None]
    """Launches a routine, with the origins to report for it."""
    byte_dot: ByteDot = field(default_factory=WideningDot)

    def launch(
        self, step: Step, describe: Callable[[Callable[[Step | Tensor], Access]], Routine]
    ) -> None:
        """`describe` gets the function that makes an operand or a tensor accessible."""
        self.launch_routine(lambda bind: describe(partial(Access.of, bind)), step.all_origins)

    def fill(self, tensor: Tensor, operand: Step) -> Tensor:
        """Store an operand's elements in a tensor of its shape."""
        self.compute(replace(operand, output=tensor), range(tensor.rank))
        return tensor

    def copy(self, operand: Step) -> Tensor:
        """The operand in row-major memory of its own."""
        return self.fill(temporary(operand.output.shape, operand.output.dtype), operand)

    def stored(self, operand: Step) -> Step | Tensor:
        """The operand in a state that is cheap to read many times."""
        is_plain = isinstance(operand.body, Load) and not list(children(operand.body))
        return operand if is_plain or isinstance(operand.body, Const) else self.copy(operand)

    def packed(self, operand: Step) -> Tensor:
        """The operand in row-major memory, which is filled only once if it is constant."""
        constant = constant_key(operand)
        if constant is None:
            return self.copy(operand)
        weight, key = constant
        return from_weight(weight.derived(("packed", key), lambda: _computed(operand.output)))


def _computed(tensor: Tensor) -> Weight:
    """Aligned, because a vector that straddles two cache lines takes twice as long to load."""
    values = interpret([tensor])[0]
    memory = np.empty(values.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return Weight(array)


def temporary(shape: Sequence[Size], dtype: DType) -> Tensor:
    """Memory in the arena, from the first launch that touches it to the last."""
    return Tensor(shape, dtype, Form())
