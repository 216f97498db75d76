"""Recurrent cells: states that pass through matrix products and a formula, step after step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mortise.compiler.dtypes import DType
from mortise.compiler.ir.scalar import Expr, Result
from mortise.compiler.ir.tensor import Procedure, Tensor, settled, tabulate
from mortise.compiler.sizes.symbolic import Size


class Phase(NamedTuple):
    """Multiplies a state by some matrices, then gives states new values, all at once."""

    source: int
    products: tuple[Result, ...]
    """The variables that stand for the products in `updates`."""
    updates: tuple[tuple[int, Expr], ...]


@dataclass(eq=False)
class Recurrence(Procedure):
    """`[cells, batch, steps + states, units]`: state 0 after each step, then each state's last.

    The operands are each state's first value, each term, and each phase's matrices, as `Cell`
    describes them. In the phases' formulas, `Result` nodes are the variables.
    """

    states: tuple[Result, ...]
    terms: tuple[Result, ...]
    phases: tuple[Phase, ...]

    is_interpreted = False


class QuantisedRecurrence(Recurrence):
    """Has one phase, whose matrices are int8. Three more operands `[cells, count * units]` give
    each of their rows a zero point, the sum of its bytes, and a scale.

    Each sequence's state is quantised to uint8 by its own range before it is multiplied, as
    `DynamicQuantizeLinear` would.
    """


class Cell:
    """Builds a `Recurrence` of independent cells, each with its own matrices.

    Its methods give variables: scalar expressions for one unit of one sequence at one step.
    """

    def __init__(self, cells: Size, steps: Size, batch: Size, units: Size) -> None:
        self._shape = cells, steps, batch, units
        self._states: dict[Result, Tensor] = {}
        self._terms: dict[Result, Tensor] = {}
        self._matrices: list[Tensor] = []
        self._quantisation: Sequence[Tensor] = ()
        self._phases: list[Phase] = []
        self._variables = 0

    def _variable(self, dtype: DType) -> Result:
        self._variables += 1
        return Result(self._variables, dtype, ())

    def _number_of(self, state: Expr) -> int:
        return list[Expr](self._states).index(state)

    def state(self, first: Tensor) -> Expr:
        """A state that starts as `[cells, batch, units]`."""
        variable = self._variable(first.dtype)
        self._states[variable] = first
        return variable

    def term(self, values: Tensor) -> Expr:
        """The element of `[cells, steps, batch, units]`."""
        variable = self._variable(values.dtype)
        self._terms[variable] = values
        return variable

    def multiply(self, state: Expr, matrices: Tensor, *quantisation: Tensor) -> Sequence[Expr]:
        """Start a phase with the state's products with `[cells, count, units, units]`, in which
        the last axis is the one summed over. `QuantisedRecurrence` describes the rest."""
        self._quantisation = quantisation
        assert isinstance(matrices.shape[1], int)
        products = tuple(self._variable(state.dtype) for _ in range(matrices.shape[1]))
        self._matrices.append(matrices)
        self._phases.append(Phase(self._number_of(state), products, ()))
        return products

    def update(self, values: Mapping[Expr, Expr]) -> None:
        """End the phase."""
        updates = tuple((self._number_of(state), new) for state, new in values.items())
        self._phases[-1] = self._phases[-1]._replace(updates=updates)

    def run(self) -> tuple[Tensor, list[Tensor]]:
        """The first state after each step, shaped like a term, and each state's last value."""
        cells, steps, batch, units = self._shape
        firsts = list(self._states.values())
        if 0 in self._shape:
            return tabulate(self._shape, lambda at: firsts[0][at[0], *at[2:]]), firsts
        operands = (*firsts, *self._terms.values(), *self._matrices, *self._quantisation)
        kind = QuantisedRecurrence if self._quantisation else Recurrence
        form = kind(operands, tuple(self._states), tuple(self._terms), tuple(self._phases))
        both = Tensor(settled((cells, batch, steps + len(firsts), units)), firsts[0].dtype, form)

        def last(number: int) -> Tensor:
            return tabulate(firsts[0].shape, lambda at: both[*at[:2], steps + number, at[2]])

        history = tabulate(self._shape, lambda at: both[at[0], at[2], at[1], at[3]])
        return history, [last(number) for number in range(len(firsts))]
