"""DequantizePacked: GGUF's block formats, each as a formula for the n-th element of a block.

The formats that index a lattice (`iq1_*`, `iq2_*`, `iq3_*`) are left to the reference provider.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from mortise.compiler.dtypes import E8M0, F16, F32, I8, I32, U8, U16
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import reshape
from mortise.compiler.ir.scalar import Expr, at_least, size_value, trusted_position, when
from mortise.compiler.ir.tensor import Tensor, from_array, tabulate
from mortise.compiler.sizes.symbolic import Size
from mortise.ops.arguments import dtype_of
from mortise.ops.checks import require_shape
from mortise.ops.table import op

_PREFIX = "gguf:"
_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
"""What the quantised values of the `iq4` formats stand for."""
_POWERS_OF_THREE = (1, 3, 9, 27, 81)


@dataclass(frozen=True)
class _BlockBytes:
    data: Tensor
    start: Size

    def byte(self, offset: Size) -> Expr:
        return self.data[self.start + offset,].cast(I32)

    def signed(self, offset: Size) -> Expr:
        return self.byte(offset).cast(I8).cast(F32)

    def pair(self, offset: Size) -> Expr:
        return self.byte(offset) | self.byte(offset + 1) << 8

    def half(self, offset: Size) -> Expr:
        return self.pair(offset).cast(U16).bitcast(F16).cast(F32)

    def field(self, offset: Size, n: Size, bits: int, run: int) -> Expr:
        """A run of bytes holds one value each in its lowest bits, and the next ones above those."""
        count = 8 // bits
        byte = self.byte(offset + n // (run * count) * run + n % run)
        return byte >> size_value(n // run % count * bits).cast(I32) & ((1 << bits) - 1)


def _times(scale: Expr, q: Expr, less: int = 0) -> Expr:
    return scale * (q - less).cast(F32)


def _level(q: Expr) -> Expr:
    return from_array(np.array(_LEVELS, F32))[trusted_position(q, len(_LEVELS)),]


def _float4(q: Expr) -> Expr:
    """These formats have no negative zero."""
    return q.cast(U8).bitcast(np.dtype(ml_dtypes.float4_e2m1fn)).cast(F32) + 0.0


def _five_bits(b: _BlockBytes, offset: int, n: Size) -> Expr:
    return b.field(offset + 4, n, 4, 16) | b.field(offset, n, 1, 1) << 4


def _q2_k(b: _BlockBytes, n: Size) -> Expr:
    both = b.byte(n // 16)
    scale = _times(b.half(80), both & 15)
    return _times(scale, b.field(16, n, 2, 32)) - _times(b.half(82), both >> 4)


def _q3_k(b: _BlockBytes, n: Size) -> Expr:
    scale = b.field(96, n // 16, 4, 8) | b.field(104, n // 16, 2, 4) << 4
    q = b.field(32, n, 2, 32) | b.field(0, n, 1, 32) << 2
    return _times(_times(b.half(108), scale, 32), q, 4)


def _with_minimum(b: _BlockBytes, n: Size, q: Expr) -> Expr:
    """Each 32 elements have a 6-bit scale and minimum. The last four pairs are scattered."""
    number = n // 32

    def six_bits(which: int) -> Expr:
        own = b.byte(4 + 4 * which + number % 4)
        scattered = b.byte(12 + number % 4) >> 4 * which & 15 | own >> 6 << 4
        return where(at_least(3, number), own & 63, scattered)

    return _times(_times(b.half(0), six_bits(0)), q) - _times(b.half(2), six_bits(1))


def _q6_k(b: _BlockBytes, n: Size) -> Expr:
    q = b.field(0, n, 4, 64) | b.field(128, n, 2, 32) << 4
    return _times(b.half(208) * b.signed(192 + n // 16), q, 32)


def _iq4_xs(b: _BlockBytes, n: Size) -> Expr:
    scale = b.field(4, n // 32, 4, 1) | b.field(2, n // 32, 2, 1) << 4
    return _times(b.half(0), scale, 32) * _level(b.field(8, n, 4, 16))


def _tq1_0(b: _BlockBytes, n: Size) -> Expr:
    """A byte is a fraction whose digits in base 3 are the values."""

    def digit(offset: int, run: int, first: int) -> Expr:
        power = from_array(np.array(_POWERS_OF_THREE, I32))[(n - first) // run % 5,]
        return (b.byte(offset + (n - first) % run) * power & 255) * 3 >> 8

    later = when(at_least(239, n), digit(32, 16, 160), digit(48, 4, 240))
    return _times(b.half(52), when(at_least(159, n), digit(0, 32, 0), later), 1)


def _mxfp4(b: _BlockBytes, n: Size) -> Expr:
    """The highest exponent is a number here, not NaN, so all are taken one lower."""
    exponent = b.byte(0)
    halved = where(exponent > 0, (exponent - 1).cast(U8).bitcast(E8M0).cast(F32), 2.0**-128)
    return halved * (_float4(b.field(1, n, 4, 16)) * 2)


def _nvfp4(b: _BlockBytes, n: Size) -> Expr:
    """The scale is a float8 whose top bit is ignored. Its NaN means 0."""
    byte = b.byte(n // 16)
    scale = (byte & 127).cast(U8).bitcast(np.dtype(ml_dtypes.float8_e4m3fn)).cast(F32)
    scale = where(byte.equals(127), 0, where(byte.equals(255), 480, scale))
    return scale * _float4(b.field(4, n, 4, 8))


class _Format(NamedTuple):
    elements: int
    nbytes: int
    element: Callable[[_BlockBytes, Size], Expr]


_FORMATS = {
    "q1_0": _Format(128, 18, lambda b, n: _times(b.half(0), b.field(2, n, 1, 1) * 2, 1)),
    "q2_0": _Format(64, 18, lambda b, n: _times(b.half(0), b.field(2, n, 2, 1), 1)),
    "q4_0": _Format(32, 18, lambda b, n: _times(b.half(0), b.field(2, n, 4, 16), 8)),
    "q4_1": _Format(32, 20, lambda b, n: _times(b.half(0), b.field(4, n, 4, 16)) + b.half(2)),
    "q5_0": _Format(32, 22, lambda b, n: _times(b.half(0), _five_bits(b, 2, n), 16)),
    "q5_1": _Format(32, 24, lambda b, n: _times(b.half(0), _five_bits(b, 4, n)) + b.half(2)),
    "q8_0": _Format(32, 34, lambda b, n: b.half(0) * b.signed(2 + n)),
    "q8_1": _Format(32, 36, lambda b, n: b.half(0) * b.signed(4 + n)),
    "q2_k": _Format(256, 84, _q2_k),
    "q3_k": _Format(256, 110, _q3_k),
    "q4_k": _Format(256, 144, lambda b, n: _with_minimum(b, n, b.field(16, n, 4, 32))),
    "q5_k": _Format(
        256,
        176,
        lambda b, n: _with_minimum(b, n, b.field(48, n, 4, 32) | b.field(16, n, 1, 32) << 4),
    ),
    "q6_k": _Format(256, 210, _q6_k),
    "q8_k": _Format(
        256, 292, lambda b, n: (b.pair(0) | b.pair(2) << 16).bitcast(F32) * b.signed(4 + n)
    ),
    "iq4_nl": _Format(32, 18, lambda b, n: b.half(0) * _level(b.field(2, n, 4, 16))),
    "iq4_xs": _Format(256, 136, _iq4_xs),
    "tq1_0": _Format(256, 54, _tq1_0),
    "tq2_0": _Format(256, 66, lambda b, n: _times(b.half(64), b.field(0, n, 2, 32), 1)),
    "mxfp4": _Format(32, 17, _mxfp4),
    "nvfp4": _Format(64, 36, _nvfp4),
}


@op("DequantizePacked", choices={"format": [_PREFIX + name for name in _FORMATS]})
def dequantise_packed(
    x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Tensor:
    elements, nbytes, element = _FORMATS[format.removeprefix(_PREFIX)]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise InvalidArgument(f"the shape {list(shape)} has no rows of whole blocks of {elements}")
    blocks = math.prod(shape) // elements
    require_shape(x, (blocks * nbytes,), "the packed input")
    y = tabulate((blocks, elements), lambda at: element(_BlockBytes(x, at[0] * nbytes), at[1]))
    return reshape(y, shape).cast(dtype_of(output_dtype))
