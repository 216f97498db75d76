"""One compilation of a stage, and the inputs by which a run chooses among several."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mortise.compiler.arrays import DType
from mortise.compiler.deferred import deferring
from mortise.providers.tensors import Tensor
from mortise.providers.tensors.bound import on_host

if TYPE_CHECKING:
    from mortise.compiler.sizes.guard_set import GuardSet
    from mortise.providers.compiled.program import Program
    from mortise.providers.compiled.stage import Stage

ParentShapes = Mapping[Hashable, tuple[int, ...]]
"""The shape of the parent of each input or output that is a non-contiguous sub-tensor."""

Element = tuple[int, tuple[int, ...]]
"""An input's number, and a position in it."""

Seen = tuple[list[tuple[int, ...]], dict[Element, int]]
"""All that lowering knew of a run's inputs: their shapes, and some of their elements."""


class ComputedShape(NamedTuple):
    """Names a tensor that a node gave to `read_sizes` or `kept`, and gets in the next stage."""

    node: tuple[str, ...]
    """Its `Node.identity`."""
    read: int

    def __str__(self) -> str:
        return f"a size for {self.node[0]}"


class RunInputs:
    """A run's inputs, of which some elements may decide shapes."""

    def __init__(
        self, names: Sequence[Hashable], values: Sequence[Any], pseudo_inputs: Mapping[int, int]
    ) -> None:
        self.values = values
        self.read: dict[Element, int] = {}
        self._names = names
        self._arrays: dict[int, Any] = {number: {(): x} for number, x in pseudo_inputs.items()}

    def element(self, number: int, position: tuple[int, ...]) -> int:
        if number not in self._arrays:
            value = self.values[number]
            if isinstance(value, Tensor):
                value = on_host(value, self._names[number], "its values decide a shape")
            self._arrays[number] = value
        found = self.read[number, position] = int(self._arrays[number][position])
        return found

    def match(self, seen: Seen) -> bool:
        shapes, elements = seen
        is_alike = shapes == [value.shape for value in self.values]
        return is_alike and all(self.element(*at) == element for at, element in elements.items())


@deferring("guards")
class Variant:
    """The stage's program for all inputs that pass one set of guards."""

    program: Program
    ranks: list[int]
    elements: list[Element]
    """Those that decided shapes."""
    guards: GuardSet
    match: Callable[[Sequence[int]], tuple[int, ...] | None]
    """From the inputs' lengths and those elements to the symbols, or None if a guard fails."""
    results: dict[Hashable, DType]
    """What the program computes."""
    copied_outputs: set[Hashable]
    """The outputs that would overwrite an input too early, and so are copied afterwards."""
    rest: Stage | None
    """For the nodes that had to wait for data. Only with it are there the next three."""
    handed_on: list[int]
    returned: list[int]
    """Both are places in a list of the inputs, the results and the outputs of `rest`."""
    no_targets: list[None]
