"""Matrix products, as all providers see them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from mortise.compiler.dtypes import DType
from mortise.compiler.ir.quantised_anchors import WeightOnlyMatMul
from mortise.compiler.ir.scalar import Expr, at_least, when
from mortise.compiler.problems.k_groups import in_words
from mortise.compiler.schedule.steps import Problem, Step
from mortise.compiler.sizes.indexing import Shape, unflatten
from mortise.compiler.sizes.symbolic import Index, Size, product, total


@dataclass(frozen=True)
class GemmProblem(Problem):
    """One left operand times a right operand for each step, whose body is the epilogue:

        C[batch, row, column] = sum(left[batch, row, *taps, k] * right[batch, *taps, k, column])

    Only a convolution has taps. `batch` and `row` are single indices, which may each stand for
    several axes. A provider may replace `left` by a copy that it can read faster.
    """

    left: Step
    rights: tuple[Step, ...]
    """Each is `[*batch_shape, *taps, depth, columns]`."""
    batch_shape: Shape
    row_shape: Shape

    @cached_property
    def batch(self) -> Index:
        return Index(0, product(self.batch_shape))

    @cached_property
    def row(self) -> Index:
        return Index(1, product(self.row_shape))

    @cached_property
    def batch_position(self) -> Shape:
        return unflatten(self.batch, self.batch_shape)

    @cached_property
    def row_position(self) -> Shape:
        return unflatten(self.row, self.row_shape)

    @property
    def dtype(self) -> DType:
        """Of the left operand's elements, even after they were packed into words."""
        return self.steps[0].operands[0].output.dtype

    @property
    def tap_shape(self) -> Shape:
        return self.rights[0].output.shape[len(self.batch_shape) : -2]

    @property
    def depth(self) -> Size:
        return self.rights[0].output.shape[-2]

    @property
    def widths(self) -> list[Size]:
        """How many columns each step has."""
        return [right.output.shape[-1] for right in self.rights]

    @property
    def flops(self) -> Size:
        terms = product(self.tap_shape) * self.depth
        return 2 * self.batch.extent * self.row.extent * terms * total(self.widths)

    @property
    def depth_axis(self) -> int:
        """The left operand's axis along which `k` runs."""
        raise NotImplementedError

    @property
    def axis_order(self) -> Sequence[int]:
        """The layout, outermost axis first, that keeps `k` and the columns innermost."""
        rank = self.left.output.rank
        return [*(axis for axis in range(rank) if axis != self.depth_axis), self.depth_axis]

    def left_at(self, taps: Shape, k: Size) -> Expr:
        """The element for `batch` and `row`. It must not lie in a convolution's padding."""
        raise NotImplementedError

    def output_position(self, column: Size) -> Shape:
        """Where the result for `batch`, `row` and the column lies in a step's output."""
        raise NotImplementedError

    def with_left_in_words(self) -> Self:
        return replace(self, left=in_words(self.left, self.depth_axis))


@dataclass(frozen=True)
class MatMulProblem(GemmProblem):
    leading_axes: tuple[int, ...]
    """For each axis of `batch_shape` and then of `row_shape`, its number in the output."""

    @classmethod
    def of(cls, steps: Sequence[Step]) -> MatMulProblem:
        """Leading axes that the right operand does not depend on count as rows."""
        first, shape = steps[0], steps[0].output.shape
        left, right, *_ = first.operands
        is_shared = isinstance(first.anchor, WeightOnlyMatMul)
        leading = () if is_shared else right.output.position[:-2]
        batch = [axis for axis, index in enumerate(leading) if index in right.body.indices]
        rows = [axis for axis in range(len(shape) - 1) if axis not in batch]
        rights = tuple(_right_matrix(step, batch) for step in steps)
        batch_shape, row_shape = (tuple(shape[axis] for axis in axes) for axes in (batch, rows))
        return cls(tuple(steps), left, rights, batch_shape, row_shape, (*batch, *rows))

    @property
    def depth_axis(self) -> int:
        return len(self.leading_axes)

    def left_at(self, taps: Shape, k: Size) -> Expr:
        return self.left.at(self.output_position(k))

    def output_position(self, column: Size) -> Shape:
        at = dict(zip(self.leading_axes, self.batch_position + self.row_position, strict=True))
        return *(at[axis] for axis in sorted(at)), column

    def split_by(self, key: Callable[[Step], Hashable]) -> list[Self]:
        """One problem for each group of steps that have the same key."""
        groups: dict[Hashable, list[tuple[Step, Step]]] = {}
        for pair in zip(self.steps, self.rights, strict=True):
            groups.setdefault(key(pair[0]), []).append(pair)
        unzipped = (zip(*group, strict=True) for group in groups.values())
        return [replace(self, steps=steps, rights=rights) for steps, rights in unzipped]

    def as_batch(self) -> Self:
        """Steps of one shape as a single one, whose output has theirs along a new first axis."""
        return replace(
            self,
            steps=(_stacked(self.steps),),
            left=_stacked([self.left] * len(self.steps)),
            rights=(_stacked(self.rights),),
            batch_shape=(len(self.steps),),
            leading_axes=(0, *(axis + 1 for axis in self.leading_axes)),
        )


def _stacked(steps: Sequence[Step]) -> Step:
    def element(at: Shape) -> Expr:
        value = steps[-1].at(at[1:])
        for number in reversed(range(len(steps) - 1)):
            value = when(at_least(number, at[0]), steps[number].at(at[1:]), value)
        return value

    whole = steps[0].rearranged((len(steps), *steps[0].output.shape), element)
    origins = tuple(name for step in steps for name in step.origins)
    return replace(steps[0], output=whole.output, body=whole.body, origins=origins)


def _right_matrix(step: Step, batch_axes: Sequence[int]) -> Step:
    left, right, *_ = step.operands
    lengths = (*(step.output.shape[axis] for axis in batch_axes), left.output.shape[-1])

    def element(at: Shape) -> Expr:
        if isinstance(step.anchor, WeightOnlyMatMul):
            return step.anchor.weight(*at)
        batch = dict(zip(batch_axes, at, strict=False))
        return right.at((*(batch.get(axis, 0) for axis in range(right.output.rank - 2)), *at[-2:]))

    return right.rearranged((*lengths, step.output.shape[-1]), element)
