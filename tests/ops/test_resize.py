import numpy as np
import pytest

from tests.harness import SIMD, check, node_case, open_session, seeded
from tests.ops.checking import by_reference, check_each, floats, refused

X = seeded(1, 2, 5, 7)
TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]


def resized(x=X, *, scales=None, sizes=None, roi=None, **settings):
    scales = None if scales is None else floats(scales)
    return node_case("Resize", x, roi, scales, sizes, **settings)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_each_transform_in_each_mode(transform):
    common = {"coordinate_transformation_mode": transform, "sizes": [1, 2, 8, 3]}
    cases = [resized(mode=mode, **common) for mode in ("linear", "cubic")]
    cases += [resized(nearest_mode=way, **common) for way in ("floor", "round_prefer_ceil")]
    check_each(SIMD, *map(by_reference, cases))


def test_constant_and_run_time_scales(provider):
    cases = [
        resized(scales=[1, 1, 2, 3], constants=[2]),
        resized(scales=[1, 1, 1.7, 0.6], mode="linear"),
        resized(scales=[0.5, 0.75], axes=[3, 2], constants=[2], mode="cubic", antialias=1),
    ]
    check_each(provider, *map(by_reference, cases))


def test_crops_and_aspect_ratios():
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    cases = [
        resized(sizes=[4, 4], axes=[2, 3], roi=floats([0.2, 0.3, 1.3, 0.9]), mode="linear", **crop),
        resized(sizes=[9, 9], axes=[2, 3], keep_aspect_ratio_policy="not_larger"),
        resized(sizes=[1, 2, 9, 9], mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5),
    ]
    check_each(SIMD, *map(by_reference, cases))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_older_opsets_are_asymmetric(mode):
    check(SIMD, node_case("Upsample", X, scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7))
    check(SIMD, node_case("Resize", X, floats([1, 1, 0.6, 2]), mode=mode, opset=10))


def test_integers_are_rounded_and_saturate():
    x = np.uint8([0, 0, 255, 255])
    (_, exact) = by_reference(resized(x.astype(np.float32), sizes=[8], mode="cubic"))
    assert exact.min() < 0
    check(SIMD, resized(x, sizes=[8], mode="cubic"), np.rint(exact).clip(0, 255).astype(np.uint8))


def test_one_session_serves_every_size():
    session = open_session(SIMD, resized(sizes=[1, 2, 3, 4], mode="linear").model)
    for old, new in [((5, 7), (3, 4)), ((2, 9), (6, 9)), ((1, 4), (3, 1))]:
        case, expected = by_reference(
            resized(seeded(1, 2, *old), sizes=[1, 2, *new], mode="linear")
        )
        np.testing.assert_allclose(session.run(None, case.feeds)[0], expected, atol=1e-5)


def test_impossible_targets_are_errors():
    refused(resized(scales=[1, 1, -1, 1]), "positive")
    refused(resized(scales=[1, 1, 2, 2], sizes=[1, 2, 3, 4]), "not both")
