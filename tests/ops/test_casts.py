import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import mortise
from tests.harness import SIMD, check, node_case, open_session, run, text_model

MINIFLOATS = [
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e5m2fnuz,
    ml_dtypes.float4_e2m1fn,
]


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def there_and_back(source, dtypes, **attributes):
    extra = "".join(f", {name} = {value}" for name, value in attributes.items())
    nodes = [
        f"t{n} = Cast<to = {code_of(dtype)}{extra}>(x) y{n} = Cast<to = {code_of(source)}>(t{n})"
        for n, dtype in enumerate(dtypes)
    ]
    name = helper.tensor_dtype_to_string(code_of(source)).split(".")[1].lower()
    outputs = ", ".join(f"y{n}" for n in range(len(dtypes)))
    return text_model(f"({name}[n] x) => ({outputs}) {{ {' '.join(nodes)} }}", opset=25)


@pytest.mark.parametrize(
    ("x", "dtypes"),
    [
        (
            np.array([1.7, -2.6, 0.1, 100.03, 0], np.float32),
            [np.int32, np.int8, np.bool_, np.float16, ml_dtypes.bfloat16],
        ),
        (
            np.array([-1, 9, 300, 2**24 + 1, 2**40 + 5]),
            [np.int32, np.uint8, np.float32, np.bool_, ml_dtypes.int4, ml_dtypes.uint2],
        ),
        (np.array([0.1, 1 + 2.0**-40]), [np.float32]),
    ],
)
def test_a_cast_that_loses_information_is_not_undone_by_the_next(provider, x, dtypes):
    found = open_session(provider, there_and_back(x.dtype, dtypes)).run(None, {"x": x})
    for y, dtype in zip(found, dtypes, strict=True):
        assert not np.array_equal(y, x)
        np.testing.assert_array_equal(y, x.astype(dtype).astype(x.dtype), str(dtype))


def test_floats_are_truncated_towards_zero_up_to_the_ends_of_each_integer_type(provider):
    dtypes = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
    session = open_session(provider, there_and_back(np.float64, dtypes))
    for number, dtype in enumerate(dtypes):
        low, high = float(np.iinfo(dtype).min), np.nextafter(np.iinfo(dtype).max + 1.0, 0)
        x = np.array([low, low + 0.5, -0.9, -0.0, 0.9, 1.5, 2.5, high / 2 + 1, high])
        np.testing.assert_array_equal(session.run(None, {"x": x})[number], np.trunc(x))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint8])
def test_floats_out_of_range_give_one_answer_whether_folded_or_not(provider, dtype):
    x = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30] * 4, np.float32)
    # What NumPy gives on x86: the lowest 32- or 64-bit integer, of which a byte keeps the end.
    expected = np.full(x.shape, np.iinfo(dtype).min, dtype)
    for constants in ([], [0]):
        check(provider, node_case("Cast", x, to=code_of(dtype), constants=constants), expected)


def test_every_half_rounds_to_each_minifloat_as_in_ml_dtypes(provider):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    model = there_and_back(np.float32, MINIFLOATS, saturate=0)
    for y, dtype in zip(open_session(provider, model).run(None, {"x": x}), MINIFLOATS, strict=True):
        with np.errstate(all="ignore"):
            expected = x.astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(y, expected, str(dtype))


def test_saturation_stops_at_the_largest_number_and_keeps_nan(provider):
    x = np.array([1e9, -1e9, np.inf, np.nan], np.float32)
    model = there_and_back(np.float32, MINIFLOATS[:4])
    found = open_session(provider, model).run(None, {"x": x})
    for y, largest in zip(found, [448, 240, 57344, 57344], strict=True):
        np.testing.assert_array_equal(y, [largest, -largest, largest, np.nan])


def test_a_double_is_rounded_once_on_its_way_to_a_half(provider):
    just_over_a_tie = np.array([1 + 2.0**-11 + 2.0**-40])
    (y,) = run(provider, node_case("Cast", just_over_a_tie, to=code_of(np.float16)))
    assert y[0] == 1 + 2.0**-10


def test_bitcast_refuses_types_of_different_widths(provider):
    case = node_case("BitCast", np.zeros(2, np.float32), to=code_of(np.int16), opset=26)
    with pytest.raises(mortise.MortiseError, match=r"(?i)bit"):
        run(provider, case)


def test_float16_results_are_not_rounded_between_the_steps_of_a_sum(provider):
    model = text_model("(float16[n] x) => (y) { e = Exp(x) s = ReduceSum(e) y = Log(s) }")
    (y,) = open_session(provider, model).run(None, {"x": np.float16([0, -10])})
    np.testing.assert_allclose(y.astype(float), np.log1p(np.exp(-10)), 5e-3)


def test_floats_are_rounded_to_a_sub_byte_integer_and_then_wrap(provider):
    """onnxruntime rounds ties away from zero, and ONNX's suite keeps the low bits."""
    x = np.float32([-9, -8.4, -2.5, 0.49999997, 0.5, 4.6, 7.9, 8])
    (y,) = open_session(provider, there_and_back(np.float32, [ml_dtypes.int4])).run(None, {"x": x})
    np.testing.assert_array_equal(y, [7, -8, -3, 0, 1, 5, -8, -8])


@pytest.mark.parametrize(("saturate", "lowest"), [(1, 2.0**-127), (0, np.nan)])
def test_a_negative_number_is_below_every_power_of_two(saturate, lowest):
    model = there_and_back(np.float32, [ml_dtypes.float8_e8m0fnu], saturate=saturate)
    (y,) = open_session(SIMD, model).run(None, {"x": np.float32([-4, 4])})
    np.testing.assert_array_equal(y, [lowest, 4])
