"""Operators that move or make elements, and compute nothing."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import mortise
from tests.harness import SIMD, Case, check, node_case, open_session, seeded, text_model
from tests.ops.checking import by_reference, check_each, floats, refused

X = seeded(2, 3, 4)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int64, np.float16, np.float64])
def test_elements_of_any_type_are_moved_exactly(dtype):
    x = seeded(2, 3, 4, dtype=dtype)
    check_each(
        SIMD,
        (node_case("Reshape", x, [0, -1]), x.reshape(2, 12)),
        (node_case("Transpose", x, perm=[2, 0, 1]), x.transpose(2, 0, 1)),
        (node_case("Tile", x, [1, 2, 3]), np.tile(x, [1, 2, 3])),
        (node_case("Concat", x, x[:, :0], x[:, :1], axis=-2), np.concatenate([x, x[:, :1]], 1)),
        (node_case("Trilu", x, 1), np.triu(x, 1)),
        (node_case("Pad", x, [0, 1, 0, 0, 0, 2]), np.pad(x, [(0, 0), (1, 0), (0, 2)])),
        rtol=0,
        atol=0,
    )


def test_axes_and_lengths_were_attributes_in_older_opsets():
    old = {"opset": 9}
    check_each(
        SIMD,
        (node_case("Squeeze", X[:1], axes=[0], **old), X[0]),
        (node_case("Unsqueeze", X, axes=[0, 4], **old), X[None, ..., None]),
        (node_case("Split", X, split=[1, 3], axis=2, outputs=2, **old), X[..., :1], X[..., 1:]),
        (node_case("Slice", X, starts=[1], ends=[-1], axes=[2], **old), X[..., 1:-1]),
        (node_case("Pad", X[0, 0], pads=[1, 0], value=7.0, **old), floats([7, *X[0, 0]])),
        (node_case("Clip", X, min=-0.5, **old), X.clip(-0.5)),
        (node_case("ReduceSum", X, axes=[1], keepdims=0, **old), X.sum(1)),
    )


def test_padding_with_the_tensor_itself_may_exceed_its_length(provider):
    x = seeded(3, 4)
    rows = [
        (node_case("Pad", x, [7, 0, 1, 9], mode=mode), np.pad(x, [(7, 1), (0, 9)], mode))
        for mode in ("reflect", "edge", "wrap")
    ]
    cropped = node_case("Pad", x, [-1, 2], None, [-1], mode="edge")
    check_each(provider, *rows, (cropped, np.pad(x[:, 1:], [(0, 0), (0, 2)], "edge")))


def test_pads_may_be_a_matrix_of_one_row():
    x = seeded(3, 4)
    check(SIMD, node_case("Pad", x, [[1, 0, 2, 3]]), np.pad(x, [(1, 2), (0, 3)]))


def test_center_crop_pad_puts_the_odd_element_behind():
    expected = np.pad(X[:, :, 1:2], [(0, 0), (1, 2), (0, 0)])
    check(SIMD, node_case("CenterCropPad", X, [6, 1], axes=[1, -1]), expected)


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_space_to_depth_undoes_depth_to_space(provider, mode):
    x = seeded(2, 8, 3, 2)
    spread = by_reference(node_case("DepthToSpace", x, blocksize=2, mode=mode, opset=28))
    back = node_case("SpaceToDepth", spread[1], blocksize=2, mode=mode, opset=28)
    check_each(provider, spread, (back, x))


def test_tensors_that_follow_from_positions(provider):
    hot = floats([[2, 2, 2, 2], [2, 2, 2, 5], [5, 2, 2, 2]])
    check_each(
        provider,
        (node_case("EyeLike", X[0], k=-1, dtype=TensorProto.INT32), np.eye(3, 4, -1, np.int32)),
        (node_case("Trilu", X, -(2**63), upper=0), 0 * X),
        (node_case("OneHot", floats([-1, 3, -4, 1.9]), floats(3.5), floats([2, 5]), axis=0), hot),
        (node_case("Range", 10, 3, -3), np.int64([10, 7, 4])),
        (node_case("Range", *floats([1, 2, 0.3])), floats([1, 1.3, 1.6, 1.9])),
    )


def test_bfloat16_is_moved_too():
    x = seeded(3, 3, dtype=ml_dtypes.bfloat16)
    check(SIMD, node_case("Trilu", x, upper=0), np.tril(x), rtol=0, atol=0)


def test_a_transpose_that_moves_nothing_does_not_transpose_a_gemm(provider):
    graph = """(float[4,4] a, float[4,4] b) => (y) {
        same = Transpose<perm=[0,1]>(a)
        y = Gemm(same, b)
    }"""
    a, b = seeded(4, 4), seeded(4, 4, seed=1)
    check(provider, Case(text_model(graph), {"a": a, "b": b}), a @ b)


def test_a_length_is_inferred_beside_a_true_zero():
    check(SIMD, node_case("Reshape", seeded(0, 6), [0, 2, -1], allowzero=1), seeded(0, 2, 3))


def test_an_empty_list_squeezes_every_axis_of_length_1():
    x = seeded(1, 3, 1, 2)
    check_each(
        SIMD,
        (node_case("Squeeze", x, np.zeros(0, np.int64)), x[0, :, 0]),
        (node_case("Squeeze", x, [0, -4]), x[0]),
    )


@pytest.mark.parametrize("constants", [(), (1, 2, 3, 4)])
def test_a_backward_slice_to_the_largest_integer_reaches_the_start(constants):
    x = floats([0, 1, 2, 3])
    wanted = {2**63 - 1: x[2::-1], 2**31 - 1: x[2::-1], 2**31: x[:0]}
    for end, y in wanted.items():
        check(SIMD, node_case("Slice", x, [2], [end], [0], [-1], constants=constants), y)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (node_case("Reshape", X, [5, -1]), r"cannot reshape \[2, 3, 4\] to \[5, -1\]"),
        (node_case("Squeeze", X, [1]), "cannot squeeze"),
        (node_case("Split", X, [1, 2], outputs=2), "cannot split 2"),
        (node_case("Split", X, [1, 1], outputs=2, num_outputs=2), "cannot have both"),
        (node_case("Range", *floats([1, 0, 0])), "delta cannot be 0"),
        (node_case("Expand", X, [3, 3]), "do not broadcast"),
        (node_case("Pad", X, [1, 1]), "2 pads were given, not 6"),
        (node_case("Pad", X[0, 0], [-3, -2]), r"shape \[-1\]"),
        (node_case("DepthToSpace", X[None], blocksize=2), "2 channels cannot form blocks of 4"),
        (node_case("OneHot", [0], 0, [0, 1]), "depth has to be positive"),
        (node_case("OneHot", 0, 2, [0, 1]), "not rank 1 or more"),
        (node_case("Reshape", X, [[4, 6]]), r"shape \[1, 2\], not rank 1"),
        (node_case("Flatten", X, axis=-1, opset=10), "cannot be negative before opset 11"),
        (node_case("Pad", X[0, 0], [1, 1], floats([0, 0]), mode="edge"), "one value was expected"),
    ],
)
def test_impossible_shapes_are_errors(case, message):
    refused(case, message)


def test_a_float32_range_is_as_long_as_float64_makes_it(provider):
    random = np.random.default_rng(0)
    first, step = random.standard_normal((2, 150)) * 10.0 ** random.integers(-6, 6, (2, 150))
    near_a_step = np.float32([first, first + step * random.integers(-2, 300, 150), step]).T
    edges = [[0, 1, 0.1], [-1e-10, 1, 1], [-1e-20, 1, 1], [1e9, 1e9 + 64, 0.1], [5, 5, 1]]
    edges += [[0, 1e-44, 3e-45], [0, 1e-30, 1e30], [-3e38, 3e38, 1e38], [0, 1, np.inf]]
    case = node_case("Range", *np.float32([0, 1, 1]))
    session = open_session(provider, case.model)
    for bounds in (*near_a_step, *np.float32(edges)):
        start, limit, delta = map(float, bounds)
        (y,) = session.run(None, dict(zip(case.feeds, map(np.array, bounds), strict=True)))
        assert len(y) == max(np.ceil((limit - start) / delta), 0), bounds
    for bounds in np.float32([[0, np.inf, 1], [np.nan, 1, 1], [0, 1, np.nan], [0, 1e30, 1]]):
        with pytest.raises(mortise.InvalidArgument):
            session.run(None, dict(zip(case.feeds, map(np.array, bounds), strict=True)))
