"""Holds the bounds against each value that the emitted instructions compute, in exact integers."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mortise.compiler.compilation import Compilation
from mortise.compiler.ir.interpreter import interpret
from mortise.compiler.ir.scalar import at_least, size_value
from mortise.compiler.ir.tensor import tabulate
from mortise.compiler.kernel.builder import KernelBuilder
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.bounds import IndexOverflow, require_exact
from mortise.compiler.sizes.evaluation import evaluate
from mortise.compiler.sizes.guard_set import GuardSet
from tests.compiler.sizes.test_symbolic import COLUMN, INDICES, MANY, ROW, SYMBOLS, compute, trees

_INSTRUCTIONS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "minimum": min,
    "maximum": max,
    "less": operator.lt,
    "less_equal": operator.le,
    "xor": operator.xor,
    "select": lambda condition, a, b: a if condition else b,
    # As the Simd provider divides vectors.
    "divide_unsigned": lambda a, b: int(float(a) / float(b)) if b else 0,
}
_LENGTHS = st.sampled_from([1, 2, 7, 1080, 1913, 65_537, 2**31 - 1, 2**39])


class Calculator(KernelBuilder):
    """Executes each instruction as it is recorded, and wraps round as a machine does."""

    def __init__(self, values):
        super().__init__()
        self.values, self.largest = values, 0

    def number(self, exact):
        self.largest = max(self.largest, abs(exact))
        return self.value(exact)

    def size(self, size):
        self.integers.computed[size] = None
        return self.number(evaluate(size, self.values.get))

    def compute(self, operation, dtype, lanes, *operands, detail=None):
        exact = _INSTRUCTIONS[operation](*(x.constant for x in operands))
        return self.value(exact, dtype) if dtype.kind == "b" else self.number(exact)

    def bound(self, magnitudes):
        return max((evaluate(size, self.values.get) for size in magnitudes), default=0)


@st.composite
def situations(draw):
    values = {symbol: draw(_LENGTHS) for symbol in SYMBOLS}
    last = values[ROW.extent] - 1
    row = draw(st.sampled_from([0, last]) | st.integers(0, last))
    return values | {ROW: row, COLUMN: draw(st.integers(0, 3))}


def emitter_at(values):
    k = Calculator(values)
    return Emitter(k).at({index: k.value(values[index]) for index in INDICES})


@MANY
@given(trees(*SYMBOLS, *INDICES, *INDICES), situations())
def test_no_instruction_exceeds_the_magnitudes(tree, values):
    at = emitter_at(values)
    at.size(compute(tree))
    assert at.k.largest <= at.k.bound(at.k.integers.magnitudes())


@MANY
@given(trees(*SYMBOLS, *INDICES, *INDICES, 2**45), situations())
def test_a_result_is_right_if_the_exact_magnitudes_fit(tree, values):
    at, wanted = emitter_at(values), compute(tree, values)
    found = at.size(compute(tree)).constant
    if at.k.bound(at.k.integers.exact_magnitudes()) < 2**63:
        assert (found - wanted) % 2**64 == 0
    sign = at.value(at_least(compute(tree), 0)).constant
    if at.k.bound(at.k.integers.exact_magnitudes()) < 2**63:
        assert sign == (wanted >= 0)


def test_later_runs_are_held_to_the_bounds():
    guards = GuardSet()
    with Compilation(guards).active():
        side = guards.add_shape_hint(5)
        require_exact([side * side * side, side])
    assert [guards.matcher()([n]) for n in (2**20, 2**21)] == [(2**20,), None]


def test_only_a_bound_that_overflows_alone_is_refused():
    require_exact([2**63 - 1, 2**62])
    with pytest.raises(IndexOverflow):
        require_exact([2**63])


def test_the_interpreter_divides_what_passes_64_bits():
    factor, divisor = 2**70 + 1, 1_000_003
    x = tabulate([9], lambda at: size_value(at[0] * factor % divisor))
    np.testing.assert_array_equal(interpret([x])[0], [n * factor % divisor for n in range(9)])
