"""The language that kernels are written in.

A kernel is a Python function that runs once, at compile time, and records instructions:
operators on values compute, `with` blocks become loops and branches, and Python's own loops
unroll. A value has 1 or more lanes; single lanes and Python numbers are splatted to fit.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from mortise.compiler.dtypes import BOOL, I32, I64, INTEGERS, DType, Number, representable
from mortise.compiler.ir.arithmetic import Arithmetic, operand_type, result_type
from mortise.compiler.sizes.bounds import Integers
from mortise.compiler.sizes.symbolic import Size

T = TypeVar("T")
R = TypeVar("R")


@dataclass(eq=False, slots=True)
class Instruction:
    operation: str
    result: Any
    """A `Value`, a `Memory`, a `Variable` or None, as the operation decides."""
    operands: tuple[Any, ...]
    detail: Any = None
    blocks: Sequence[list[Instruction]] = ()


class Value(Arithmetic):
    """A number in registers. Unlike in the loop IR, its operations are the bare instructions:
    an integer division by zero or a shift past the width is the kernel's to avoid."""

    def __init__(
        self, kernel: KernelBuilder, dtype: DType, lanes: int, constant: Any = None
    ) -> None:
        self.kernel = kernel
        self.dtype = dtype
        self.lanes = lanes
        self.constant: Number | tuple[Number, ...] | None = constant
        self.number = kernel.next_number() if constant is None else -1

    def apply(self, operation: str, *operands: Any, dtype: DType | None = None) -> Value:
        k = self.kernel
        common = operand_type(operation, operands)
        if common in INTEGERS and operation in ("add", "multiply"):
            neutral = int(operation == "multiply")
            if any(isinstance(x, int) and x == neutral for x in operands):
                return self
        lanes = max(x.lanes for x in operands if isinstance(x, Value))
        values = [k.value(x, common).splat(lanes) for x in operands]
        return k.compute(operation, result_type(operation, common, dtype), lanes, *values)

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"{self.lanes} lanes do not fit {lanes}")
        if self.constant is not None:
            return Value(self.kernel, self.dtype, lanes, self.constant)
        return self.kernel.compute("splat", self.dtype, lanes, self)

    def multiply_add(self, factor: Value | Number, addend: Value | Number) -> Value:
        """`self * factor + addend`, rounded once where the machine can."""
        return self.apply("multiply_add", self, factor, addend)

    def reinterpret(self, dtype: DType) -> Value:
        """The same bits, in lanes of another width."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.kernel.compute("bitcast", dtype, lanes, self)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """Lanes of `self` followed by those of `other`, by number."""
        second = self if other is None else other
        picks = tuple(picks)
        return self.kernel.compute("shuffle", self.dtype, len(picks), self, second, detail=picks)

    def reduce_lanes(self, combine: str) -> Value:
        """All lanes combined into one, always in the same order."""
        if self.dtype == BOOL and combine == "or" and self.lanes > 1:
            return self.kernel.compute("any", BOOL, 1, self)
        value = self
        while value.lanes > 1:
            half = value.lanes // 2
            value = value.shuffle(range(half)).call(combine, value.shuffle(range(half, 2 * half)))
        return value

    def __floordiv__(self, divisor: Int) -> Value:
        """For integers known not to be negative."""
        if isinstance(divisor, int) and divisor == 1:
            return self
        return self.apply("divide_unsigned", self, divisor)

    def __rfloordiv__(self, dividend: int) -> Value:
        return self.apply("divide_unsigned", dividend, self)


Int: TypeAlias = Value | int


class Variable:
    """A value that loops and branches can change."""

    def __init__(self, kernel: KernelBuilder, dtype: DType, lanes: int) -> None:
        self.kernel = kernel
        self.dtype = dtype
        self.lanes = lanes
        self.number = kernel.next_number()

    @property
    def value(self) -> Value:
        return self.kernel.compute("get", self.dtype, self.lanes, self)

    @value.setter
    def value(self, new: Value | Number) -> None:
        self.kernel.do("set", self, self.kernel.value(new, self.dtype).splat(self.lanes))


class Memory:
    """A pointer to elements of one type. Offsets count elements, and lanes that a mask turns
    off touch nothing and load as 0."""

    def __init__(self, kernel: KernelBuilder, dtype: DType, space: str = "global") -> None:
        self.kernel = kernel
        self.dtype = dtype
        self.space = space
        self.number = kernel.next_number()

    def at(self, offset: Int) -> Memory:
        if isinstance(offset, int) and offset == 0:
            return self
        moved = Memory(self.kernel, self.dtype, self.space)
        self.kernel.record(Instruction("advance", moved, (self, self.kernel.value(offset))))
        return moved

    def viewed(self, dtype: DType) -> Memory:
        view = Memory(self.kernel, dtype, self.space)
        self.kernel.record(Instruction("view", view, (self,)))
        return view

    def load(self, offset: Int = 0, lanes: int = 1, mask: Value | None = None) -> Value:
        """Neighbouring elements, or with a vector of offsets, one element for each."""
        if isinstance(offset, Value) and offset.lanes > 1:
            return self.kernel.compute("gather", self.dtype, offset.lanes, self, offset, mask)
        return self.kernel.compute("load", self.dtype, lanes, self.at(offset), mask)

    def store(self, offset: Int, value: Value | Number, mask: Value | None = None) -> None:
        value = self.kernel.value(value, self.dtype)
        if value.dtype != self.dtype:
            raise TypeError(f"cannot store {value.dtype} as {self.dtype}")
        if isinstance(offset, Value) and offset.lanes > 1:
            self.kernel.do("scatter", self, offset, value.splat(offset.lanes), mask)
        else:
            self.kernel.do("store", self.at(offset), value, mask)


class KernelBuilder:
    """One function's instructions. Each provider's subclass says where parameters come from."""

    index_type: DType = I64
    has_scalar_library = False
    """Whether the renderer computes functions such as `sin` one lane at a time."""
    has_half_conversion = False
    """Whether the renderer has `from_half` and `to_half`, between float32 and float16's bits."""

    def __init__(self) -> None:
        self.prologue: list[Instruction] = []
        self.body: list[Instruction] = []
        self.arguments: list[Value | Memory] = []
        self.integers = Integers()
        self._block = self.body
        self._numbers = itertools.count()

    def size(self, size: Size) -> Int:
        """A size that is the same throughout a run."""
        raise NotImplementedError

    def buffer(self, slot: int, dtype: DType) -> Memory:
        raise NotImplementedError

    def fail_check(self, check: int, value: Value, bound: Value) -> None:
        """Make the run fail, once it has ended. The first to fail leaves its value and bound."""
        raise NotImplementedError

    def has_scale(self, lanes: int) -> bool:
        """Whether there is `scale(x, n, keep)`: x times two to a whole float n, or else 0."""
        return False

    def has_masked_access(self, dtype: DType) -> bool:
        """Whether one instruction loads or stores a vector of this type under a mask."""
        return False

    def next_number(self) -> int:
        return next(self._numbers)

    def record(self, instruction: Instruction) -> None:
        self._block.append(instruction)

    def compute(
        self, operation: str, dtype: DType, lanes: int, *operands: Any, detail: Any = None
    ) -> Value:
        result = Value(self, dtype, lanes)
        self.record(Instruction(operation, result, operands, detail))
        return result

    def intrinsic(self, name: str, dtype: DType, lanes: int, *operands: Value) -> Value:
        """The result of one of LLVM's intrinsics, which has the given type."""
        return self.compute("intrinsic", dtype, lanes, *operands, detail=name)

    def do(self, operation: str, *operands: Any, detail: Any = None) -> None:
        self.record(Instruction(operation, None, operands, detail))

    def value(self, x: Value | Number, dtype: DType | None = None, lanes: int = 1) -> Value:
        """`x` itself, or a constant: of the index type unless another is given."""
        if isinstance(x, Value):
            return x
        dtype = self.index_type if dtype is None else dtype
        return Value(self, dtype, lanes, representable(x, dtype))

    def lane_numbers(self, lanes: int, dtype: DType = I32) -> Value:
        return Value(self, dtype, lanes, tuple(range(lanes)) if lanes > 1 else 0)

    def first_lanes(self, count: Int, lanes: int) -> Value:
        """A mask with the first `count` lanes on."""
        return self.lane_numbers(lanes) < self.value(self.min(count, lanes)).cast(I32)

    def min(self, a: Int, b: Int) -> Int:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.value(a).minimum(b)

    def max(self, a: Int, b: Int) -> Int:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.value(a).maximum(b)

    def variable(self, initial: Value | int) -> Variable:
        start = self.value(initial)
        variable = Variable(self, start.dtype, start.lanes)
        self.prologue.append(Instruction("declare", variable, ()))
        variable.value = start
        return variable

    @contextmanager
    def _inside(self, block: list[Instruction]) -> Iterator[None]:
        outer, self._block = self._block, block
        try:
            yield
        finally:
            self._block = outer

    def interleaved(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """`work` for each item, with their instructions taking turns. None may depend on another.

        A core looks only so far ahead, and would otherwise wait on one long chain at a time.
        """
        blocks: list[list[Instruction]] = []
        results = []
        for item in items:
            blocks.append([])
            with self._inside(blocks[-1]):
                results.append(work(item))
        self._block += (x for turn in itertools.zip_longest(*blocks) for x in turn if x is not None)
        return results

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Record at the start of the function, so that the results are valid everywhere."""
        with self._inside(self.prologue):
            yield

    @contextmanager
    def loop(self, start: Int, stop: Int, step: Int = 1) -> Iterator[Value]:
        counter = Value(self, self.index_type, 1)
        loop = Instruction("loop", counter, tuple(map(self.value, (start, stop, step))), None, [[]])
        self.record(loop)
        with self._inside(loop.blocks[0]):
            yield counter

    @contextmanager
    def forever(self) -> Iterator[None]:
        """A loop that ends by `leave_if`."""
        loop = Instruction("forever", None, (), None, [[]])
        self.record(loop)
        with self._inside(loop.blocks[0]):
            yield

    def leave_if(self, condition: Value) -> None:
        """Leave the innermost loop."""
        self.do("leave_if", condition)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        branch = Instruction("branch", None, (condition,), None, [[], []])
        self.record(branch)
        with self._inside(branch.blocks[0]):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Directly after a `when` block."""
        branch = self._block[-1]
        assert branch.operation == "branch", "otherwise() must follow when()"
        with self._inside(branch.blocks[1]):
            yield
