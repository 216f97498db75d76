"""Elementwise arithmetic and activations."""

import numpy as np
import pytest

from tests.harness import SIMD, check, node_case, seeded
from tests.ops.checking import by_reference, check_each, floats, refused

X = 3 * seeded(37)


def test_activations_follow_the_reference():
    names = "Relu LeakyRelu ThresholdedRelu Elu Selu Celu Sigmoid HardSigmoid HardSwish Softplus"
    cases = [node_case(name, X) for name in [*names.split(), "Softsign", "Mish", "Gelu"]]
    cases += [node_case("Shrink", X, bias=0.5, lambd=1.0), node_case("PRelu", X, X[:1])]
    check_each(SIMD, *map(by_reference, cases))


def test_activations_do_not_overflow(provider):
    x = floats([-1e4, -100, 100, 1e4])
    check_each(
        provider,
        (node_case("Sigmoid", x), floats([0, 0, 1, 1])),
        (node_case("Tanh", x), np.sign(x)),
        *((node_case(name, x), x.clip(0)) for name in ("Softplus", "Mish", "Gelu")),
    )


def test_integer_division_and_its_remainders(provider):
    a, b = np.int32([7, -7, 7, -7, -(2**31)]), np.int32([2, 2, -2, -2, -1])
    check_each(
        provider,
        (node_case("Div", a, b), np.int32([3, -3, -3, 3, -(2**31)])),
        (node_case("Mod", a, b), np.int32([1, 1, -1, -1, 0])),
        (node_case("Mod", a, b, fmod=1), np.int32([1, -1, 1, -1, 0])),
    )


def test_integers_keep_every_bit():
    check_each(
        SIMD,
        (node_case("Pow", [3, -1, 2], [39, 101, -1]), np.int64([3**39, -1, 0])),
        (node_case("Add", np.uint8([200]), np.uint8([100])), np.uint8([44])),
        (node_case("Max", np.uint64([2**64 - 1]), np.uint64([2**63])), np.uint64([2**64 - 1])),
        (
            node_case("BitShift", np.uint8([3, 3]), np.uint8([7, 8]), direction="LEFT"),
            np.uint8([128, 0]),
        ),
        (node_case("Shrink", np.int8([-5, 1, 5]), bias=1.5, lambd=1.5), np.int8([-3, 0, 3])),
    )


def test_halves_round_to_even_and_nan_spreads(provider):
    x = floats([-2.5, -0.5, 1.5, np.nan])
    check_each(
        provider,
        (node_case("Round", x), floats([-2, 0, 2, np.nan])),
        (node_case("Max", x, floats(0)), floats([0, 0, 1.5, np.nan])),
        (node_case("Clip", x, floats(1), floats(-1)), floats([-1, -1, -1, np.nan])),
    )


def test_shapes_that_do_not_broadcast_are_an_error():
    refused(node_case("Add", seeded(2, 3), seeded(2)), r"\[2, 3\] and \[2\] do not broadcast")


@pytest.mark.parametrize("name", ["Div", "Mod"])
def test_integer_division_by_zero_is_an_error(provider, name):
    a, b = np.arange(19), np.arange(19) - 17
    refused(node_case(name, a, b), "divided by zero", provider)
    refused(node_case(name, a, 0, constants=[0, 1]), "divided by zero", provider)


def test_a_missing_bound_clips_infinity_and_a_nan_bound_clips_nothing(provider):
    x, largest = floats([-np.inf, 1, np.nan, np.inf]), np.finfo(np.float32).max
    check_each(
        provider,
        (node_case("Clip", x, floats(0)), floats([0, 1, np.nan, largest])),
        (node_case("Clip", x, floats(np.nan), floats(2)), floats([-np.inf, 1, np.nan, 2])),
    )


def test_what_only_a_later_opset_allows_is_an_error():
    refused(node_case("Sum", X, X[:1], opset=7), "only opset 8 would broadcast")
    refused(node_case("Mod", X, X), "needs fmod=1")
    refused(node_case("Clip", X, min=1.0, max=-1.0, opset=10), "above its max")


def test_a_float32_power_keeps_every_bit_of_an_integer_exponent(provider):
    bases = np.float32(
        [0, -0.0, 1, -1, 2, -2, 0.7, np.inf, -np.inf, np.nan, 1 + 2**-23, 2**-24 - 1]
    )
    exponents = np.int64([0, 1, -1, 2, 7, -8, 2**24 + 1, 2**29 + 255, -(2**29) - 3, 2**62 + 1])
    x, y = bases.repeat(len(exponents)), np.tile(exponents, len(bases))
    with np.errstate(all="ignore"):
        sizes = np.float32(abs(np.float64(x)) ** np.float64(y))
    wanted = np.where(np.signbit(x) & (y % 2 == 1), -sizes, sizes)
    check(provider, node_case("Pow", x, y), wanted, rtol=1e-6, atol=0)
