"""Mixtures of experts: each token passes through the few networks that its router chooses.

A *route* is one token's visit to one expert. The routes are sorted by expert, so that each layer of
all the experts is one grouped product.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mortise.compiler.dtypes import F32, FLOATS_16, I32, I64, U8
from mortise.compiler.errors import InvalidArgument, Unsupported
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.grouped import GroupedMatMul, grouped_matmul
from mortise.compiler.ir.movement import load_or, narrow, reduce, reshape, softmax
from mortise.compiler.ir.procedures import arange, scatter, sort_key, sort_order, take, take_along
from mortise.compiler.ir.quantised_anchors import bit_field
from mortise.compiler.ir.scalar import Expr, size_value, trusted_position
from mortise.compiler.ir.tensor import Tensor, elementwise, fold, full, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, ceil_div, product
from mortise.ops.activations import gelu, sigmoid_of, swish
from mortise.ops.checks import divided, require_rank, require_shape
from mortise.ops.foreign import foreign_op
from mortise.ops.table import Attributes

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": lambda x: x.maximum(0),
    "gelu": partial(gelu, approximate="tanh"),
    "silu": swish,
    "identity": lambda x: x,
}
_GATED = ("swiglu", "geglu")
_CHOICES = {
    "activation_type": (*_ACTIVATIONS, *_GATED),
    "normalize_routing_weights": (0, 1),
    "swiglu_fusion": (0, 1, 2),
    "swiglu_limit_after_activation": (0,),
    "use_sparse_mixer": (0,),
}
_BITS = (4, 8)
"""For 2 bits, onnxruntime's table look-ups decode faster than our kernels."""
_INT8_ACCURACY = 4
_LEAST_SHARE = 1e-8
"""`QMoE` drops a route whose weight is not above this."""
_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 128
"""A scale for a whole column is repeated for blocks within these sizes, as the kernels need."""

_Layer = Callable[[Tensor, Tensor, Size], Tensor]
"""From the routes' rows, their experts and a number of columns to the layer's results."""


@dataclass(frozen=True, kw_only=True)
class _Mixture:
    k: int = 1
    normalize_routing_weights: int = 0
    use_sparse_mixer: int = 0
    activation_type: str = "relu"
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    swiglu_fusion: int = 0
    swiglu_limit: float = math.inf
    swiglu_limit_after_activation: int = 0

    @property
    def is_gated(self) -> bool:
        return self.activation_type in _GATED

    def choose(self, x: Tensor, logits: Tensor) -> Tensor:
        """`[tokens, k]`. Of experts with equal logits, onnxruntime prefers the last."""
        require_rank(x, "the input", 2, 3)
        require_rank(logits, "router_probs", 2, 2)
        tokens, experts = logits.shape
        guards.require_equal(product(x.shape[:-1]), tokens, "the tokens and the router's rows")
        if self.k < 1 or guards.is_less(experts, self.k):
            raise guards.invalid("cannot choose {} of {} experts", self.k, experts)
        last = experts - 1
        keys = tabulate((tokens, experts, 1), lambda at: ~sort_key(logits[at[0], last - at[1]]))
        return elementwise(lambda n: size_value(last) - n, sort_order(keys, self.k))

    def activate(self, x: Tensor) -> Tensor:
        if not self.is_gated:
            return _ACTIVATIONS[self.activation_type](x)
        width, limit = x.shape[1] // 2, self.swiglu_limit
        second, step = (1, 2) if self.swiglu_fusion == 1 else (width, 1)

        def swiglu(gate: Expr, linear: Expr) -> Expr:
            gate, linear = gate.minimum(limit), linear.minimum(limit).maximum(-limit)
            return gate * sigmoid_of(gate * self.activation_alpha) * (linear + self.activation_beta)

        gates, linears = (narrow(x, 1, start, width, step) for start in (0, second))
        if self.activation_type == "geglu":
            return _ACTIVATIONS["gelu"](gates) * linears
        return elementwise(swiglu, gates, linears)

    def mix(
        self, x: Tensor, chosen: Tensor, shares: Tensor, least: float, width: Size, *layers: _Layer
    ) -> Tensor:
        """The sum of the chosen experts' results, times those of the shares that exceed `least`."""
        (tokens, k), hidden, routes = chosen.shape, _hidden_width(x), chosen.size
        order = reshape(sort_order(reshape(chosen.cast(I32), (1, routes, 1)), routes), (routes,))
        experts = take(reshape(chosen, (routes,)), order)
        places = scatter(full((routes,), 0, I64), order, arange(routes), 0, distinct=True)
        rows = take(reshape(x, (tokens, hidden)), order / self.k).cast(F32)
        inner = self.activate(layers[0](rows, experts, width * (1 + self.is_gated)))
        results = layers[1](inner, experts, hidden)

        def term(at: Shape, choice: Shape) -> Expr:
            place = trusted_position(places[at[0] * k + choice[0],], routes or 1)
            share = shares[at[0], choice[0]]
            return where(share > least, share * results[place, at[1]], 0)

        return reshape(fold("add", (tokens, hidden), (k,), term), x.shape).cast(x.dtype)


