"""The bound outputs of a repeated run. The runtime and the provider check them only once."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from mortise.providers.tensors.context import Block, HeldBlocks
from mortise.providers.tensors.host import HOST
from mortise.providers.tensors.tensor import Tensor

_serials = itertools.count(1)


class SteadyTargets(list[Tensor | None]):
    """In every run with this list, the targets and all inputs but `changing` keep their memory."""

    @staticmethod
    def suits(tensors: Iterable[Tensor]) -> bool:
        """They have to be whole tensors of a fixed shape, in the host's own memory."""
        return all(x.context is HOST and x._parent is None and not x._resizable for x in tensors)

    def __init__(self, targets: Iterable[Tensor | None], inputs: Sequence[Tensor | None]) -> None:
        """In `inputs`, those that may change are None. Each of the others is also a target."""
        super().__init__(targets)
        self.serial = next(_serials)
        self.changing = [number for number, x in enumerate(inputs) if x is None]
        self.unbound = [number for number, x in enumerate(self) if x is None]
        self._input_shapes, self._shapes = ([x and x.shape for x in y] for y in (inputs, self))
        # Strong references would keep memory that the caller has freed.
        self._blocks = [(x, weakref.ref(x._memory)) for x in self if x is not None]
        self._held = HeldBlocks()

    def ready_blocks(self) -> list[Block] | None:
        """The targets' blocks, for the run to keep alive; None if one was freed, or is mapped."""
        if (blocks := self._held.blocks) is None:
            self._held.blocks = blocks = []
            for tensor, known in self._blocks:
                if (block := tensor._block) is None or block is not known() or block.usage.mappings:
                    self._held.blocks = None
                    return None
                blocks.append(block)
        return blocks

    def shapes_of(self, inputs: Sequence[Any]) -> list[Any]:
        shapes = self._input_shapes.copy()
        for number in self.changing:
            shapes[number] = inputs[number].shape
        return shapes

    def have_shapes(self, shapes: Sequence[tuple[int, ...]]) -> bool:
        known = self._shapes.copy()
        for number in self.unbound:
            known[number] = shapes[number]
        return known == shapes
