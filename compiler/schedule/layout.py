"""Gives each stored tensor a buffer and strides, and turns loads into reads at offsets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Self

from mortise.compiler.dtypes import DType
from mortise.compiler.ir.scalar import Expr, Load, RangeCheck, Read, Rewriter, checked
from mortise.compiler.ir.tensor import Constant, Input, Tensor
from mortise.compiler.schedule.starts import Starts
from mortise.compiler.schedule.steps import StageIR, Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import Shape, dense_strides, flatten
from mortise.compiler.sizes.symbolic import Index, Size, indices_of
from mortise.compiler.weights import Weight


class Buffer:
    """A block of memory that kernels are handed."""


@dataclass(frozen=True)
class InputBuffer(Buffer):
    number: int


@dataclass(frozen=True)
class OutputBuffer(Buffer):
    number: int


@dataclass(frozen=True)
class WeightBuffer(Buffer):
    weight: Weight


@dataclass(frozen=True, eq=False)
class PreparedBuffer(Buffer):
    """Memory that the provider filled at compile time, such as packed weights."""

    memory: Any


@dataclass(frozen=True, eq=False)
class ArenaBuffer(Buffer):
    nbytes: Size


@dataclass(frozen=True)
class ScratchBuffer(Buffer):
    """Stands for a tensor between two fused problems, of which their kernel keeps only a part.

    The launch has no memory for it. Its slot is negative, and the kernel says where that points.
    """

    slot: int


@dataclass(frozen=True)
class View:
    buffer: Buffer
    strides: Shape
    offset: Size = 0


def typical_stride(offset: Size, index: Index) -> float:
    """About how far an offset moves for each step of an index, whatever its formula."""
    last = max(estimate(index.extent) - 1, 1)
    return abs(estimate(offset, {index: last}) - estimate(offset)) / last


class Layout:
    """Inputs, outputs and constants are row-major; other tensors take any order of axes."""

    def __init__(self, ir: StageIR, pitches: Sequence[Shape | None] = ()) -> None:
        """An output with a pitch is a box within a row-major tensor of that shape."""
        self._pieces = ir.pieces
        self._inputs: Sequence[View] | None = None
        self._views = {
            output: View(OutputBuffer(number), dense_strides(pitch or output.shape))
            for number, (output, pitch) in enumerate(zip_longest(ir.outputs, pitches))
        }

    @classmethod
    def of_body(cls, ir: StageIR, inputs: Sequence[View], placed: Mapping[Tensor, View]) -> Self:
        """For the body of a loop or a branch, whose inputs and results lie in outer memory."""
        layout = cls(ir)
        layout._inputs, layout._views = inputs, dict(placed)
        return layout

    def place(self, tensor: Tensor, order: Sequence[int] | None = None) -> View:
        """Store the tensor with its axes in `order`, outermost first, unless it has a place."""
        if tensor not in self._views:
            self._views[tensor] = self._new_view(tensor, order)
        return self._views[tensor]

    def view_of(self, tensor: Tensor) -> View | None:
        """None if the tensor's order in memory is still open."""
        piece = self._pieces.get(tensor)
        is_settled = tensor in self._views or (piece and self.view_of(piece.whole))
        return self.place(tensor) if is_settled else None

    def hold(self, tensor: Tensor, buffer: Buffer, order: Sequence[int] | None = None) -> None:
        """Place a tensor in a given buffer."""
        self.lay(tensor, View(buffer, dense_strides(tensor.shape, order)))

    def lay(self, tensor: Tensor, view: View) -> None:
        self._views[tensor] = view

    def _new_view(self, tensor: Tensor, order: Sequence[int] | None) -> View:
        if tensor in self._pieces:
            whole, axis, start = self._pieces[tensor]
            view = self.place(whole, order)
            return View(view.buffer, view.strides, view.offset + start * view.strides[axis])
        if isinstance(tensor.form, Input) and self._inputs is not None:
            return self._inputs[tensor.form.number]
        if isinstance(tensor.form, Input):
            return View(InputBuffer(tensor.form.number), dense_strides(tensor.shape))
        if isinstance(tensor.form, Constant):
            return View(WeightBuffer(tensor.form.weight), dense_strides(tensor.shape))
        nbytes = tensor.size * tensor.dtype.itemsize
        return View(ArenaBuffer(nbytes), dense_strides(tensor.shape, order))

    def offset(self, tensor: Tensor, position: Sequence[Size]) -> Size:
        view = self.place(tensor)
        return view.offset + flatten(position, view.strides)

    def natural_order(self, step: Step) -> list[int]:
        """The order of axes in which the step's largest source already lies."""
        position = step.output.position
        axes = list(range(len(position)))
        moving = {axis: index for axis, index in enumerate(position) if isinstance(index, Index)}
        offsets = [(load.tensor, self.offset(load.tensor, load.sizes)) for load in step.loads]
        indices = set(moving.values())
        covering = [(source, at) for source, at in offsets if indices and indices_of(at) >= indices]
        if covering:
            _, offset = max(covering, key=lambda pair: _layout_priority(pair[0]))
            ranked = iter(sorted(moving, key=lambda axis: -typical_stride(offset, moving[axis])))
            axes = [next(ranked) if axis in moving else axis for axis in axes]
        return axes


def _layout_priority(source: Tensor) -> tuple[bool, int]:
    """A result follows the layout of a computed tensor if it can, and of the largest one."""
    return not isinstance(source.form, Constant | Input), estimate(source.size)


class Binding:
    """Numbers the buffers and the run-time checks of one launch.

    A kernel knows only those numbers, so layers that are alike share one kernel.
    """

    def __init__(self, layout: Layout) -> None:
        self.buffers: list[Buffer] = []
        self.check_messages: list[str] = []
        self.starts = Starts()
        self._layout = layout
        self._rewrite = Rewriter(visit=self._visit)

    def __call__(self, expr: Expr) -> Expr:
        """The expression with each `Load` replaced by a `Read`."""
        return self._rewrite(expr)

    def slot(self, buffer: Buffer) -> int:
        if isinstance(buffer, ScratchBuffer):
            return buffer.slot
        if buffer not in self.buffers:
            self.buffers.append(buffer)
        return self.buffers.index(buffer)

    def read(self, buffer: Buffer, dtype: DType, offset: Size) -> Read:
        return Read(self.slot(buffer), dtype, offset)

    def element(self, tensor: Tensor, position: Sequence[Size]) -> Read:
        """A stored tensor's element, as a read. Kernels also use it as the place to write."""
        buffer = self._layout.place(tensor).buffer
        offset = self.starts.relative(self.slot(buffer), self._layout.offset(tensor, position))
        return self.read(buffer, tensor.dtype, offset)

    def _visit(self, expr: Expr) -> Expr:
        if isinstance(expr, Load):
            return self.element(expr.tensor, expr.sizes)
        if isinstance(expr, RangeCheck):
            self.check_messages.append(str(expr.error))
            return checked(expr.operands[0], expr.sizes[0], len(self.check_messages) - 1)
        return expr
