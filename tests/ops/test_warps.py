import numpy as np
import pytest

from tests.harness import SIMD, check, node_case, oracle, seeded
from tests.ops.checking import by_reference, check_each, floats, refused

X, GRID = seeded(2, 2, 4, 5), 1.5 * seeded(2, 3, 3, 2)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_in_each_mode(padding):
    cases = [
        node_case("GridSample", X, GRID, mode=mode, padding_mode=padding, align_corners=corners)
        for mode in ("nearest", "linear", "cubic")
        for corners in (0, 1)
    ]
    check_each(SIMD, *cases)


def test_cubic_taps_beyond_the_border_repeat_it(provider):
    check(provider, node_case("GridSample", X, GRID, mode="cubic", padding_mode="border"))


def test_grid_sample_rounds_ties_as_onnxruntime_does(provider):
    x, ties = seeded(1, 1, 1, 1333), (2 * np.arange(1334) / 1333 - 1).astype(np.float32)
    grid = np.stack([ties, 0 * ties], -1)[None, None]
    check(provider, node_case("GridSample", x, grid, mode="nearest"), rtol=0, atol=0)


def test_grid_sample_of_a_volume(provider):
    check(provider, node_case("GridSample", seeded(1, 2, 3, 4, 5), seeded(1, 2, 3, 2, 3)))


def test_grid_sample_had_other_names_for_its_modes():
    check(SIMD, node_case("GridSample", X, GRID, mode="bilinear", opset=16))


def test_points_far_outside_read_nothing():
    grid = floats([[[3], [-1e10], [1e18], [0]]])
    x = floats([[[np.inf, 2, np.inf]]])
    check(SIMD, node_case("GridSample", x, grid, mode="nearest"), floats([[[0, 0, 0, 2]]]))


def test_points_that_are_not_finite_read_the_first_edge(provider):
    grid = floats([[[[np.nan, 0], [0.5, np.inf], [-np.inf, 1e30]]]])
    check_each(
        provider,
        *(node_case("GridSample", X[:1], grid, align_corners=corners) for corners in (0, 1)),
    )


def test_points_too_far_for_a_fraction_still_read_the_border():
    case = node_case(
        "GridSample", floats([[[5, 6, 7]]]), floats([[[-1e9], [1e9]]]), padding_mode="border"
    )
    check(SIMD, case, floats([[[5, 7]]]))


def test_affine_grid(provider):
    check_each(
        provider,
        node_case("AffineGrid", seeded(2, 2, 3), [2, 3, 4, 5]),
        node_case("AffineGrid", seeded(1, 3, 4), [1, 1, 2, 3, 4], align_corners=1),
        node_case("AffineGrid", seeded(1, 2, 3), [1, 1, 1, 4], align_corners=1),
    )


def test_deformable_convolution(provider):
    inputs = (
        seeded(1, 4, 4, 5),
        seeded(2, 2, 2, 2),
        seeded(1, 16, 2, 4),
        seeded(2),
        seeded(1, 8, 2, 4),
    )
    attributes = {"group": 2, "offset_group": 2, "strides": [2, 1], "dilations": [1, 2]}
    check(
        provider, *by_reference(node_case("DeformConv", *inputs, pads=[1, 0, 0, 1], **attributes))
    )


def test_without_offsets_a_deformable_convolution_is_an_ordinary_one():
    x, weights = seeded(2, 2, 3, 4, 3), seeded(3, 2, 2, 2, 1)
    case = node_case("DeformConv", x, weights, np.zeros((2, 12, 2, 3, 3), np.float32))
    check(SIMD, case, *oracle(node_case("Conv", x, weights)))


def test_a_grid_with_too_many_coordinates_is_an_error():
    refused(node_case("GridSample", X, seeded(2, 3, 3, 3)), "the grid has the shape")
