"""Turns scalar expressions into a kernel's instructions, for one element or a vector of them.

This is the one mechanism by which anything is fused: a kernel decides where it stands, and asks
for the value of an expression there.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from mortise.compiler.dtypes import F32, FLOATS_16, I32, I64, INTEGERS, working_type
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import (
    Const,
    Expr,
    NonNegative,
    RangeCheck,
    Read,
    Result,
    SizeValue,
    conjuncts,
    find,
    when,
)
from mortise.compiler.kernel import elementary, strided, vector_math
from mortise.compiler.kernel.builder import Int, KernelBuilder, Memory, Value
from mortise.compiler.kernel.conversions import convert, from_storage, storage_type, to_storage
from mortise.compiler.sizes.indexing import stride_along
from mortise.compiler.sizes.symbolic import (
    Atom,
    Index,
    Lookup,
    Min,
    Quotient,
    Remainder,
    Size,
    SymInt,
    nonnegative,
    product,
    varies,
    within,
)

_LONGEST_STEP = 1 << 20
"""Times the lanes, it fits 32 bits."""


@dataclass(frozen=True)
class Emitter:
    """A position in a kernel's loops. It remembers what it has computed, so an emitter made
    inside a loop or branch must not be used after it."""

    k: KernelBuilder
    indices: Mapping[Size, Int] = field(default_factory=dict)
    along: Index | None = None
    """The index that the lanes step through, starting from its value in `indices`."""
    lanes: int = 1
    mask: Value | None = None
    """The lanes in use, if not all. At least one is."""
    results: Mapping[int, Value] = field(default_factory=dict)
    known: dict[Expr | SymInt, Value] = field(default_factory=dict)

    def at(self, indices: Mapping[Any, Int]) -> Emitter:
        """The emitter for other values of some indices."""
        known = {key: value for key, value in self.known.items() if key.indices.isdisjoint(indices)}
        return replace(self, indices={**self.indices, **indices}, known=known)

    def vector(self, index: Size, first: Int, lanes: int, mask: Value | None = None) -> Emitter:
        """The emitter for `lanes` steps of an index at once. An axis of length 1 has no index."""
        along = index if isinstance(index, Index) else None
        return replace(self.at({index: first}), along=along, lanes=lanes, mask=mask)

    @contextmanager
    def nested_loops(self, indices: Sequence[Index]) -> Iterator[Emitter]:
        k = self.k
        with ExitStack() as loops:
            yield self.at({i: loops.enter_context(k.loop(0, k.size(i.extent))) for i in indices})

    def given(self, number: int, value: Value) -> Emitter:
        """The emitter in which `result(number)` is known."""
        return replace(self, results={**self.results, number: value}, known=dict(self.known))

    def hoist(self, expr: Expr, loops: Collection[Size]) -> None:
        """Compute now whatever part of `expr` stays the same inside loops over these indices."""
        pending, seen = [expr], set()
        while pending:
            part = pending.pop()
            if part.indices.isdisjoint(loops) and self._knows_results_in(part):
                self.value(part)
            elif part not in seen and part.operation != "when":
                seen.add(part)
                pending += part.operands

    def _knows_results_in(self, expr: Expr) -> bool:
        """The result of a product with one output has no index, but is not known before its sum."""
        return all(result.number in self.results for result in find(Result, expr))

    def value(self, expr: Expr) -> Value:
        """In the working type, and with a single lane if all lanes are alike."""
        if expr not in self.known:
            self.known[expr] = self._compute(expr)
        return self.known[expr]

    def assign(self, target: Read, expr: Expr) -> None:
        if expr.operation == "cast" and expr.dtype in FLOATS_16 and expr.operands[0].dtype == F32:
            expr = expr.operands[0]  # Storing rounds it anyway.
        self.store(target, self.value(expr))

    def store(self, target: Read, value: Value) -> None:
        """Write to the place that `target` reads."""
        memory, offset = self._memory(target), target.offset
        bits = to_storage(value, target.dtype)
        if self.along is None or self.along not in target.indices:
            memory.store(self.size(offset), bits.shuffle([0]) if bits.lanes > 1 else bits)
        elif (stride := stride_along(offset, self.along)) == 1:
            memory.store(self._first(offset, 1), bits.splat(self.lanes), self.mask)
        elif strided.is_short(stride, memory, self.lanes):
            start = memory.at(self._first(offset, stride))
            strided.store(start, stride, bits.splat(self.lanes), self.mask)
        else:
            memory.store(self.size(offset), bits, self.mask)

    def size(self, size: Size) -> Int:
        if isinstance(size, int) or not varies(size):
            return self.k.size(size)
        if size in self.known:
            return self.known[size]
        self.k.integers.computed[size] = None
        value = self._atom(size) if isinstance(size, Atom) else self._polynomial(size)
        if isinstance(value, Value):
            self.known[size] = value
        return value

    def _polynomial(self, formula: SymInt) -> Int:
        factors: dict[tuple[Atom, ...], Size] = defaultdict(int)
        for monomial, factor in formula.terms:
            moving = tuple(atom for atom in monomial if varies(atom))
            factors[moving] += factor * product(atom for atom in monomial if atom not in moving)
        result: Int = 0
        # Outer indices first, so that the partial sums can leave the inner loops.
        for moving in sorted(factors, key=self._depth):
            term = self.k.size(factors[moving])
            for atom in moving:
                term = self.size(atom) * term
            result = result + term
        return result

    def _depth(self, atoms: tuple[Atom, ...]) -> int:
        loops = list(self.indices)
        return max((loops.index(i) for atom in atoms for i in atom.indices), default=-1)

    def _atom(self, atom: Atom) -> Int:
        k = self.k
        if isinstance(atom, Index):
            first = self.indices[atom]
            return k.lane_numbers(self.lanes, k.index_type) + first if atom is self.along else first
        if isinstance(atom, Lookup):
            return self.value(atom.operands[0]).cast(k.index_type)
        a, b = map(self.size, atom.operands)
        k.integers.note_operands(atom)
        if not isinstance(atom, Quotient | Remainder):
            return k.min(a, b) if isinstance(atom, Min) else k.max(a, b)
        if isinstance(a, int) or nonnegative(atom.operands[0]):
            quotient = a // b if not isinstance(a, int) or a >= 0 else -1 - (-1 - a) // b
        else:
            quotient = where(a < 0, ~(~a // b), a // b)
        return quotient if isinstance(atom, Quotient) else a - quotient * b

    def _first(self, offset: Size, stride: Size) -> Int:
        """The offset of the first lane."""
        assert self.along is not None
        self.k.integers.computed[offset] = None
        start = self.size(offset - stride * self.along)
        return start + self.indices[self.along] * self.size(stride)

    def _memory(self, read: Read) -> Memory:
        return self.k.buffer(read.slot, storage_type(read.dtype))

    def _compute(self, expr: Expr) -> Value:
        k = self.k
        match expr:
            case Const():
                return k.value(expr.value, working_type(expr.dtype))
            case SizeValue():
                return k.value(self.size(expr.sizes[0])).cast(I64)
            case NonNegative():
                return self._is_nonnegative(expr.sizes[0])
            case Result():
                return self.results[expr.number]
            case Read():
                return from_storage(self._read(expr), expr.dtype)
            case Expr(operation="when"):
                return self._choose(expr)
            case RangeCheck():
                return self._check(expr)
        operands = [self.value(operand) for operand in expr.operands]
        if expr.operation == "cast":
            return convert(operands[0], expr.dtype)
        if expr.operation == "bitcast":
            bits = to_storage(operands[0], expr.operands[0].dtype)
            return from_storage(bits.bitcast(storage_type(expr.dtype)), expr.dtype)
        return operate(expr.operation, *operands)

    def _is_nonnegative(self, size: Size) -> Value:
        """Along the lanes, it is one comparison in 32 bits, whatever the width of an index."""
        k = self.k
        k.integers.compared[size] = None
        stride = stride_along(size, self.along) if self.along else None
        if (
            k.index_type == I32
            or not isinstance(stride, int)
            or not 0 < abs(stride) < _LONGEST_STEP
        ):
            return k.value(self.size(size)) >= 0
        reach = abs(stride) * self.lanes
        first = k.value(self._first(size, stride)).maximum(-reach).minimum(reach)
        return k.lane_numbers(self.lanes) * -stride <= first.cast(I32)

    def _read(self, read: Read) -> Value:
        memory, offset = self._memory(read), read.offset
        if self.along is None or self.along not in read.indices:
            return memory.load(self.size(offset))
        stride = stride_along(offset, self.along)
        if stride == 1:
            return memory.load(self._first(offset, 1), self.lanes, self.mask)
        if strided.is_short(stride, memory, self.lanes):
            start = memory.at(self._first(offset, stride))
            return strided.load(start, stride, self.lanes, self.mask)
        if isinstance(stride, Min) and within(stride, 2) and self.mask is None:
            # A broadcast that is decided at run time has a stride of 0 or 1.
            first = self._first(offset, stride)
            result = self.k.variable(memory.load(first).splat(self.lanes))
            with self.k.when(self.k.value(self.size(stride)).equals(1)):
                result.value = memory.load(first, self.lanes)
            return result.value
        return memory.load(self.size(offset), mask=self.mask)

    def _choose(self, expr: Expr) -> Value:
        k = self.k
        test, chosen, otherwise = expr.operands
        own = [part for part in conjuncts(test) if self.along in part.indices]
        shared = [part for part in conjuncts(test) if part not in own]
        if shared and own and isinstance(otherwise, Const):
            # A branch for what all lanes share leaves a mask that many loads can use.
            self.value(varying := reduce(operator.and_, own))
            inner = when(varying, chosen, otherwise)
            return self.value(when(reduce(operator.and_, shared), inner, otherwise))
        condition = self.value(expr.operands[0])
        lanes = self.lanes if self.along in expr.indices else 1
        # A constant side comes first, so that nothing has to wait for the other side's load.
        first = next((side for side in (otherwise, chosen) if isinstance(side, Const)), None)
        zero = k.value(0, working_type(expr.dtype))
        result = k.variable((zero if first is None else self.value(first)).splat(lanes))
        for taken, side in zip((condition, ~condition), expr.operands[1:], strict=True):
            if side is first:
                continue
            mask = self.mask
            if taken.lanes > 1:
                mask = taken = taken if mask is None else taken & mask
            if isinstance(side, Read) and taken.lanes > 1 and self.along in side.indices:
                value = from_storage(replace(self, mask=mask)._read(side), side.dtype)
                result.value = where(taken, value, result.value)
                continue
            # With no lane on, even a load that all lanes share may be out of range.
            with k.when(taken.reduce_lanes("or")):
                value = replace(self, mask=mask, known=dict(self.known)).value(side)
                result.value = where(taken, value, result.value) if taken.lanes > 1 else value
        return result.value

    def _check(self, expr: RangeCheck) -> Value:
        position = self.value(expr.operands[0])
        extent = self.k.value(self.size(expr.sizes[0])).cast(I64)
        outside = (position < 0) | (position >= extent)
        counted = outside & self.mask if self.mask is not None and outside.lanes > 1 else outside
        with self.k.when(counted.reduce_lanes("or")):
            wrong = where(counted, position, -(2**63)).reduce_lanes("maximum")
            self.k.fail_check(int(expr.error), wrong, extent.reduce_lanes("maximum"))
        return where(outside, 0, position)


def operate(operation: str, *operands: Value) -> Value:
    """An operation of the loop IR, defined for all operands."""
    a, b = operands[0], operands[-1]
    if a.dtype == F32 and operation in vector_math.FUNCTIONS:
        return vector_math.FUNCTIONS[operation](a)
    is_cpu = a.kernel.has_scalar_library
    if is_cpu and (function := elementary.FUNCTIONS.get(a.dtype, {}).get(operation)):
        return function(*operands)
    if a.dtype in INTEGERS and operation in ("divide", "remainder"):
        # Dividing by 0, or the lowest integer by -1, would stop the process.
        flips = b.equals(-1) if a.dtype.kind == "i" else b.differs(b)
        divisor = where(b.equals(0) | flips, 1, b)
        if is_cpu and b.constant is None and max(a.lanes, b.lanes) > 1:
            result = elementary.integer_quotient(a, divisor)
            result = result if operation == "divide" else a - result * divisor
        else:
            result = a.call(operation, divisor)
        return where(b.equals(0), 0, where(flips, -a, result)) if operation == "divide" else result
    if operation in ("shift_left", "shift_right"):
        width = 8 * a.dtype.itemsize
        beyond = a >> (width - 1) if operation == "shift_right" and a.dtype.kind == "i" else a & 0
        return where((b >= 0) & (b < width), a.call(operation, b & (width - 1)), beyond)
    return a.apply(operation, *operands)
