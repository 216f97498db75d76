"""The operators on sequences, which are lists, and on optionals, which are None when empty.

Each function takes the node's inputs by position and its attributes by keyword. ONNX's type
inference has checked both against the operator's schema.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from mortise.compiler.dtypes import I64, Array
from mortise.compiler.errors import InvalidArgument
from mortise.runtime.control_flow.node import ControlFlow, Values


def _place(position: Array | None, sequence: list[Array], last: int) -> int:
    """A position from the front. `last` is the greatest allowed, and the default."""
    if position is not None and position.size != 1:
        raise ValueError(f"the position has the shape {list(position.shape)}")
    number = last if position is None else int(position.item())
    if not -len(sequence) <= number <= last:
        raise ValueError(f"position {number} is outside a sequence of {len(sequence)}")
    return number + len(sequence) * (number < 0)


def _at(sequence: list[Array], position: Array) -> Array:
    return sequence[_place(position, sequence, len(sequence) - 1)]


def _insert(sequence: list[Array], tensor: Array, position: Array | None = None) -> list[Array]:
    place = _place(position, sequence, len(sequence))
    return [*sequence[:place], tensor, *sequence[place:]]


def _erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    place = _place(position, sequence, len(sequence) - 1)
    return sequence[:place] + sequence[place + 1 :]


def _split(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Any]:
    axis = normalize_axis_index(axis, x.ndim)
    length = x.shape[axis]
    before: Any = (slice(None),) * axis
    # ONNX ignores `keepdims` beside a `split`. onnxruntime does not, and PyTorch's `unbind` relies
    # on that. It also takes an empty list for none.
    if split is not None and split.tolist() in (1, []):
        split = None
    if split is None and not keepdims:
        return [x[*before, number, ...] for number in range(length)]
    sizes: Any = 1 if split is None else split.tolist()
    if isinstance(sizes, int) and sizes > 0:
        edges = [*range(0, length, sizes), length]
    elif np.ndim(sizes) == 1 and min(sizes, default=0) >= 0 and sum(sizes) == length:
        edges = list(accumulate(sizes, initial=0))
    else:
        raise ValueError(f"a length of {length} cannot be split into {sizes}")
    return [x[*before, start:stop] for start, stop in pairwise(edges)]


def _concatenate(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    if new_axis:
        return np.stack(sequence, axis)
    # As in onnxruntime, a tensor that adds nothing along the axis need not match the others.
    adding = [x for x in sequence if x.shape[normalize_axis_index(axis, x.ndim)]]
    return np.concatenate(adding or sequence[:1], axis)


def _element(optional: Any) -> Any:
    if optional is None:
        raise ValueError("the optional is empty")
    return optional


OPERATIONS: Mapping[str, Callable[..., Any]] = {
    "Identity": lambda value: value,
    "SequenceEmpty": lambda dtype=None: [],
    "SequenceConstruct": lambda *tensors: list(tensors),
    "SequenceLength": lambda sequence: np.array(len(sequence), I64),
    "SequenceAt": _at,
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SplitToSequence": _split,
    "ConcatFromSequence": _concatenate,
    "Optional": lambda value=None, type=None: value,
    "OptionalHasElement": lambda optional=None: np.array(optional is not None),
    "OptionalGetElement": _element,
}


class ContainerOperation(ControlFlow):
    def validate(self) -> None:
        self.require(self.node.schema, f"opset {self.node.opset} has no such operator")
        self._attributes = self.node.attributes

    def compute(self, values: Values) -> Sequence[Any]:
        operation = OPERATIONS[self.node.op_type]
        try:
            return [operation(*map(values.get, self.node.inputs), **self._attributes)]
        except (ValueError, OverflowError) as error:
            raise InvalidArgument(f"{self.node}: {error}") from None
