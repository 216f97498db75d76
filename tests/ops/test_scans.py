import numpy as np
import pytest

from tests.harness import check, node_case, open_session, seeded


@pytest.mark.parametrize("axis", [0, -1])
def test_running_sums_at_every_size(provider, axis):
    session = open_session(
        provider, node_case("CumSum", np.int64([[1]]), axis, constants=[1]).model
    )
    for shape in [(3, 5), (1, 1), (17, 33), (2, 1000), (1000, 2), (0, 3)]:
        x = seeded(*shape, dtype=np.int64)
        np.testing.assert_array_equal(session.run(None, {"x0": x})[0], x.cumsum(axis))


def test_exclusive_products_from_the_end(provider):
    case = node_case("CumProd", np.float32([2, 3, 4, 5]), 0, exclusive=1, reverse=1, opset=26)
    check(provider, case, np.float32([60, 20, 5, 1]))


def test_halves_are_summed_in_float32(provider):
    ones = np.ones(3000, np.float16)
    check(provider, node_case("CumSum", ones, 0), np.arange(1, 3001).astype(np.float16), rtol=0)


def test_logarithmic_sums_do_not_overflow(provider):
    x = np.float32([[-np.inf, -np.inf, 1000, 1000, -5], [0, 1, np.inf, np.inf, 2]])
    check(provider, node_case("LogCumSumExp", x, axis=1, opset=29), np.logaddexp.accumulate(x, 1))
