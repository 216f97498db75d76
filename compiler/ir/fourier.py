"""The discrete Fourier transform of any length. Complex numbers are a last axis of two."""

import math
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from mortise.compiler.dtypes import Array, DType
from mortise.compiler.ir.arithmetic import Arithmetic, where
from mortise.compiler.ir.interpreter import precomputed
from mortise.compiler.ir.scalar import Expr, at_least, size_value, when
from mortise.compiler.ir.tensor import Procedure, Tensor, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, minimum

A = TypeVar("A", bound=Arithmetic)

RADICES = (7, 5, 3, 4, 2)
"""`Fourier` takes the lengths that are products of these. With the even ones last, the highest
frequency meets no root of unity, so that of a real signal is exactly real."""

_MULTIPLE_OF_ALL: int = math.prod(RADICES) ** 40
_LONGEST_TABLE = 1 << 16
"""A longer table is computed in each run, rather than kept."""


class Complex(NamedTuple, Generic[A]):
    real: A
    imaginary: A

    def plus(self, other: "Complex[A]") -> "Complex[A]":
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def minus(self, other: "Complex[A]") -> "Complex[A]":
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def times(self, other: "Complex[A]") -> "Complex[A]":
        (a, b), (c, d) = self, other
        return Complex(a * c - b * d, a * d + b * c)

    def scaled(self, factor: A | float) -> "Complex[A]":
        return Complex(self.real * factor, self.imaginary * factor)

    def conjugate(self) -> "Complex[A]":
        return Complex(self.real, -self.imaginary)


class Fourier(Procedure):
    """The transform of each line of `[lines, length, 2]`. The second operand is `_roots`."""

    def compute(self, shape: tuple[int, ...], *operands: Array) -> Array:
        spectrum = np.fft.fft(operands[0][..., 0] + 1j * operands[0][..., 1])
        return np.stack([spectrum.real, spectrum.imag], -1)


def pair_at(x: Tensor, *position: Size) -> Complex[Expr]:
    return Complex(x[*position, 0], x[*position, 1])


def part_of(value: Complex[Expr], part: Size) -> Expr:
    return where(at_least(part, 1), value.imaginary, value.real)


def turn(steps: Expr, period: Size, dtype: DType) -> Complex[Expr]:
    """The point `steps / period` of the way round the unit circle, for int64 steps from 0 on.

    Whole quarters are taken off as integers, so that no angle is large or loses digits.
    """
    whole = size_value(period)
    quarters = (steps * 8 + whole) / (whole * 2)
    angle = (steps * 4 - quarters * whole).cast(dtype) / whole.cast(dtype) * (math.pi / 2)
    cosine, sine = angle.call("cos"), angle.call("sin")
    odd, opposite = (quarters & 1).differs(0), (quarters & 2).differs(0)
    parts = where(odd, -sine, cosine), where(odd, cosine, sine)
    return Complex(*(where(opposite, -part, part) for part in parts))


def _table(x: Tensor) -> Tensor:
    return precomputed(x) if isinstance(x.size, int) and x.size <= 2 * _LONGEST_TABLE else x


def _roots(length: Size, dtype: DType) -> Tensor:
    def element(at: Shape) -> Expr:
        return part_of(turn(size_value(at[0]), length, dtype).conjugate(), at[1])

    return _table(tabulate((length, 2), element))


def _by_radices(x: Tensor) -> Tensor:
    return Tensor(x.shape, x.dtype, Fourier((x, _roots(x.shape[1], x.dtype))))


def _by_convolution(x: Tensor) -> Tensor:
    """Bluestein's way: as jk = (j² + k² - (k - j)²) / 2, the transform is a convolution with a
    chirp, and that may be padded to a power of two."""
    lines, length, _ = x.shape
    padded = 2
    while guards.is_less(padded, 2 * length - 1):
        padded *= 2

    def chirp_element(at: Shape) -> Expr:
        steps = size_value(at[0]) * size_value(at[0]) % size_value(2 * length)
        return part_of(turn(steps, 2 * length, x.dtype), at[1])

    chirp = _table(tabulate((length, 2), chirp_element))

    def wrapped(at: Shape) -> Expr:
        distance = minimum(at[1], padded - at[1])
        return when(at_least(length - 1, distance), chirp[distance, at[2]], 0)

    def modulated(at: Shape) -> Expr:
        value = pair_at(x, *at[:2]).times(pair_at(chirp, at[1]).conjugate())
        return when(at_least(length - 1, at[1]), part_of(value, at[2]), 0)

    response = _table(_by_radices(tabulate((1, padded, 2), wrapped)))
    spectrum = _by_radices(tabulate((lines, padded, 2), modulated))

    def filtered(at: Shape) -> Expr:
        value = pair_at(spectrum, *at[:2]).times(pair_at(response, 0, at[1]))
        return part_of(value.conjugate(), at[2])

    # The conjugate of the conjugate's transform is the inverse, but for its scale.
    sums = _by_radices(tabulate(spectrum.shape, filtered))

    def demodulated(at: Shape) -> Expr:
        value = pair_at(sums, *at[:2]).times(pair_at(chirp, at[1]))
        return part_of(value.conjugate(), at[2]) / padded

    return tabulate(x.shape, demodulated)


def fourier(x: Tensor) -> Tensor:
    """The transform of each line of `[lines, length, 2]`, in float32 or float64."""
    if 0 in x.shape or x.shape[1] == 1:
        return x
    is_product = guards.is_equal(_MULTIPLE_OF_ALL % x.shape[1], 0)
    return _by_radices(x) if is_product else _by_convolution(x)
