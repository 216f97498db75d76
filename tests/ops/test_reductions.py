import numpy as np
import pytest

from tests.harness import SIMD, check, node_case, seeded
from tests.ops.checking import check_each, floats, refused

DEFINITIONS = {
    "ReduceSum": np.sum,
    "ReduceProd": np.prod,
    "ReduceMax": lambda x, axes: np.max(x, axes, initial=-np.inf),
    "ReduceMin": lambda x, axes: np.min(x, axes, initial=np.inf),
    "ReduceL1": lambda x, axes: np.sum(abs(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(np.sum(x * x, axes)),
    "ReduceSumSquare": lambda x, axes: np.sum(x * x, axes),
    "ReduceLogSumExp": lambda x, axes: np.logaddexp.reduce(x, axes),
}


@pytest.mark.parametrize("length", [0, 19])
def test_reductions_follow_their_definitions(provider, length):
    x = seeded(2, 3, length)
    rows = [
        (node_case(name, x, [-1, 0], keepdims=0), reduce(x, (0, 2)))
        for name, reduce in DEFINITIONS.items()
    ]
    check_each(provider, *rows)


def test_no_axes_mean_all_unless_the_node_says_none():
    x, none = seeded(2, 3), np.zeros(0, np.int64)
    check_each(
        SIMD,
        (node_case("ReduceMean", x, none), x.mean(keepdims=True)),
        (node_case("ReduceSum", x, none, noop_with_empty_axes=1), x),
        (node_case("ReduceSumSquare", x, noop_with_empty_axes=1), x * x),
    )


def test_extreme_values_survive():
    check_each(
        SIMD,
        (node_case("ReduceLogSumExp", floats([1e3, 1e3])), floats([1e3 + np.log(2)])),
        (node_case("ReduceLogSumExp", floats([-np.inf, -np.inf])), floats([-np.inf])),
        (node_case("ReduceMax", floats([1, np.nan, 2])), floats([np.nan])),
        (node_case("ReduceSum", np.ones(4099, np.float16)), np.float16([4100])),
        (node_case("ReduceSum", np.int64([2**62, 1, -(2**62)])), np.int64([1])),
        (node_case("ReduceMean", np.int32([-3, -4])), np.int32([-3])),
    )


def test_the_first_or_last_of_equal_extremes(provider):
    x = seeded(3, 37, dtype=np.int8)
    check_each(
        provider,
        (node_case("ArgMax", x, axis=-1, keepdims=0), x.argmax(1)),
        (node_case("ArgMin", x, axis=1, select_last_index=1), 36 - x[:, ::-1].argmin(1)[:, None]),
    )


def test_nan_is_the_extreme():
    check(SIMD, node_case("ArgMin", floats([1, np.nan, 0])), np.int64([1]))


def test_impossible_axes_are_errors():
    refused(node_case("ReduceSum", seeded(2, 3), [2]), "axis 2 is out of range")
    refused(node_case("ArgMax", seeded(0, 3)), "axis 0 is empty")


def test_int32_is_reduced_without_overflow_and_then_saturates(provider):
    most = 2**31 - 1
    check_each(
        provider,
        (node_case("ReduceMean", np.int32([most, most - 2])), np.int32([most - 1])),
        (node_case("ReduceSum", np.int32([-most, -5])), np.int32([-most - 1])),
        (node_case("ReduceProd", np.int32([2**20, 2**20])), np.int32([most])),
        (node_case("ReduceL2", np.int32([most, most])), np.int32([most])),
    )


def test_repeated_axes_a_scalars_axes_and_an_empty_mean_follow_onnxruntime():
    x = seeded(2, 3)
    check_each(
        SIMD,
        (node_case("ReduceSum", x, [1, -1]), x.sum(1, keepdims=True)),
        (node_case("ReduceSum", floats(3), [0]), floats(3)),
        (node_case("ReduceMean", seeded(2, 0), [1]), floats([[0], [0]])),
    )
