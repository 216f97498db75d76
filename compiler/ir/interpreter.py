"""Computes tensors of static shape with NumPy. It folds constants, and defines the loop IR."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from mortise.compiler.dtypes import F32, F64, Array, working_type
from mortise.compiler.errors import failed_check
from mortise.compiler.ir.numerics import compute
from mortise.compiler.ir.scalar import Const, Expr, Load, NonNegative, RangeCheck, SizeValue, walk
from mortise.compiler.ir.tensor import (
    Anchor,
    Concat,
    Constant,
    Input,
    Map,
    Procedure,
    Reduce,
    Tensor,
    ancestry,
    from_array,
)
from mortise.compiler.sizes.bounds import fits, wrapped
from mortise.compiler.sizes.evaluation import estimate, evaluate
from mortise.compiler.sizes.indexing import dense_strides, flatten, only_indices, stride_along
from mortise.compiler.sizes.symbolic import Atom, Index, Size, Symbol, all_atoms

COMBINE: dict[str, np.ufunc] = {"maximum": np.maximum, "minimum": np.minimum, "add": np.add}
COMBINE |= {"multiply": np.multiply, "log_add": np.logaddexp}
COMBINE |= {"and": np.bitwise_and, "or": np.bitwise_or}


def static_shape(shape: Sequence[Size]) -> tuple[int, ...]:
    numbers = tuple(length for length in shape if isinstance(length, int))
    if len(numbers) < len(shape):
        raise TypeError(f"the shape {shape} is symbolic")
    return numbers


def is_static(tensor: Tensor) -> bool:
    """Whether the tensor has the same value in every run, and `interpret` can tell it."""
    pending, seen = [tensor], {tensor}
    while pending:  # Newest first: most tensors that are not static show it within a step or two.
        source = pending.pop()
        pending += (earlier for earlier in source.form.sources() if earlier not in seen)
        seen.update(source.form.sources())
        sizes = list(source.shape)
        if isinstance(source.form, Map | Reduce):
            sizes += [size for expr in walk(source.form.body) for size in expr.sizes]
        if isinstance(source.form, Reduce):
            sizes += [index.extent for index in source.form.inner]
        symbolic = any(isinstance(atom, Symbol) for size in sizes for atom in all_atoms(size))
        if symbolic or isinstance(source.form, Input) or _needs_kernels(source):
            return False
    return True


def _needs_kernels(tensor: Tensor) -> bool:
    return isinstance(tensor.form, Procedure) and not tensor.form.is_interpreted


def interpret(results: Sequence[Tensor], known: dict[Tensor, Array] | None = None) -> list[Array]:
    """The values of static tensors. They may be read-only views of constants."""
    values = {} if known is None else known
    for tensor in ancestry(results):
        if tensor not in values and not (isinstance(tensor.form, Map) and tensor.form.has_result):
            values[tensor] = _compute(tensor, values)
    return [values[tensor] for tensor in results]


def precomputed(tensor: Tensor) -> Tensor:
    """A small tensor as a constant, if it is the same in every run."""
    return from_array(np.array(interpret([tensor])[0], order="C")) if is_static(tensor) else tensor


def largest_grid(results: Sequence[Tensor]) -> int:
    """The most elements that `interpret` would hold in one array, constants aside."""
    largest = 0
    for tensor in ancestry(results):
        lengths = list(tensor.shape)
        if _needs_kernels(tensor):
            return sys.maxsize
        if isinstance(tensor.form, Anchor) and not isinstance(tensor.form, Procedure):
            if type(tensor.form).numpy_function is None:
                largest = max(largest, largest_grid([tensor.form.expand(tensor.shape)]))
        elif isinstance(tensor.form, Reduce):
            lengths += [index.extent for index in tensor.form.inner]
        if not isinstance(tensor.form, Constant):
            largest = max(largest, math.prod(static_shape(lengths)))
    return largest


def _compute(tensor: Tensor, values: dict[Tensor, Array]) -> Array:
    shape = static_shape(tensor.shape)
    match tensor.form:
        case Constant(weight):
            return weight.array()
        case Concat(pieces, axis):
            return np.concatenate([values[piece] for piece in pieces], axis)
        case Procedure(operands) as procedure:
            with np.errstate(all="ignore"):
                array = procedure.compute(shape, *(values[operand] for operand in operands))
                return np.asarray(array).astype(tensor.dtype, copy=False)
        case Anchor(operands) as anchor if function := type(anchor).numpy_function:
            with np.errstate(all="ignore"):
                return function(*(values[operand] for operand in operands))
        case Anchor() as anchor:
            return interpret([anchor.expand(shape)], values)[0]
        case Map(body):
            if 0 in shape:
                return np.empty(shape, tensor.dtype)
            grid = _Grid(only_indices(tensor.position), values)
            table = grid.view(body) if isinstance(body, Load) else grid.table(body)
            return table.astype(tensor.dtype, copy=False).reshape(shape)
        case Reduce(body, combine, inner):
            terms = _Grid(only_indices(tensor.position) + inner, values).table(body)
            axes = tuple(range(-len(inner), 0))
            with np.errstate(all="ignore"):
                wide = F64 if terms.dtype == F32 and combine in ("add", "mean") else terms.dtype
                reducer = np.mean if combine == "mean" else COMBINE[combine].reduce
                combined = reducer(terms, axes, dtype=wide)
                return np.asarray(combined).astype(tensor.dtype).reshape(shape)
    raise TypeError(f"{tensor} has no value before the model runs")


def _is_direct(position: tuple[Size, ...]) -> bool:
    return all(isinstance(atom, Index) for size in position for atom in all_atoms(size))


class _Grid:
    """Evaluates expressions at all positions at once, with one array axis for each index."""

    def __init__(
        self, indices: tuple[Index, ...], values: dict[Tensor, Array], active: Any = True
    ) -> None:
        self._indices = indices
        self._shape = static_shape([index.extent for index in indices])
        self._values = values
        self._active = active
        self._known: dict[Expr, Array] = {}

    def table(self, expr: Expr) -> Array:
        return np.broadcast_to(self._value(expr), self._shape)

    def view(self, load: Expr) -> Array:
        """The table of a load in its stored type, so that 16-bit weights are not copied."""
        return np.broadcast_to(self._compute(load), self._shape)

    def _value(self, expr: Expr) -> Array:
        if expr not in self._known:
            self._known[expr] = np.asarray(self._compute(expr), working_type(expr.dtype))
        return self._known[expr]

    def _size(self, size: Size) -> Any:
        if isinstance(size, int | Index) or fits(size):
            return evaluate(size, self._leaf)
        exact = evaluate(size, lambda atom: self._leaf(atom).astype(object))
        return np.vectorize(wrapped, otypes=[np.int64])(exact)

    def _leaf(self, atom: Atom) -> Array:
        if not isinstance(atom, Index):
            return self._value(atom.operands[0])
        shape = [-1 if index is atom else 1 for index in self._indices]
        return np.arange(self._size(atom.extent)).reshape(shape)

    def _compute(self, expr: Expr) -> Any:
        match expr:
            case Const():
                return expr.value
            case SizeValue():
                return self._size(expr.sizes[0])
            case NonNegative():
                return self._size(expr.sizes[0]) >= 0
            case Load():
                return self._load(self._values[expr.tensor], expr.sizes)
            case Expr(operation="when"):
                condition = self._value(expr.operands[0])
                sides = [
                    _Grid(self._indices, self._values, self._active & taken)._value(side)
                    for taken, side in zip((condition, ~condition), expr.operands[1:], strict=True)
                ]
                return np.where(condition, *sides)
            case RangeCheck():
                position = self._value(expr.operands[0])
                outside = (position < 0) | (position >= (bound := self._size(expr.sizes[0])))
                if np.any(counted := outside & self._active):
                    wrong, bounds = (
                        np.broadcast_to(x, np.shape(counted)) for x in (position, bound)
                    )
                    found = int(wrong[counted][0]), int(bounds[counted][0])
                    raise failed_check(str(expr.error), found)
                return np.where(outside, 0, position)
        operands = [self._value(operand) for operand in expr.operands]
        return compute(expr.operation, operands, expr.operands[0].dtype, expr.dtype)

    def _load(self, array: Array, position: tuple[Size, ...]) -> Any:
        if self._active is True and array.flags.c_contiguous and not _is_direct(position):
            offset = flatten(position, dense_strides(array.shape))
            if _is_direct((offset,)):  # A reshape's divisions have cancelled.
                array, position = array.reshape(-1), (offset,)
        steps = [[stride_along(size, index) for size in position] for index in self._indices]
        regular = all(isinstance(step, int) for row in steps for step in row)
        if regular and _is_direct(position) and position and self._active is True:
            # A view, so that transposing a large weight needs no index arrays.
            corner = array[tuple(slice(estimate(size), None) for size in position)]
            strides = [int(np.dot(static_shape(row), array.strides)) for row in steps]  # type: ignore[arg-type]
            bits = corner.view(f"u{array.itemsize}")
            view = np.lib.stride_tricks.as_strided(bits, self._shape, strides, writeable=False)
            return view.view(array.dtype)
        pairs = zip(position, array.shape, strict=True)
        clipped = [np.clip(self._size(i), 0, n - 1) for i, n in pairs]
        return array[tuple(clipped)]
