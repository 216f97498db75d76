import math
from functools import cache

import numpy as np
import pytest

from mortise.compiler.kernel.vector_math import ERROR_BOUNDS
from tests.harness import text_model
from tests.harness.setups import SETUPS, TARGETS

EXACT = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf)}
MODEL = text_model("(float[n] x) => (a, b, c, d) { a = Exp(x) b = Log(x) c = Tanh(x) d = Erf(x) }")


@cache
def samples():
    """A sweep over all of float32, a finer one where the curves bend, and the special values."""
    sweep = np.arange(0, 2**32, 8191).astype(np.uint32).view(np.float32)
    specials = [0.0, -0.0, 1, np.inf, -np.inf, 1e-45, 88.7228, 88.7229, -103.9, -104]
    x = np.concatenate([sweep, np.linspace(-10, 10, 400_001), specials], dtype=np.float32)
    with np.errstate(all="ignore"):
        return x, {name: function(x.astype(float)) for name, function in EXACT.items()}


@pytest.mark.parametrize("target", TARGETS)
def test_errors_stay_within_the_stated_bounds(target):
    x, exact = samples()
    results = SETUPS[target].open(MODEL).run(None, {"x": x})
    for (name, wanted), found in zip(exact.items(), results, strict=True):
        with np.errstate(over="ignore"):
            rounded = wanted.astype(np.float32)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(found[~finite], rounded[~finite], name)
        assert (np.signbit(found) == np.signbit(wanted))[finite].all(), name
        errors = abs(found[finite] - wanted[finite]) / np.spacing(abs(rounded[finite]))
        assert errors.max() <= ERROR_BOUNDS[name], (name, x[finite][errors.argmax()])
