"""Finds matrix products of one input with several constant matrices, such as Q, K and V."""

from collections.abc import Sequence

from mortise.compiler.ir.anchors import MatMul
from mortise.compiler.ir.tensor import Constant, Input, Tensor
from mortise.compiler.schedule.constants import constant_key
from mortise.compiler.schedule.steps import Step

_MOST_SIBLINGS = 4
"""Each brings its own epilogue into the kernel."""


def group_siblings(steps: Sequence[Step]) -> list[list[Step]]:
    """The steps in order, with each product moved up to its first sibling where it can be."""
    groups: list[list[Step]] = []
    made_by: dict[Tensor, int] = {}
    latest: dict[object, int] = {}
    for step in steps:
        key = _shared_factor(step)
        number = latest.get(key, -1)
        sources = [x.tensor for x in step.loads if not isinstance(x.tensor.form, Constant | Input)]
        # A Concat is made by no one step, so it counts as not yet there.
        ready = all(made_by.get(source, number) < number for source in sources)
        if number < 0 or not ready or len(groups[number]) == _MOST_SIBLINGS:
            number = len(groups)
            groups.append([])
        groups[number].append(step)
        made_by[step.output] = number
        if key is not None:
            latest[key] = number
    return groups


def _shared_factor(step: Step) -> object:
    if type(step.anchor) is not MatMul:
        return None
    left, right = step.operands
    one_matrix = right.body.indices.isdisjoint(right.output.position[:-2])
    matrix = right.rearranged(
        right.output.shape[-2:], lambda at: right.at((*[0] * (right.output.rank - 2), *at))
    )
    return (left.body, left.output.shape) if one_matrix and constant_key(matrix) else None
