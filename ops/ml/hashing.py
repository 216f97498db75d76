"""Looks numbers up in a cuckoo hash table. A key is in one of two slots, so lanes never loop."""

import itertools

import numpy as np

from mortise.compiler.dtypes import I64, U64, Array
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.interpreter import interpret
from mortise.compiler.ir.procedures import sort_key
from mortise.compiler.ir.scalar import Expr, trusted_position
from mortise.compiler.ir.tensor import Tensor, elementwise, from_array

_MOST_EVICTIONS = 100
_TRIES_PER_SIZE = 8


def look_up(x: Tensor, keys: Array, values: Array, default: float) -> Tensor:
    """The value of the first key that equals each element. Both zeros are equal, and all NaNs."""
    (codes,) = interpret([elementwise(_code, from_array(keys))])
    codes, firsts = np.unique(codes, return_index=True)
    factors, shift, owners = _arranged(codes)
    stored, results = from_array(codes[owners]), from_array(values[firsts][owners])

    def element(value: Expr) -> Expr:
        def at(table: Tensor, slot: Expr) -> Expr:
            return table[trusted_position(slot, len(owners)),]

        code = _code(value)
        first, second = ((code * factor) >> shift for factor in factors.tolist())
        is_first, is_second = (at(stored, slot).equals(code) for slot in (first, second))
        return where(is_first | is_second, at(results, where(is_first, first, second)), default)

    return elementwise(element, x)


def _code(value: Expr) -> Expr:
    return sort_key(value).cast(I64).bitcast(U64)


def _arranged(codes: Array) -> tuple[Array, int, Array]:
    """The two hashes' factors, their shift, and the number of the code in each slot.

    Spare slots repeat code 0, which is harmless, because they repeat its value too.
    """
    random = np.random.default_rng(0)
    for attempt in itertools.count():
        bits = (2 * len(codes)).bit_length() + attempt // _TRIES_PER_SIZE
        factors = random.integers(0, 1 << 64, 2, U64) | 1
        slots = (factors[:, None] * codes >> (64 - bits)).astype(I64)
        owners, side = np.full(1 << bits, -1), np.zeros(len(codes), I64)
        homeless = np.arange(len(codes))
        for _ in range(_MOST_EVICTIONS):
            wanted = slots[side[homeless], homeless]
            evicted = np.unique(owners[wanted])
            owners[wanted] = homeless
            homeless = np.r_[homeless[owners[wanted] != homeless], evicted[evicted >= 0]]
            if not homeless.size:
                return factors, 64 - bits, owners.clip(0)
            side[homeless] ^= 1
    raise AssertionError("the attempts never run out")
