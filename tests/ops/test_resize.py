import numpy as np
import pytest

from tests.harness import OPENCL, SIMD, check, node_case, open_session, oracle, seeded, together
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


def nearest_in_each_way(old, new, transform, **settings):
    x, roi = np.arange(old, dtype=np.float32), floats([0.1, 1]) if "crop" in transform else None
    common = {"coordinate_transformation_mode": transform, "roi": roi, "sizes": [new], **settings}
    ways = "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"
    return together(*(resized(x, nearest_mode=way, **common) for way in ways))


@pytest.mark.parametrize(
    ("provider", "transform"),
    [
        *((SIMD, way) for way in (*TRANSFORMS, "tf_half_pixel_for_nn", "tf_crop_and_resize")),
        (OPENCL, "half_pixel_symmetric"),
    ],
)
def test_nearest_picks_the_elements_that_float32_does(provider, transform):
    session = open_session(provider, nearest_in_each_way(2, 3, transform).model)
    for old, new in [(100, 30), (20, 6), (1080, 224), (750, 1333), (26, 64), (4500, 4400)]:
        case = nearest_in_each_way(old, new, transform, static=True)
        np.testing.assert_array_equal(session.run(None, case.feeds), oracle(case))


@pytest.mark.parametrize(("old", "new"), [(100, 30), (2050, 50), (3000, 1000), (70, 2870)])
def test_constant_lengths_pick_the_same_elements(old, new):
    settings = {"static": True, "constants": [0, 3]}
    check_each(SIMD, *(nearest_in_each_way(old, new, way, **settings) for way in TRANSFORMS))


def test_symmetric_coordinates_are_as_exact_as_in_float64():
    settings = {"coordinate_transformation_mode": "half_pixel_symmetric", "nearest_mode": "floor"}
    x = np.arange(85, dtype=np.float32)
    check(SIMD, resized(x, scales=[0.1], static=True, **settings))


def test_a_kept_aspect_ratio_is_rounded_in_float32():
    settings = {"keep_aspect_ratio_policy": "not_smaller", "constants": [3]}
    case = resized(np.zeros((22, 11), np.float32), sizes=[13, 1], **settings)
    check(SIMD, case)


def test_scales_that_change_no_length_change_nothing():
    cases = [resized(scales=[1, 1, 1.1, 1.1], mode=mode) for mode in ("nearest", "linear")]
    check_each(SIMD, *((case, X) for case in cases))
    check(SIMD, resized(scales=[1, 1, 2, 1.1], mode="linear", antialias=1))


def test_a_crop_applies_to_an_axis_that_keeps_its_length():
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear"}
    case = resized(floats([0, 4, 8]), sizes=[3], roi=floats([0, 0.5]), **crop)
    check(SIMD, case, floats([0, 2, 4]))


def test_a_region_may_cover_more_axes_than_are_listed():
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "axes": [3, 2], "static": True}
    check(SIMD, resized(sizes=[4, 3], roi=floats([0, 0, 0.1, 0.3, 1, 1, 0.8, 0.9]), **crop))


def test_integers_are_blended_bit_for_bit_as_in_onnxruntime():
    image = np.random.default_rng(0).integers(0, 256, (1, 3, 15, 640), np.uint8)
    last, linear = image.transpose(0, 2, 3, 1).copy(), {"mode": "linear", "constants": [3]}
    check_each(
        SIMD,
        resized(image, sizes=[1, 3, 22, 300], **linear),
        resized(last.view(np.int8), sizes=[1, 22, 300, 3], **linear),
        resized(image[0].astype(np.int32) - 99, sizes=[3, 22, 300], **linear),
        resized(last, sizes=[1, 9, 384, 3], antialias=1, **linear),
    )


@pytest.mark.parametrize("static", [False, True])
def test_antialiased_bytes_are_exact_at_the_edges_and_under_long_filters(static):
    cases = []
    for mode, rows, old, new in [("linear", 999, 23, 7), ("cubic", 1600, 4000, 150)]:
        image = np.random.default_rng(0).integers(0, 256, (rows, old), np.uint8)
        settings = {"mode": mode, "antialias": 1, "constants": [3], "static": static}
        cases.append(resized(image, sizes=[rows, new], **settings))
    check_each(SIMD, *cases)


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
    refused(resized(sizes=[1, 2, 0, 4]), "cannot resize")
    refused(node_case("Upsample", X, floats([1, 1, 0.5, 2]), opset=9), "at least 1")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_antialiasing_spreads_a_value_no_further_than_its_filter(value):
    x = seeded(6, 8)
    x[2, 3] = value
    check(SIMD, resized(x, sizes=[4, 5], mode="linear", antialias=1, static=True))
