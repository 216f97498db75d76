import numpy as np
import pytest

from tests.harness import SIMD, check, node_case, seeded
from tests.ops.checking import by_reference, check_each, floats, refused

X = seeded(2, 3, 8, 9)
# Ordinary, reaching outside, smaller than a pixel, and inside out.
BOXES = floats([[1, 2, 14, 13], [-5, 3, 25, 20], [4, 4, 4.5, 4.2], [9, 9, 3, 2]])
IMAGES = np.int64([1, 0, 1, 0])


def aligned(boxes=BOXES, images=IMAGES, **attributes):
    bins = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    return node_case("RoiAlign", X, boxes, images, **bins, **attributes)


def test_roi_align_takes_as_many_samples_as_each_box_needs(provider):
    check(provider, *by_reference(aligned()))


def test_roi_align_with_a_fixed_count_and_by_maximum():
    cases = aligned(sampling_ratio=2), aligned(mode="max"), aligned(mode="max", sampling_ratio=1)
    check_each(SIMD, *map(by_reference, cases))


def test_roi_align_did_not_shift_by_half_a_pixel_before_opset_16():
    _, expected = by_reference(aligned(coordinate_transformation_mode="output_half_pixel"))
    check(SIMD, aligned(opset=10), expected)


def test_no_regions_give_no_rows():
    check(SIMD, aligned(BOXES[:0], IMAGES[:0]), np.zeros((0, 3, 2, 3), np.float32))


def pooled(images=IMAGES):
    rois = np.column_stack([floats(images), BOXES])
    return node_case("MaxRoiPool", X, rois, pooled_shape=[3, 2], spatial_scale=0.5, opset=17)


def test_max_roi_pool(provider):
    check(provider, pooled())


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (aligned(images=IMAGES + 1), "batch index is out of range"),
        (pooled(IMAGES - 1), "batch index is out of range"),
        (aligned(BOXES * 1e30), "more than 16384 samples"),
    ],
)
def test_corrupt_regions_are_errors(case, message):
    refused(case, message)
