"""Attention whose past is one matrix for each head, updated token by token."""

from dataclasses import dataclass

from mortise.compiler.ir.tensor import Procedure


@dataclass(eq=False)
class LinearAttention(Procedure):
    """For each token in turn, with a state of `[depth, width]`:

        state = gate[:, None] * state
        state = state + outer(key, rate * (value - key @ state) if corrects else value)
        outputs = queries @ state

    After `[batch, heads]`, the operands are: the first state, queries `[tokens, group, depth]`,
    keys and gates `[tokens, depth]`, values `[tokens, width]`, and rates `[tokens]`. The result's
    rows are the last state, all outputs, and with `keeps_states`, the state after each token.
    """

    corrects: bool
    keeps_states: bool

    is_interpreted = False
