"""Keeps the weights of a product in 16 bits, wherever that changes no value.

A product of few rows waits for its weights, so half the bytes are twice the speed. Many models
were trained in 16 bits, and only exported as float32.
"""

from functools import partial

import numpy as np

from mortise.compiler.dtypes import BF16, F16, F32, FLOATS_16, U32, Array, DType
from mortise.compiler.ir.scalar import Expr, Load
from mortise.compiler.ir.tensor import from_weight
from mortise.compiler.schedule.constants import constant_key, stored_element
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.symbolic import Size
from mortise.compiler.weights import Weight
from mortise.providers.simd.native.target import Target

_CHUNK = 16 * 1024
"""Values compared at a time. Ordinary weights fail in the first chunk."""


def before_widening(matrix: Step) -> Step:
    """For a constant that is only cast from 16 bits, the 16-bit one. Otherwise the same step."""
    body = matrix.body
    if body.operation == "cast" and body.operands[0].dtype in FLOATS_16 and constant_key(matrix):
        return matrix.rearranged(matrix.output.shape, lambda _: body.operands[0])
    return matrix


def in_16_bits(matrix: Step, target: Target) -> Step:
    """`before_widening`, and also a large float32 constant whose values all fit 16 bits."""
    body = matrix.body
    constant = isinstance(body, Load) and body.dtype == F32 and constant_key(matrix)
    if not constant or constant[0].nbytes <= target.caches.resident_weights:
        return before_widening(matrix)
    weight, dtypes = constant[0], _narrow_types(target)
    tries = (weight.derived(("as", x), partial(_replacement, weight, x)) for x in dtypes)
    if (half := next(filter(None, tries), None)) is None:
        return matrix
    load = Load(from_weight(half), body.sizes)
    return matrix.rearranged(matrix.output.shape, lambda _: load)


def narrowest(values: Array, target: Target) -> Array:
    """The same values, in 16 bits if they are float32 and all fit."""
    for dtype in _narrow_types(target) if values.dtype == F32 else ():
        if (narrow := _exactly(values.reshape(-1), dtype)) is not None:
            return narrow.reshape(values.shape)
    return values


def _narrow_types(target: Target) -> tuple[DType, ...]:
    return (BF16, F16) if target.converts_float16 else (BF16,)


def _replacement(weight: Weight, dtype: DType) -> Weight | None:
    narrow = _exactly(weight.array().reshape(-1), dtype)
    if narrow is None:
        return None
    half = Weight(narrow.reshape(weight.shape))
    weight.release(partial(_widened, half))
    weight.packed_element = partial(_widened_element, half)
    return half


def _widened(half: Weight) -> Array:
    return half.array().astype(F32)


def _widened_element(half: Weight, offset: Size) -> Expr:
    return stored_element(half, offset).cast(F32)


def _exactly(values: Array, dtype: DType) -> Array | None:
    narrow = np.empty(values.size, dtype)
    for start in range(0, values.size, _CHUNK):
        chunk = slice(start, start + _CHUNK)
        with np.errstate(all="ignore"):
            narrow[chunk] = values[chunk]
        if not np.array_equal(narrow[chunk].astype(F32).view(U32), values[chunk].view(U32)):
            return None
    return narrow
