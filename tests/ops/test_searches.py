import numpy as np
import pytest

import mortise
from tests.harness import SIMD, check, node_case, open_session, run, seeded


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_keeps_ties_in_order_at_every_size(provider, largest):
    case = node_case("TopK", np.int32([[1]]), [1], largest=largest, outputs=2)
    session = open_session(provider, case.model)
    for rows, length, k in [
        (3, 7, 2),
        (1, 1, 1),
        (2, 33, 33),
        (2, 1000, 37),
        (2, 999, 300),
        (2, 5, 0),
        (0, 3, 1),
    ]:
        x = seeded(rows, length, dtype=np.int32)
        values, indices = session.run(None, {"x0": x, "x1": np.array([k])})
        wanted = np.argsort(-x if largest else x, kind="stable")[:, :k]
        np.testing.assert_array_equal(indices, wanted)
        np.testing.assert_array_equal(values, np.take_along_axis(x, wanted, 1))


def test_nan_is_the_largest_and_zeros_are_equal(provider):
    x = np.float32([-0.0, np.inf, np.nan, 0.0, -np.inf, -1])
    order = np.array([2, 1, 0, 3, 5, 4])
    check(provider, node_case("TopK", x, [6], outputs=2), x[order], order)


def test_top_k_refuses_more_than_there_is(provider):
    with pytest.raises(mortise.InvalidArgument, match="cannot take 4 of 3"):
        run(provider, node_case("TopK", seeded(3), [4], outputs=2))


def test_non_zero_for_every_count(provider):
    session = open_session(provider, node_case("NonZero", seeded(1, 1)).model)
    for x in (seeded(7, 90).round(), np.zeros((2, 3)), [[np.nan, -0.0]], np.zeros((0, 2))):
        (found,) = session.run(None, {"x0": np.float32(x)})
        np.testing.assert_array_equal(found, np.nonzero(x))


def test_compress_takes_a_shorter_condition(provider):
    x, condition = seeded(3, 5), [True, False, True]
    check(provider, node_case("Compress", x, condition, axis=1), x[:, [0, 2]])


def test_unique_rows_in_order(provider):
    x = seeded(40, 2, dtype=np.int64) % 3
    check(provider, node_case("Unique", x, axis=0, outputs=4), *np.unique(x, True, True, True, 0))


def test_unique_in_order_of_arrival(provider):
    case = node_case("Unique", np.float32([2, 1, 1, 3, 2, 2]), sorted=0, outputs=4)
    check(provider, case, np.float32([2, 1, 3]), [0, 1, 3], [0, 1, 1, 2, 0, 0], [3, 2, 1])


def test_compress_ignores_the_condition_beyond_the_data(provider):
    x = seeded(3, 2)
    check(provider, node_case("Compress", x, [False, True, True], axis=1), x[:, 1:])


def test_a_scalars_position_has_one_index():
    check(SIMD, node_case("NonZero", np.float32(3)), [[0]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int64, np.uint8, np.int8])
def test_top_k_over_the_whole_range_of_a_type(provider, dtype):
    random, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    x = random.integers(0, 256, (3, 1501 * size), np.uint8).view(dtype)
    x[np.isnan(x)], x[2] = 0, 7
    for largest in (0, 1):
        case = node_case("TopK", x, [1], largest=largest, outputs=2)
        session = open_session(provider, case.model)
        keys = x if not largest else -x if x.dtype.kind == "f" else ~x
        for k in (16, 17, 700, 1495, 1501):
            _, indices = session.run(None, {"x0": x, "x1": np.array([k])})
            np.testing.assert_array_equal(indices, np.argsort(keys, kind="stable")[:, :k])
