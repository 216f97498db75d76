"""Expected values in float64, each with a bound on how far a float32 result may be from it.

A norm over a whole tensor can hide one wrong element, such as the last lane of a tail. So every
operation here also carries its operands' bounds forward and adds its own rounding, element by
element. This is known as running error analysis.
"""

from dataclasses import dataclass

import numpy as np

ROUNDING = 2.0**-24
"""The relative error of one float32 operation."""
SUM_ERROR = 16 * ROUNDING
"""The error of a sum, relative to the sum of its terms' magnitudes. Kernels add in blocks, so a
term is rounded at most 160 times, and errors of random sign grow with the square root of that."""
FUNCTION_ERROR = 16 * ROUNDING
"""The relative error of exp, log, tanh and erf, which are within 8 units in the last place."""
WINOGRAD_ERROR = 1e-6
"""Relative to S * M, as docs/accuracy.md states it for normally distributed weights."""
_UNDERFLOW = 2.0**-120
"""Kernels may flush results near the smallest normal float32 to zero."""


@dataclass
class Bounded:
    value: np.ndarray
    error: np.ndarray

    __array_ufunc__ = None  # Makes `array + bounded` call our `__radd__`.

    def rearranged(self, view):
        return Bounded(view(self.value), view(self.error))

    def __add__(self, other):
        other = exact(other)
        return _rounded(self.value + other.value, self.error + other.error)

    __radd__ = __add__

    def __sub__(self, other):
        other = exact(other)
        return self + Bounded(-other.value, other.error)

    def __mul__(self, other):
        return sum_of_products(np.multiply, self, other, unit=ROUNDING)

    def __truediv__(self, other):
        other = exact(other)
        quotient = self.value / other.value
        error = (self.error + abs(quotient) * other.error) / (abs(other.value) - other.error)
        # A kernel may multiply by the reciprocal, which rounds twice.
        return _rounded(quotient, error, 2 * ROUNDING)

    def __matmul__(self, other):
        return sum_of_products(np.matmul, self, other)

    def sum(self, axis=None, *, keepdims=True):
        return sum_of_products(lambda x: x.sum(axis, keepdims=keepdims), self)

    def mean(self, axis):
        return sum_of_products(lambda x: x.mean(axis, keepdims=True), self)

    def relu(self):
        return Bounded(np.maximum(self.value, 0), self.error)

    def exp(self):
        power = np.exp(self.value)
        return _rounded(power, power * np.expm1(self.error) + _UNDERFLOW, FUNCTION_ERROR)

    def sqrt(self):
        root = np.sqrt(self.value)
        return _rounded(root, root - np.sqrt(np.maximum(self.value - self.error, 0)))

    def softmax(self, axis=-1):
        """A score of -inf has exactly no weight, even if all in its row are -inf."""
        # The greatest score cancels in the quotient, so its own error does not matter.
        greatest = self.value.max(axis, keepdims=True, initial=np.finfo(np.float32).min)
        powers = (self - greatest).exp()
        total = powers.sum(axis)
        return powers / Bounded(np.where(total.value == 0, 1, total.value), total.error)

    def normalised(self, axis, epsilon):
        centred = self - self.mean(axis)
        return centred / ((centred * centred).mean(axis) + epsilon).sqrt()


def exact(x):
    """An input, which has no error. A `Bounded` stays as it is."""
    return x if isinstance(x, Bounded) else Bounded(np.asarray(x, float), np.zeros(np.shape(x)))


def _rounded(value, error, unit=ROUNDING):
    return Bounded(value, np.where(np.isfinite(value), error + unit * abs(value), 0))


def sum_of_products(function, *operands, unit=SUM_ERROR):
    """A function that only multiplies and adds, such as a matrix product or a convolution."""
    operands = [exact(x) for x in operands]
    magnitudes = function(*(abs(x.value) for x in operands))
    inherited = function(*(abs(x.value) + x.error for x in operands)) - magnitudes
    return Bounded(function(*(x.value for x in operands)), inherited + unit * magnitudes)


def winograd(convolve, x, weights):
    """A convolution that may use Winograd's algorithm, whose error is proportional to S * M.

    S is the sum of the magnitudes of an output's filter. M is the largest input in its patch. The
    kernel chooses the patches, so the largest input in the image stands in for M.
    """
    direct, x = sum_of_products(convolve, x, weights), exact(x)
    s, m = (abs(a).reshape(len(a), -1) for a in (weights, x.value))
    scale = np.outer(m.max(1), s.sum(1))
    spatial = tuple(range(2, weights.ndim))
    return Bounded(direct.value, direct.error + WINOGRAD_ERROR * np.expand_dims(scale, spatial))


def assert_within_bounds(found, wanted, where=""):
    """Compare each element with its own bound. A NaN is always wrong."""
    assert found.shape == wanted.value.shape, where
    wrong = np.argwhere(~(abs(found - wanted.value) <= wanted.error))
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{where} {len(wrong)} of {found.size} elements are out of bounds; at {at} there is "
            f"{found[at]}, not {wanted.value[at]} within {wanted.error[at]:.2g}"
        )


def distance(found, wanted):
    """The relative L2 distance, which shows a loss of accuracy that is spread over all elements."""
    assert found.shape == wanted.shape
    return np.linalg.norm((found - wanted).ravel()) / np.linalg.norm(wanted.ravel())


def assert_accurate(found, wanted, *, l2):
    """Each element has to be within its bound, and the whole tensor within a relative distance."""
    assert_within_bounds(found, wanted)
    assert distance(found, wanted.value) < l2
