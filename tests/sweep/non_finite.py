"""One NaN or infinity in an image, to see how far an operator spreads it."""

import numpy as np

from tests.sweep.drawing import is_float


def plant_non_finite(draw, x):
    if x.size and is_float(x.dtype) and draw.chance(0.1):
        x.flat[draw.between(0, x.size - 1)] = draw.pick([np.nan, np.inf, -np.inf])
    return x


def holds_non_finite(case):
    return not np.isfinite(case.inputs["X"].astype(float)).all()
