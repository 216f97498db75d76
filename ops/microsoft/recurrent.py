"""An LSTM whose weights are bytes, and whose input and state are quantised as it runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from mortise.compiler.dtypes import F32, I8, I32, I64, U8
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import broadcast_to, reduce, reshape, swap_last_axes
from mortise.compiler.ir.procedures import arange
from mortise.compiler.ir.quantisation import BYTES, as_signed, parameter
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.ir.tensor import Tensor
from mortise.ops.checks import require_rank, require_shape
from mortise.ops.foreign import foreign_op
from mortise.ops.quantisation import quantise_by_range
from mortise.ops.quantised_products import matmul_integer
from mortise.ops.recurrent import DIRECTIONS, Layer, RecurrentAttributes, lstm_outputs


@dataclass
class _QuantisedLayer(Layer):
    parameters: dict[str, Tensor]
    """The scales and zero points, by their names in the schema."""

    def _per_row(self, name: str) -> Tensor:
        """As `[cells, rows]`, also if a cell has only one."""
        values, shape = self.parameters[name], (self.cells, self.gates * self.units)
        require_rank(values, name, 1, 2)
        require_shape(values, shape[: values.rank], name)
        return broadcast_to(values if values.rank == 2 else reshape(values, (self.cells, 1)), shape)

    def project(self, matrix: Tensor) -> Tensor:
        x = self.x
        if self.lengths is not None:  # Steps that no sequence reaches do not widen the range.
            longest = reduce("maximum", self.lengths, [0]).cast(I64)
            x = where(reshape(arange(self.steps), (self.steps, 1, 1)) < longest, x, 0)
        quantised, scale, zero = quantise_by_range(x)
        scales, zeros = (
            parameter(reshape(self._per_row(name), matrix.shape[1:]))
            for name in ("W_scale", "W_zero_point")
        )
        return matmul_integer(quantised, matrix, zero, zeros).cast(F32) * (scale * scales)

    def multiply(self, state: Expr, gates: range) -> Sequence[Expr]:
        signed = as_signed(self.recurrent)
        totals = reduce("add", signed.cast(I32), [2], keep=False)
        zeros = as_signed(self._per_row("R_zero_point")).cast(I32)
        matrices = reshape(signed, (self.cells, self.gates, self.units, self.units))
        per_row = map(parameter, (zeros, totals, self._per_row("R_scale")))
        return self.cell.multiply(state, matrices, *per_row)


@foreign_op(
    "DynamicQuantizeLSTM",
    (0, 0, 0),
    dtypes=(F32, I32, U8, I8),
    choices={"direction": DIRECTIONS, "layout": (0,)},
)
def dynamic_quantise_lstm(
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    P: Tensor | None = None,
    W_scale: Tensor | None = None,
    W_zero_point: Tensor | None = None,
    R_scale: Tensor | None = None,
    R_zero_point: Tensor | None = None,
    *,
    given: RecurrentAttributes,
    input_forget: int = 0,
) -> list[Tensor]:
    """W and R have their last two axes the other way round from those of `LSTM`."""
    parameters: dict[str, Tensor] = {}
    for name, weights, scale, zero in (
        ("W", W, W_scale, W_zero_point),
        ("R", R, R_scale, R_zero_point),
    ):
        require_rank(weights, name, 3, 3)
        if scale is None or zero is None or weights.dtype not in BYTES:
            raise InvalidArgument(f"{name} has to be bytes, with a scale and a zero point")
        if (X.dtype, scale.dtype, zero.dtype) != (F32, F32, weights.dtype):
            raise InvalidArgument(
                f"X and the scales have to be float32, and {name}_zero_point {weights.dtype}"
            )
        parameters |= {f"{name}_scale": scale, f"{name}_zero_point": zero}
    matrices = swap_last_axes(W), swap_last_axes(R)
    layer = _QuantisedLayer(X, *matrices, B, sequence_lens, 4, given, parameters)
    return lstm_outputs(layer, initial_h, initial_c, P, input_forget)
