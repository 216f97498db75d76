import ml_dtypes
import numpy as np
import pytest

from tests.harness import text_model
from tests.harness.setups import SETUPS, TARGETS


def assert_same_bits(found, wanted):
    is_nan = np.isnan(wanted.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(found.astype(np.float32)), is_nan)
    assert found[~is_nan].tobytes() == wanted[~is_nan].tobytes()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_every_half_widens_exactly_and_every_tie_rounds_to_even(target, half):
    halves = np.arange(2**16, dtype=np.uint16).view(half)
    wide = halves.astype(np.float32)
    ties = np.append(wide[:-1] / 2 + wide[1:] / 2, np.float32([65520, 3.4e38]))
    floats = np.concatenate([ties, *(np.nextafter(ties, end) for end in (-np.inf, np.inf))])
    model = text_model(
        f"({halves.dtype}[n] h, float[m] f) => (a, b) {{ a = CastLike(h, f) b = CastLike(f, h) }}"
    )
    widened, narrowed = SETUPS[target].open(model).run(None, {"h": halves, "f": floats})
    assert_same_bits(widened, wide)
    assert_same_bits(narrowed, floats.astype(half))


@pytest.mark.parametrize("target", TARGETS)
def test_integers_wrap_round_and_round_once_to_floats(target):
    # The last would round twice, and wrongly, on a way through float64.
    x = np.int64([0, -1, 128, -129, 2**31, 2**32, 2**63 - 1, -(2**63), 2**60 + 2**36 + 1] * 3)
    model = text_model("""(int64[n] x) => (a, b, c, d, e) {
        a = Cast<to = 3>(x) b = Cast<to = 9>(x) c = Cast<to = 1>(x)
        d = Cast<to = 13>(x) e = Cast<to = 1>(d) }""")
    wanted = [x.astype(dtype) for dtype in (np.int8, bool, np.float32, np.uint64)]
    wanted.append(wanted[-1].astype(np.float32))
    for found, values in zip(SETUPS[target].open(model).run(None, {"x": x}), wanted, strict=True):
        np.testing.assert_array_equal(found, values, strict=True)
