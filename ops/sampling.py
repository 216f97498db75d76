"""Random operators. Each number is a hash of a key, the run's number and the element's place."""

import math
import secrets
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mortise.compiler.compilation import current
from mortise.compiler.dtypes import BOOL, F32, F64, I32, I64, U32, U64, DType, working_type
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir import scalar
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import reduce
from mortise.compiler.ir.scalar import Expr, Load, size_value
from mortise.compiler.ir.tensor import Tensor, fold, from_array, full, settled, tabulate
from mortise.compiler.pseudo_inputs import RANDOM_KEY, RUN_NUMBER
from mortise.compiler.sizes.indexing import Shape, dense_strides, flatten
from mortise.compiler.sizes.symbolic import Size
from mortise.ops.arguments import as_scalar, dtype_of, scalar_of, widened
from mortise.ops.checks import checked_values, require_rank
from mortise.ops.table import op

_STEP = 0x9E3779B97F4A7C15
"""SplitMix64's increment. The constants in `_scrambled` are its too."""

Draw = Callable[[Shape], Expr]
"""From a position to 64 random bits."""


def _scrambled(x: Expr) -> Expr:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def _generator(shape: Sequence[Size], seed: float | None) -> Draw:
    chosen = secrets.token_bytes(8) if seed is None else struct.pack("<d", seed)
    # Indexing would make the key part of the code, and so of every kernel's name in the cache.
    key = Load(from_array(np.frombuffer(chosen, U64).reshape(()).copy()))
    run_number = current().read_input(RUN_NUMBER, ())
    session_key = current().read_input(RANDOM_KEY, ()) if seed is None else 0
    start = _scrambled(size_value(session_key).cast(U64) ^ key)
    stream = _scrambled(start + size_value(run_number).cast(U64) * _STEP)
    strides = dense_strides(settled(shape))
    return lambda at: _scrambled(stream + size_value(flatten(at, strides)).cast(U64) * _STEP)


def _uniform(bits: Expr, dtype: DType) -> Expr:
    """From the high bits, a number between 0 and 1 that is neither."""
    digits, whole = (52, I64) if dtype == F64 else (23, I32)
    return ((bits >> (64 - digits)).cast(whole).cast(working_type(dtype)) + 0.5) * 2.0**-digits


def _uniforms(shape: Sequence[Size], dtype: DType, seed: float | None) -> Tensor:
    draw = _generator(shape, seed)
    return tabulate(shape, lambda at: _uniform(draw(at), dtype))


@dataclass(frozen=True, kw_only=True)
class _Uniform:
    low: float = 0.0
    high: float = 1.0
    seed: float | None = None

    def sample(self, shape: Sequence[Size], dtype: DType) -> Tensor:
        low, high, share = self.low, self.high, _uniforms(shape, dtype, self.seed)
        y = (share * high + (1 - share) * low).maximum(min(low, high)).cast(dtype)
        return where(y < high, y, full((), low, F32).cast(dtype)) if low < high else y


@dataclass(frozen=True, kw_only=True)
class _Normal:
    mean: float = 0.0
    scale: float = 1.0
    seed: float | None = None

    def sample(self, shape: Sequence[Size], dtype: DType) -> Tensor:
        draw = _generator(shape, self.seed)

        def element(at: Shape) -> Expr:  # By Box and Muller's transform.
            bits = draw(at)
            radius = (-2 * _uniform(bits, dtype).call("log")).call("sqrt")
            turn = _uniform(_scrambled(bits) if dtype == F64 else bits << 32, dtype)
            return (radius * (turn * math.tau).call("cos") * self.scale + self.mean).cast(dtype)

        return tabulate(shape, element)


@op("RandomUniform", random=True)
def random_uniform(*, shape: Sequence[int], dtype: int = 1, distribution: _Uniform) -> Tensor:
    return distribution.sample(shape, dtype_of(dtype))


@op("RandomUniformLike", random=True)
def random_uniform_like(x: Tensor, *, dtype: int = 0, distribution: _Uniform) -> Tensor:
    return distribution.sample(x.shape, dtype_of(dtype, x.dtype))


@op("RandomNormal", random=True)
def random_normal(*, shape: Sequence[int], dtype: int = 1, distribution: _Normal) -> Tensor:
    return distribution.sample(shape, dtype_of(dtype))


@op("RandomNormalLike", random=True)
def random_normal_like(x: Tensor, *, dtype: int = 0, distribution: _Normal) -> Tensor:
    return distribution.sample(x.shape, dtype_of(dtype, x.dtype))


@op("Bernoulli", random=True)
def bernoulli(p: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    return (_uniforms(p.shape, p.dtype, seed) < widened(p)).cast(dtype_of(dtype, p.dtype))


@op("Multinomial", random=True)
def multinomial(
    logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    """The classes race, each at a speed of its weight over an exponential variate."""
    require_rank(logits, "the input", 2, 2)
    batch, classes = logits.shape
    if classes == 0:
        raise InvalidArgument("there is no class to choose")
    wide = widened(logits)
    weights = (wide - reduce("maximum", wide, [1])).call("exp").cast(F32)
    draw = _generator((batch, sample_size, classes), seed)

    def entrant(at: Shape, inner: Shape) -> Expr:
        speed = weights[at[0], *inner] / -_uniform(draw(at + inner), F32).call("log")
        # Positive floats order as their bits do, so the class can ride along below them.
        return speed.bitcast(U32).cast(U64) << 32 | size_value(inner[0]).cast(U64)

    winners = fold("maximum", (batch, sample_size), [classes], entrant)
    return winners.cast(U32).cast(dtype_of(dtype))


@op("Dropout", outputs=2)
def dropout_with_float_mask(x: Tensor, *, ratio: float = 0.5) -> list[Tensor]:
    """Before opset 12, ONNX leaves the mask of inference open, and onnxruntime clears it."""
    return [x, full(x.shape, 0, x.dtype)]


@op("Dropout", since=10, outputs=2)
def dropout_without_training(x: Tensor, *, ratio: float = 0.5) -> list[Tensor]:
    return [x, full(x.shape, False, BOOL)]


@op("Dropout", since=12, outputs=2, random=True)
def dropout(
    x: Tensor,
    ratio: Tensor | float = 0.5,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
) -> list[Tensor]:
    training = full((), False, BOOL) if training_mode is None else scalar_of(training_mode)
    if training[()] is scalar.constant(False, BOOL):
        return [x, full(x.shape, True, BOOL)]
    wide = widened(x)
    problem = "its ratio has to be at least 0 and below 1"
    share = where(training, as_scalar(ratio, wide.dtype), 0)
    share = checked_values(share, lambda v: ~((v >= 0) & (v < 1)), problem)
    kept = _uniforms(x.shape, wide.dtype, seed) >= share
    return [(wide * kept.cast(wide.dtype) * (1 / (1 - share))).cast(x.dtype), kept]
