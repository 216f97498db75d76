"""RNN, GRU and LSTM: one product for all steps' inputs, then the recurrence."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from mortise.compiler.dtypes import BOOL, FLOATS, I32, working_type
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.anchors import matmul
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import narrow, reshape, swap_last_axes, transpose
from mortise.compiler.ir.recurrence import Cell
from mortise.compiler.ir.scalar import Expr, at_least, checked, constant, size_value
from mortise.compiler.ir.tensor import Tensor, full, tabulate
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size
from mortise.ops.activations import hard_sigmoid_of, sigmoid_of, softplus_of
from mortise.ops.arguments import widened
from mortise.ops.checks import check_message, require_count, require_rank, require_shape
from mortise.ops.table import op

Function = Callable[[Expr], Expr]


class _Activation(NamedTuple):
    function: Callable[..., Expr]
    defaults: tuple[float, ...] = ()
    """For alpha, then beta, as far as it takes them. These are onnxruntime's."""


_ACTIVATIONS = {
    "relu": _Activation(lambda x: x.maximum(0)),
    "tanh": _Activation(lambda x: x.call("tanh")),
    "sigmoid": _Activation(sigmoid_of),
    "affine": _Activation(lambda a, b, x: x * a + b, (0, 0)),
    "leakyrelu": _Activation(lambda a, x: where(x < 0, x * a, x), (0.01,)),
    "thresholdedrelu": _Activation(lambda a, x: where(x > a, x, 0), (0,)),
    "scaledtanh": _Activation(lambda a, b, x: (x * b).call("tanh") * a, (0, 0)),
    "hardsigmoid": _Activation(lambda a, b, x: hard_sigmoid_of(x, a, b), (0.2, 0.5)),
    "elu": _Activation(lambda a, x: where(x < 0, x.call("expm1") * a, x), (1,)),
    "softsign": _Activation(lambda x: x / (1 + abs(x))),
    "softplus": _Activation(softplus_of),
}

DIRECTIONS = "forward", "reverse", "bidirectional"
_recurrent = partial(
    op,
    dtypes=FLOATS | {I32},
    choices={"direction": DIRECTIONS, "layout": (0, 1)},
)


@dataclass(frozen=True, kw_only=True)
class RecurrentAttributes:
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0

    def functions(self, names: Sequence[str]) -> Iterator[Function]:
        """Each function takes the next alpha and beta only if it has a use for them."""
        supplies = iter(self.activation_alpha), iter(self.activation_beta)
        for name in names:
            if name.lower() not in _ACTIVATIONS:
                raise InvalidArgument(f"there is no activation {name!r}")
            function, defaults = _ACTIVATIONS[name.lower()]
            yield partial(function, *map(next, supplies, defaults))


