"""The CPU's vector forms against NumPy in a wider type, over the whole range of each type."""

import itertools

import numpy as np
import pytest

from mortise.compiler.kernel.elementary import ERROR_BOUND
from mortise.providers.simd.native.target import host_targets
from tests.harness import SIMD, node_case, open_session, together

NAMES = [
    "Expm1",
    "Log1p",
    "Sin",
    "Cos",
    "Tan",
    "Asin",
    "Acos",
    "Atan",
    "Sinh",
    "Cosh",
    "Asinh",
    "Acosh",
    "Atanh",
]
SPECIALS = [0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, np.inf, -np.inf, np.nan, 1e-42, 3e38]
NEWEST = 29

pytestmark = pytest.mark.parametrize("isa", host_targets())


def samples(dtype):
    random = np.random.default_rng(0)
    anywhere = np.frombuffer(random.bytes(20_000 * dtype().itemsize), dtype)
    near_one = 1 + np.outer([-1, 1], 2.0 ** -np.arange(1, 53)).ravel()
    spans = [random.uniform(-edge, edge, 20_000) for edge in (1, 10, 110, 760, 1e6)]
    zeros_of_waves = np.arange(1, 2000) * np.pi / 2
    with np.errstate(all="ignore"):
        parts = [anywhere, near_one, -near_one, *spans, zeros_of_waves, SPECIALS]
        return np.concatenate(parts, dtype=dtype)


def run(isa, case):
    return open_session((SIMD, {"isa": isa}), case.model).run(None, case.feeds)


def assert_within_ulps(found, wanted, bound, name):
    rounded = wanted.astype(found.dtype)
    finite = np.isfinite(rounded) & np.isfinite(found)
    np.testing.assert_array_equal(found[~finite], rounded[~finite], name)
    assert (np.signbit(found) == np.signbit(wanted))[finite].all(), name
    errors = abs(found[finite] - wanted[finite]) / np.spacing(abs(rounded[finite]))
    assert errors.max() <= bound, (name, errors.max(), wanted[finite][errors.argmax()])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_errors_stay_within_the_stated_bound(isa, dtype):
    x, names = samples(dtype), NAMES + ["Exp", "Log", "Tanh"] * (dtype == np.float64)
    results = run(isa, together(*(node_case(name, x, opset=NEWEST) for name in names)))
    with np.errstate(all="ignore"):
        for name, found in zip(names, results, strict=True):
            wanted = getattr(np, name.lower())(x.astype(np.longdouble))
            assert_within_ulps(found, wanted, ERROR_BOUND, name)


def pairs():
    x, random = samples(np.float32), np.random.default_rng(1)
    first, second = np.float32(list(itertools.product(SPECIALS, repeat=2))).T
    others = np.where(random.random(len(x)) < 0.3, np.round(x / 7), random.permutation(x))
    return np.append(x, first), np.append(random.permutation(others), second)


def test_a_power_has_the_special_values_of_c(isa):
    with np.errstate(all="ignore"):
        x, y = pairs()
        (found,) = run(isa, node_case("Pow", x, y))
        # A cast makes signalling NaNs quiet, as the kernel takes them.
        assert_within_ulps(found, x.astype(float) ** y.astype(float), 1, "Pow")


def test_a_remainder_of_floats_is_exact(isa):
    with np.errstate(all="ignore"):
        a, b = pairs()
        (found,) = run(isa, node_case("Mod", a, b, fmod=1))
        assert_within_ulps(found, np.fmod(a, b), 0, "Mod")


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
def test_integer_division_is_exact_at_every_magnitude(isa, dtype):
    random, bits = np.random.default_rng(0), 8 * dtype().itemsize
    a, b = np.frombuffer(random.bytes(1000 * bits), dtype).reshape(2, -1)
    a, b = (x >> np.sort(random.integers(0, bits, len(x))).astype(dtype) for x in (a, b))
    b = random.permutation(np.where(np.isin(b, (0, -1)), dtype(3), b))
    a[::3] = (a - np.fmod(a, b))[::3]
    quotient, rest = run(isa, together(node_case("Div", a, b), node_case("Mod", a, b, fmod=1)))
    np.testing.assert_array_equal(rest, np.fmod(a, b))
    np.testing.assert_array_equal(quotient, (a - np.fmod(a, b)) // b)
