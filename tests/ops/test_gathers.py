import numpy as np
import pytest

from tests.harness import SIMD, Case, check, node_case, seeded, text_model
from tests.ops.checking import check_each, refused

X = seeded(3, 4, 5)


def test_negative_indices_that_arrive_at_run_time_count_from_the_end(provider):
    indices, elements = np.int32([[-1, 0], [-4, 2]]), seeded(3, 4, 2, dtype=np.int64) % 10 - 5
    check_each(
        provider,
        (node_case("Gather", X, indices, axis=-2), X[:, indices]),
        (node_case("GatherElements", X, elements, axis=2), np.take_along_axis(X, elements, 2)),
        (node_case("GatherND", X, [[-1, -4], [0, 3]]), X[[-1, 0], [-4, 3]]),
        (node_case("GatherND", X, [[-1], [1], [-3]], batch_dims=1), X[[0, 1, 2], [-1, 1, -3]]),
        (node_case("Slice", X, [-1, -3], [-9, 99], [-1, 1], [-2, 1]), X[:, -3:, ::-2]),
    )


@pytest.mark.parametrize(
    "case",
    [
        node_case("Gather", X, [-4]),
        node_case("Gather", X[:1], [0, 1], static=True),
        node_case("Gather", X[:1], [1], constants=[1], static=True),
        node_case("GatherElements", X[:1], np.ones((1, 4, 5), np.int64), static=True),
        node_case("GatherND", X[:, :1], [[0, -2]], static=True),
    ],
)
def test_an_index_out_of_range_is_an_error_even_where_there_is_one_choice(case):
    refused(case, "out of range")


def test_an_index_into_a_broadcast_is_checked_too(provider):
    graph = """(float[1,2] x, int64[n] i) => (y) {
        wide = Expand(x, shape)
        doubled = Add(wide, wide)
        y = Gather(doubled, i)
    }"""
    case = Case(text_model(graph, shape=[3, 2]), {"x": seeded(1, 2), "i": np.int64([1, 3])})
    refused(case, "out of range for axis 0", provider)


def test_reverse_sequence(provider):
    expected = X.copy()
    expected[0], expected[2, :2] = X[0, ::-1], X[2, 1::-1]
    check(provider, node_case("ReverseSequence", X, [4, 0, 2], batch_axis=0, time_axis=1), expected)


def test_a_sequence_longer_than_the_input_is_an_error():
    refused(node_case("ReverseSequence", X, [1, 2, 3, 4]), "more than the input has")


def test_no_indices_gather_nothing():
    check(SIMD, node_case("Gather", X[:0], np.zeros(0, np.int64)), X[:0])


@pytest.mark.parametrize("wrong", [40, -41, 2**40])
def test_an_index_error_gives_the_value_and_the_bounds(provider, wrong):
    indices = np.arange(37)
    indices[29] = wrong
    message = f"axis 0: it is {wrong}, and it has to lie from -40 to 39$"
    refused(node_case("Gather", seeded(40), indices), message, provider)
