import numpy as np
import pytest

import mortise
from tests.harness import check, node_case, open_session, run, seeded

REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_repeated_and_negative_places_all_count(provider, reduction):
    data, updates = seeded(9, 19, dtype=np.int32), seeded(12, 17, dtype=np.int32)
    places = seeded(12, 17, dtype=np.int64, seed=1).clip(-9, 8)
    wanted = data.copy()
    REDUCTIONS[reduction].at(wanted, (places, np.arange(17)), updates)
    check(
        provider, node_case("ScatterElements", data, places, updates, reduction=reduction), wanted
    )


def test_the_last_of_repeated_rows_wins(provider):
    data, updates = seeded(2, 3, 21), seeded(3, 21)
    wanted = data.copy()
    wanted[1, 2], wanted[0, 0] = updates[2], updates[1]
    check(provider, node_case("ScatterND", data, [[1, 2], [0, 0], [-1, -1]], updates), wanted)


def test_a_place_out_of_range_is_an_error_and_the_session_lives(provider):
    case = node_case("ScatterElements", np.float32([0, 0, 0]), [1], np.float32([7]))
    session = open_session(provider, case.model)
    for place in (3, -4, 2**32 + 1, -(2**63)):
        with pytest.raises(mortise.InvalidArgument, match="'node': an index is out of range"):
            session.run(None, case.feeds | {"x1": np.array([place])})
    assert session.run(None, case.feeds)[0].tolist() == [0, 7, 0]


@pytest.mark.parametrize(
    ("mode", "starts", "wanted"),
    [
        ("linear", [0, 2], [[1, 2, 0, 0], [0, 0, 3, 4]]),
        ("circular", [3, 5], [[2, 0, 0, 1], [0, 3, 4, 0]]),
    ],
)
def test_cache_updates_start_at_each_sequences_index(provider, mode, starts, wanted):
    past, update = np.zeros((2, 4), np.float32), np.float32([[1, 2], [3, 4]])
    case = node_case("TensorScatter", past, update, starts, mode=mode, axis=1, opset=24)
    check(provider, case, np.float32(wanted))


def test_a_cache_update_past_the_end_is_an_error(provider):
    case = node_case("TensorScatter", seeded(1, 4), seeded(1, 2), [3], axis=1, opset=24)
    with pytest.raises(mortise.InvalidArgument, match="leaves no room"):
        run(provider, case)


def test_unpooling_puts_values_at_their_flat_positions(provider):
    case = node_case("MaxUnpool", np.float32([[[5, 6]]]), [[[1, 2]]], kernel_shape=[2], strides=[2])
    check(provider, case, np.float32([[[0, 5, 6, 0]]]))
