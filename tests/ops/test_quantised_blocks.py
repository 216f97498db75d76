import ml_dtypes
import numpy as np
import pytest

import mortise
from mortise.compiler.weights import Weight
from tests.harness import (
    SIMD,
    Case,
    check,
    node_case,
    open_session,
    run,
    seeded,
    text_model,
    together,
)
from tests.ops.test_quantised_products import EVERY_TARGET

MICROSOFT = {"domain": "com.microsoft"}


def packed(codes, bits):
    """Along the last axis, from the low end of each byte."""
    count = 8 // bits
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)])
    fields = codes.reshape(*codes.shape[:-1], -1, count) << np.arange(0, 8, bits)
    return fields.sum(-1).astype(np.uint8)


def blocks(a, columns, bits=4, block=32, zeros=None, constants=range(1, 6), **attributes):
    """A MatMulNBits, and its weights as real numbers."""
    random, depth = np.random.default_rng(bits), a.shape[-1]
    grid = columns, -(-depth // block)
    codes, zero = (random.integers(0, 1 << bits, shape) for shape in ((*grid, block), grid))
    scales = (seeded(*grid) / 2**bits).astype(a.dtype)
    if zeros is None:
        zero, given = np.full(grid, 1 << (bits - 1)), None
    elif zeros == "packed":
        given = packed(zero, bits)
    else:
        zero = given = (zero + 0.25).astype(a.dtype)
    weights = (codes - zero[..., None]) * scales[..., None].astype(float)
    case = node_case(
        *("MatMulNBits", a, packed(codes, bits), scales, given),
        **{"K": depth, "N": columns, "bits": bits, "block_size": block, **MICROSOFT, **attributes},
        constants=constants,
    )
    return case, weights.reshape(columns, -1)[:, :depth].T


def whole_steps(*shape, block):
    """Numbers that int8 holds exactly, with a scale for each block."""
    random = np.random.default_rng(shape)
    a = random.integers(-127, 128, shape)
    a[..., ::block] = 127
    units = 2.0 ** random.integers(-9, -5, (*shape[:-1], -(-shape[-1] // block)))
    return (a * units.repeat(block, -1)[..., : shape[-1]]).astype(np.float32)


@EVERY_TARGET
@pytest.mark.parametrize("level", [0, 4])
def test_one_session_serves_decoding_and_prompts(provider, level):
    case, weights = blocks(seeded(2, 96), 45, accuracy_level=level)
    session = open_session(provider, case.model)
    for rows in (2, 1, 3, 4, 5, 6, 7, 8, 61):
        a = whole_steps(rows, 96, block=32) if level == 4 else seeded(rows, 96)
        np.testing.assert_allclose(session.run(None, {"x0": a})[0], a @ weights, 1e-5, 2e-5)


@pytest.mark.parametrize("level", [1, 4])
def test_all_widths_zero_points_and_short_last_blocks(provider, level):
    cases, expected = [], []
    for bits, block, zeros in [(2, 16, "packed"), (4, 128, "real"), (8, 32, "packed")]:
        a = whole_steps(2, 3, 150, block=block)
        case, weights = blocks(a, 19, bits, block, zeros, accuracy_level=level)
        cases.append(case)
        expected.append((a @ weights).astype(np.float32))
    check(provider, together(*cases), *expected, rtol=1e-5, atol=5e-5)


def test_only_the_lowest_accuracy_level_rounds_the_input():
    a = seeded(3, 64)
    errors = []
    for level in range(5):
        case, weights = blocks(a, 32, accuracy_level=level)
        errors.append(np.abs(run(SIMD, case)[0] - a @ weights).max())
    assert max(errors[:4]) < 1e-5 < errors[4] < 0.1


def test_a_constant_input_is_rounded_as_in_onnxruntime():
    check(SIMD, blocks(seeded(3, 64), 32, constants=range(6), accuracy_level=4)[0])


def test_zeros_and_nans_survive_rounding(provider):
    a = np.zeros((3, 32), np.float32)
    a[1, 5], a[2, 7] = np.nan, 1e-42
    (y,) = run(provider, blocks(a, 4, accuracy_level=4)[0])
    np.testing.assert_allclose(y, [[0] * 4, [np.nan] * 4, [0] * 4], atol=1e-30)


def test_half_precision_and_weights_that_arrive_with_the_run(provider):
    a = seeded(3, 40, dtype=np.float16)
    half, weights = blocks(a, 17, zeros="packed")
    fed, _ = blocks(a, 17, zeros="packed", constants=())
    expected = (a @ weights).astype(np.float16)
    check(provider, together(half, fed), expected, expected, rtol=2e-3, atol=1e-3)


def test_group_indices_and_bias_agree_with_onnxruntime(provider):
    codes, groups = seeded(5, 2, 8, dtype=np.uint8) * 25, np.arange(32, dtype=np.int32) % 2
    inputs = seeded(3, 32), codes, seeded(5, 2), None, groups, seeded(5)
    settings = {"K": 32, "N": 5, "bits": 4, "block_size": 16, **MICROSOFT}
    check(provider, node_case("MatMulNBits", *inputs, constants=range(1, 6), **settings))


def test_weights_of_the_wrong_size_are_named(provider):
    inputs = seeded(1, 32), seeded(5, 2, 7, dtype=np.uint8), seeded(5, 2)
    case = node_case("MatMulNBits", *inputs, K=32, N=5, block_size=16, **MICROSOFT)
    with pytest.raises(mortise.InvalidArgument, match=r"B has the shape \[5, 2, 7\], not"):
        run(provider, case)


def decoded_product(dtype, transposed, block):
    info, depth = ml_dtypes.iinfo(dtype), 72
    grid = (-(-depth // block), 21) if block else (21,)
    random = np.random.default_rng(0)
    codes, zero = (random.integers(info.min, info.max + 1, n) for n in ((depth, 21), grid))
    scale, a = seeded(*grid) / info.max, seeded(3, depth)
    spread = [x.repeat(block, 0)[:depth] if block else x for x in (zero, scale)]
    expected = (a @ ((codes - spread[0]) * spread[1])).astype(np.float32)
    arrays = {"q": codes.astype(dtype), "s": scale, "z": zero.astype(dtype)}
    axis = int(bool(block) == transposed)
    model = text_model(
        f"""(float[n, {depth}] a) => (y) {{
            w = DequantizeLinear<axis = {axis}, block_size = {block}>(q, s, z)
            y = Gemm<transB = {int(transposed)}>(a, w)
        }}""",
        opset=25,
        **{name: x.T.copy() if transposed else x for name, x in arrays.items()},
    )
    return Case(model, {"a": a}), expected


@pytest.mark.parametrize(
    "settings",
    [
        (ml_dtypes.int4, False, 32),
        (ml_dtypes.uint2, True, 16),
        (np.int8, True, 0),
        (ml_dtypes.uint4, False, 24),
    ],
    ids=str,
)
def test_dequantised_constants_are_multiplied(provider, settings):
    case, expected = decoded_product(*settings)
    check(provider, case, expected, atol=5e-5)


@pytest.mark.parametrize("form", ["MatMulNBits", "DequantizeLinear"])
def test_codes_are_kept_only_in_packed_form_and_can_be_restored(form, monkeypatch):
    released = []

    def release(weight, restore, original=Weight.release):
        released.append((weight, weight.array().copy()))
        original(weight, restore)

    monkeypatch.setattr(Weight, "release", release)
    if form == "MatMulNBits":
        case, _ = blocks(seeded(3, 72), 21)
    else:
        case, _ = decoded_product(ml_dtypes.int4, False, 32)
    run(SIMD, case)
    assert any(weight.size >= 72 * 21 // 2 for weight, _ in released)
    for weight, before in released:
        assert (weight.array().dtype, weight.array().shape) == (before.dtype, before.shape)
        assert weight.array().tobytes() == before.tobytes()


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gathering_packed_rows(provider, bits):
    random = np.random.default_rng(0)
    codes, zero = random.integers(0, 1 << bits, (6, 48)), random.integers(0, 1 << bits, (6, 3))
    scales, indices = seeded(6, 3), np.array([[5, -6, 6], [-7, 2, 2]])
    cases, expected = [], []
    for given, offset in ((packed(zero, bits), zero.repeat(16, 1)), (None, 1 << (bits - 1))):
        table = np.pad((codes - offset) * scales.repeat(16, 1), [(0, 1), (0, 0)])
        expected.append(table[[[5, 0, 6], [6, 2, 2]]].astype(np.float32))
        inputs = packed(codes, bits), indices, scales, given
        settings = {"bits": bits, "block_size": 16, "constants": [0, 2, 3], **MICROSOFT}
        cases.append(node_case("GatherBlockQuantized", *inputs, **settings))
    check(provider, together(*cases), *expected)


def test_gathering_signed_nibbles_along_another_axis(provider):
    codes = np.random.default_rng(0).integers(-8, 8, (20, 5))
    scales, indices = seeded(2, 5), np.array([4, 0], np.int32)
    case = node_case(
        *("GatherBlockQuantized", codes.astype(ml_dtypes.int4), indices, scales),
        **{"gather_axis": 1, "quantize_axis": 0, "block_size": 16, **MICROSOFT},
        constants=[0, 2],
    )
    check(provider, case, (codes * scales.repeat(16, 0)[:20])[:, indices].astype(np.float32))