@dataclass
class Layer:
    """What the three operators share. Their inputs are as in layout 0 once it is made."""

    x: Tensor
    weights: Tensor
    recurrent: Tensor
    biases: Tensor | None
    lengths: Tensor | None
    gates: int
    given: RecurrentAttributes

    def __post_init__(self) -> None:
        self.clip, self.layout, units = self.given.clip, self.given.layout, self.given.hidden_size
        require_rank(self.x, "X", 3, 3)
        require_rank(self.recurrent, "R", 3, 3)
        if self.gates == 1 and self.clip is not None and self.clip < 0:
            self.clip = None  # Only onnxruntime's RNN takes a clip below 0 for none, or allows 0.
        if self.gates > 1 and self.clip is not None and not self.clip > 0:
            raise InvalidArgument(f"its clip is {self.clip}, but has to be positive")
        self.x = self._as_laid_out(self.x)
        self.steps, self.batch, features = self.x.shape
        self.cells = 2 if self.given.direction == "bidirectional" else 1
        self.units = self.recurrent.shape[2] if units is None else units
        rows = self.gates * self.units
        require_shape(self.weights, (self.cells, rows, features), "W")
        require_shape(self.recurrent, (self.cells, rows, self.units), "R")
        if self.biases is not None:
            require_shape(self.biases, (self.cells, 2 * rows), "B")
        if self.lengths is not None:
            require_shape(self.lengths, (self.batch,), "sequence_lens")
        self.cell = Cell(self.cells, self.steps, self.batch, self.units)
        self.dtype = working_type(self.x.dtype)
        self._is_running = constant(True, BOOL)
        if self.lengths is not None:
            self._is_running = self._term(lambda at: self._within(self._time(*at[:2]), at[2]))

    def _as_laid_out(self, x: Tensor) -> Tensor:
        return transpose(x, (1, 0, 2)) if self.layout else x

    def _time(self, cell: Size, step: Size) -> Size:
        """Also the other way round. A backward cell waits until its sequence has begun."""
        backward = 1 if self.given.direction == "reverse" else cell
        return step + backward * (self.steps - 1 - 2 * step)

    def _within(self, time: Size, sequence: Size) -> Expr:
        if self.lengths is None:
            return constant(True, BOOL)
        message = check_message("a sequence length is negative, or greater than that of X")
        return size_value(time) < checked(self.lengths[sequence,], self.steps + 1, message)

    def _term(self, element: Callable[[Shape], Expr]) -> Expr:
        return self.cell.term(tabulate((self.cells, self.steps, self.batch, self.units), element))

    def per_unit(self, vectors: Tensor | None, number: int) -> Expr:
        """The n-th of the vectors that lie end to end in `[cells, count * units]`."""
        if vectors is None:
            return constant(0, self.dtype)
        return self._term(lambda at: vectors[at[0], number * self.units + at[3]].cast(self.dtype))

    def project(self, matrix: Tensor) -> Tensor:
        """X times all cells' W side by side."""
        return matmul(widened(self.x), widened(matrix))

    def inputs(self, *, biased: int) -> list[Expr]:
        """Each gate's part from X, with W's bias, and for the first `biased` gates R's too."""
        rows = self.gates * self.units
        matrix = reshape(self.weights, (self.cells * rows, self.x.shape[2]))
        products = self.project(swap_last_axes(matrix))

        def element(gate: int, at: Shape) -> Expr:
            cell, step, sequence, unit = at
            row = gate * self.units + unit
            value = products[self._time(cell, step), sequence, cell * rows + row]
            if self.biases is not None:
                for half in range(2 if gate < biased else 1):
                    value += self.biases[cell, half * rows + row].cast(self.dtype)
            return value

        return [self._term(partial(element, gate)) for gate in range(self.gates)]

    def state(self, first: Tensor | None = None, name: str = "") -> Expr:
        shape = self.cells, self.batch, self.units
        if first is None:
            return self.cell.state(full(shape, 0, self.dtype))
        require_shape(first, (shape[1], shape[0], shape[2]) if self.layout else shape, name)
        first = self._as_laid_out(widened(first))
        return self.cell.state(tabulate(shape, first.__getitem__))

    def multiply(self, state: Expr, gates: range) -> Sequence[Expr]:
        rows = narrow(self.recurrent, 1, gates.start * self.units, len(gates) * self.units)
        shape = self.cells, len(gates), self.units, self.units
        return self.cell.multiply(state, reshape(widened(rows), shape))

    def activations(self, *defaults: str) -> list[Function]:
        """The functions of whichever cell is at work."""
        count, names = len(defaults), self.given.activations or defaults * self.cells
        if count == 1 and len(names) == 2:  # RNN's default names two even for one direction.
            names = names[: self.cells]
        functions = list(self.given.functions(names))
        require_count(len(functions), count * self.cells, "activations")
        if self.cells == 1:
            return list(functions)
        backward = self._term(lambda at: at_least(at[0], 1))

        def either(number: int, x: Expr) -> Expr:
            return where(backward, functions[count + number](x), functions[number](x))

        return [partial(either, number) for number in range(count)]

    def clipped(self, x: Expr) -> Expr:
        return x if self.clip is None else x.maximum(-self.clip).minimum(self.clip)

    def finish(self, values: dict[Expr, Expr]) -> list[Tensor]:
        """Y, and the last value of each of these states."""
        self.cell.update({old: where(self._is_running, new, old) for old, new in values.items()})
        history, lasts = self.cell.run()

        def output(at: Shape) -> Expr:
            time, cell, sequence, unit = at
            value = history[cell, self._time(cell, time), sequence, unit]
            return where(self._within(time, sequence), value, 0).cast(self.x.dtype)

        def last(state: Tensor) -> Tensor:
            # As in onnxruntime, a sequence of length 0 ends in zeros.
            kept = tabulate(state.shape, lambda at: where(self._within(0, at[1]), state[at], 0))
            return self._as_laid_out(kept.cast(self.x.dtype))

        y = tabulate((self.steps, self.cells, self.batch, self.units), output)
        return [transpose(y, (2, 0, 1, 3)) if self.layout else y, *map(last, lasts[: len(values)])]