def _with_fused_gate(attributes: Attributes) -> Attributes:
    if attributes.get("activation_type") in _GATED and not attributes.get("swiglu_fusion"):
        raise Unsupported("a gated activation needs swiglu_fusion 1 or 2")
    return attributes


def _normalised(shares: Tensor) -> Tensor:
    total = reduce("add", shares, [1])
    return elementwise(lambda share, all_: where(all_.equals(0), 0, share / all_), shares, total)


def _hidden_width(x: Tensor) -> int:
    """It is pinned, because weights can be packed only if their shapes are plain numbers."""
    return guards.pin(x.shape[-1])


def _inner_width(x: Tensor, second: Tensor, per_element: int = 1) -> Size:
    require_rank(second, "the second layer's weights", 3, 3)
    return second.shape[1] * second.shape[2] * per_element // (_hidden_width(x) or 1)


def _lines(weights: Tensor, experts: Size, columns: Size, length: Size) -> Tensor:
    """`[experts * columns, length]`. Older files declare the same data with its axes swapped."""
    require_rank(weights, "a layer's weights", 3, 3)
    if not (
        guards.is_equal(weights.shape[0], experts)
        and guards.is_equal(weights.size, experts * columns * length)
    ):
        require_shape(weights, (experts, columns, length), "a layer's weights")
    return reshape(weights, (experts * columns, length))


def _biased(y: Tensor, bias: Tensor | None, experts: Tensor, count: Size) -> Tensor:
    if bias is None:
        return y
    require_shape(bias, (count, y.shape[1]), "a layer's bias")
    return y + take(bias, experts).cast(F32)


@foreign_op("MoE", dtypes=(F32, *FLOATS_16), choices=_CHOICES, prepare=_with_fused_gate)
def mixture_of_experts(
    x: Tensor,
    router_probs: Tensor,
    fc1_weights: Tensor,
    fc1_bias: Tensor | None = None,
    fc2_weights: Tensor | None = None,
    fc2_bias: Tensor | None = None,
    *,
    mixture: _Mixture,
) -> Tensor:
    if fc2_weights is None:
        raise InvalidArgument("the second layer's weights are missing")
    chosen, count = mixture.choose(x, router_probs), guards.pin(router_probs.shape[1])
    logits = router_probs.cast(F32)
    if mixture.normalize_routing_weights:
        shares = softmax(take_along(logits, chosen, 1), [1])
    else:
        shares = take_along(softmax(logits, [1]), chosen, 1)

    def layer(
        weights: Tensor, bias: Tensor | None, rows: Tensor, experts: Tensor, columns: Size
    ) -> Tensor:
        form = GroupedMatMul((rows, experts, _lines(weights, count, columns, rows.shape[1])))
        return _biased(grouped_matmul(form, columns), bias, experts, count)

    layers = partial(layer, fc1_weights, fc1_bias), partial(layer, fc2_weights, fc2_bias)
    return mixture.mix(x, chosen, shares, 0, _inner_width(x, fc2_weights), *layers)


