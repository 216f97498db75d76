"""Turns the steps of products, convolutions and attention into problems.

Products of one input with several constant matrices, such as Q, K and V, become one problem.
"""

from collections.abc import Sequence
from dataclasses import replace

from mortise.compiler.ir.anchors import Conv, MatMul
from mortise.compiler.ir.attention import Attention
from mortise.compiler.ir.grouped import GroupedMatMul
from mortise.compiler.ir.quantised_anchors import QuantisedConv, QuantisedMatMul, WeightOnlyMatMul
from mortise.compiler.ir.tensor import Constant, Input, Tensor
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.problems.attention import AttentionProblem
from mortise.compiler.problems.convolution import ConvProblem
from mortise.compiler.problems.gemm import MatMulProblem
from mortise.compiler.problems.grouped import GroupedProblem
from mortise.compiler.schedule.constants import constant_key
from mortise.compiler.schedule.steps import Problem, StageIR, Step

_MOST_SIBLINGS = 4
"""Each brings its own epilogue into the kernel."""


def describe_problems(ir: StageIR, options: PassOptions) -> StageIR:
    kinds = (MatMul, QuantisedMatMul) if options.spare_launches else (MatMul,)
    groups = _group_siblings(ir.each_step(), kinds)
    return replace(ir, steps=[_described(group) for group in groups])


def _described(steps: Sequence[Step]) -> Step | Problem:
    match steps[0].anchor:
        case MatMul() | QuantisedMatMul() | WeightOnlyMatMul():
            return MatMulProblem.of(steps)
        case Conv() | QuantisedConv() as conv:
            return ConvProblem.of(steps[0], conv)
        case Attention() as attention:
            return AttentionProblem.of(steps[0], attention)
        case GroupedMatMul() as grouped:
            return GroupedProblem(tuple(steps), grouped)
    return steps[0]


def _group_siblings(steps: Sequence[Step], kinds: tuple[type, ...]) -> list[list[Step]]:
    """The steps in order, with each product moved up to its first sibling where it can be."""
    groups: list[list[Step]] = []
    made_by: dict[Tensor, int] = {}
    latest: dict[object, int] = {}
    for step in steps:
        key = _shared_factor(step) if isinstance(step.anchor, kinds) else None
        number = latest.get(key, -1)
        sources = [x.tensor for x in step.loads if not isinstance(x.tensor.form, Constant | Input)]
        # No single step makes a Concat, so it counts as not ready.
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
    """For a product with one constant matrix, a key for its left operand."""
    problem = MatMulProblem.of([step])
    is_constant = not problem.batch_shape and constant_key(problem.rights[0])
    return (problem.left.body, problem.left.output.shape) if is_constant else None