@_recurrent("RNN", outputs=2)
def rnn(
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    given: RecurrentAttributes,
) -> list[Tensor]:
    layer = Layer(X, W, R, B, sequence_lens, 1, given)
    (f,) = layer.activations("Tanh")
    hidden = layer.state(initial_h, "initial_h")
    (from_input,), (from_hidden,) = layer.inputs(biased=1), layer.multiply(hidden, range(1))
    return layer.finish({hidden: f(layer.clipped(from_input + from_hidden))})


@_recurrent("GRU", outputs=2)
def gru(
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    given: RecurrentAttributes,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    layer = Layer(X, W, R, B, sequence_lens, 3, given)
    f, g = layer.activations("Sigmoid", "Tanh")
    hidden = layer.state(initial_h, "initial_h")
    inputs = layer.inputs(biased=2 if linear_before_reset else 3)
    products = layer.multiply(hidden, range(3 if linear_before_reset else 2))
    update, reset = (f(layer.clipped(inputs[gate] + products[gate])) for gate in range(2))
    if linear_before_reset:
        from_hidden = reset * (products[2] + layer.per_unit(B, 5))
    else:
        kept_update, reset_hidden = layer.state(), layer.state()
        layer.cell.update({kept_update: update, reset_hidden: reset * hidden})
        update, (from_hidden,) = kept_update, layer.multiply(reset_hidden, range(2, 3))
    candidate = g(layer.clipped(inputs[2] + from_hidden))
    return layer.finish({hidden: (1 - update) * candidate + update * hidden})


@_recurrent("LSTM", outputs=3)
def lstm(
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    P: Tensor | None = None,
    *,
    given: RecurrentAttributes,
    input_forget: int = 0,
) -> list[Tensor]:
    layer = Layer(X, W, R, B, sequence_lens, 4, given)
    return lstm_outputs(layer, initial_h, initial_c, P, input_forget)


def lstm_outputs(
    layer: Layer,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    P: Tensor | None,
    input_forget: int,
) -> list[Tensor]:
    if P is not None:
        require_shape(P, (layer.cells, 3 * layer.units), "P")
    f, g, h = layer.activations("Sigmoid", "Tanh", "Tanh")
    hidden, memory = layer.state(initial_h, "initial_h"), layer.state(initial_c, "initial_c")
    inputs, products = layer.inputs(biased=4), layer.multiply(hidden, range(4))

    def gate(number: int, seen: Expr) -> Expr:
        value = inputs[number] + products[number]
        return f(layer.clipped(value if P is None else value + layer.per_unit(P, number) * seen))

    admitted = gate(0, memory)
    kept = 1 - admitted if input_forget else gate(2, memory)
    new_memory = kept * memory + admitted * g(layer.clipped(inputs[3] + products[3]))
    return layer.finish({hidden: gate(1, new_memory) * h(new_memory), memory: new_memory})