@dataclass(frozen=True)
class _QuantisedLayer:
    weights: Tensor
    scales: Tensor
    zero_points: Tensor | None
    bias: Tensor | None
    bits: int
    count: Size
    block_size: int
    accuracy_level: int

    def __call__(self, rows: Tensor, experts: Tensor, columns: Size) -> Tensor:
        depth, per_byte = rows.shape[1], 8 // self.bits
        length = divided(depth, per_byte, "a row of {} weights is no multiple of {} in a byte")
        lines = _lines(self.weights, self.count, columns, length)
        in_blocks = self.block_size > 0 and self.scales.rank == 3
        block = self.block_size
        if not in_blocks:
            block = max(math.gcd(guards.pin(depth), _LARGEST_BLOCK), _SMALLEST_BLOCK)
        grid, nbytes = (lines.shape[0], ceil_div(depth, block)), block // per_byte
        packed = tabulate(
            (*grid, nbytes), lambda at: load_or(lines, (at[0], at[1] * nbytes + at[2]), 0)
        )
        shape = (self.count, columns, grid[1]) if in_blocks else (self.count, columns)
        scales, zeros = self.scales, self._zeros(shape)
        if not guards.is_equal(scales.size, product(shape)):
            require_shape(scales, shape, "a layer's scales")

        def by_block(values: Tensor) -> Tensor:
            values = reshape(values, (grid[0], grid[1] if in_blocks else 1))
            return tabulate(grid, lambda at: values[at[0], at[1] if in_blocks else 0])

        # onnxruntime's schema promises int8 activations for blocks of 8 bits at every level.
        rounds = self.bits == 8 or self.accuracy_level == _INT8_ACCURACY
        operands = rows, experts, packed, by_block(scales), by_block(zeros)
        form = GroupedMatMul(operands, self.bits, in_blocks and rounds)
        return _biased(grouped_matmul(form, columns), self.bias, experts, self.count)

    def _zeros(self, shape: Shape) -> Tensor:
        packed, bits = self.zero_points, self.bits
        if packed is None:
            return full(shape, 1 << (bits - 1), U8)
        require_shape(packed, (*shape[:-1], ceil_div(shape[-1] * bits, 8)), "a layer's zero points")
        return tabulate(shape, lambda at: bit_field(packed, at, bits))


@foreign_op(
    "QMoE",
    dtypes=(F32, *FLOATS_16, U8),
    choices=_CHOICES
    | {f"{layer}expert_weight_bits": _BITS for layer in ("", "fc1_", "fc2_", "fc3_")}
    | {"block_size": (0, *(1 << power for power in range(4, 13)))}
    | {"quant_type": ("int",), "weights_prepacked": (-1, 0)},
    prepare=_with_fused_gate,
    folds=False,  # Only the kernels round the activations to int8.
)
def quantised_mixture_of_experts(
    x: Tensor,
    router_probs: Tensor,
    fc1_weights: Tensor,
    fc1_scales: Tensor,
    fc1_bias: Tensor | None = None,
    fc2_weights: Tensor | None = None,
    fc2_scales: Tensor | None = None,
    fc2_bias: Tensor | None = None,
    fc3_weights: None = None,
    fc3_scales: None = None,
    fc3_bias: None = None,
    fc1_zero_points: Tensor | None = None,
    fc2_zero_points: Tensor | None = None,
    fc3_zero_points: None = None,
    router_weights: Tensor | None = None,
    *,
    mixture: _Mixture,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int | None = None,
    fc2_expert_weight_bits: int | None = None,
    fc3_expert_weight_bits: int | None = None,
    block_size: int = 0,
    accuracy_level: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
) -> Tensor:
    """Without `router_weights`, onnxruntime normalises the shares whatever the attribute says."""
    if fc2_weights is None or fc2_scales is None:
        raise InvalidArgument("the second layer's weights or scales are missing")
    chosen = mixture.choose(x, router_probs)
    if router_weights is None:
        shares = softmax(take_along(router_probs.cast(F32), chosen, 1), [1])
    else:
        require_shape(router_weights, router_probs.shape, "router_weights")
        shares = take_along(router_weights.cast(F32), chosen, 1)
        shares = _normalised(shares) if mixture.normalize_routing_weights else shares
    bits = [n or expert_weight_bits for n in (fc1_expert_weight_bits, fc2_expert_weight_bits)]
    common = guards.pin(router_probs.shape[1]), block_size, accuracy_level
    first = _QuantisedLayer(fc1_weights, fc1_scales, fc1_zero_points, fc1_bias, bits[0], *common)
    second = _QuantisedLayer(fc2_weights, fc2_scales, fc2_zero_points, fc2_bias, bits[1], *common)
    width = _inner_width(x, fc2_weights, 8 // bits[1])
    return mixture.mix(x, chosen, shares, _LEAST_SHARE, width, first, second)
