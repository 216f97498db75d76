import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

from mortise.compiler.errors import MortiseError
from tests.harness import SIMD, node_case, open_session, run, seeded, text_model

CPU, REFERENCE = FALLBACKS = "CPUExecutionProvider", "ReferenceExecutionProvider"


def test_the_cpu_provider_gives_exactly_onnxruntimes_numbers():
    model = text_model(
        """(float[1, 16, 9, 9] x) => (y) {
            c = Conv<pads = [1, 1, 1, 1]>(x, w)
            h = BatchNormalization(c, k, k, k, k)
            y = Tanh(h)
        }""",
        w=seeded(32, 16, 3, 3) / 30,
        k=abs(seeded(32)) + 1,
    )
    feeds = {"x": seeded(1, 16, 9, 9)}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert_array_equal(open_session(CPU, model).run(None, feeds), expected)


@pytest.mark.parametrize("fallback", FALLBACKS)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_types_that_numpy_lacks_pass_in_and_out(fallback, dtype):
    x = np.array([[1, -2, 3], [4, 0, -6], [7, 5, -1]]).astype(dtype)
    (y,) = run(fallback, node_case("Transpose", x[:, ::-1]))
    assert y.dtype == dtype
    assert_array_equal(y.astype(float), x[:, ::-1].T.astype(float))


def test_strings_and_maps_pass_round_our_kernels():
    model = text_model(
        """(string[n] words) => (y) {
            codes = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"],
                                            values_floats = [1.0, 2.0]>(words)
            row = Unsqueeze(codes, zero)
            scores = MatMul(row, w)
            y = ai.onnx.ml.ZipMap<classlabels_strings = ["sum", "first"]>(scores)
        }""",
        zero=[0],
        w=np.float32([[1, 1], [1, 0]]),
    )
    session = open_session(SIMD, model, fallback=True)
    assert session.get_placement().node_counts() == {CPU: 2, SIMD: 2}
    assert session.run(None, {"words": np.array(["b", "a"])}) == [[{"sum": 3, "first": 2}]]


def test_the_reference_takes_what_onnxruntime_lacks():
    case = node_case("Sub", *np.array([[6, 2], [1, 3]], ml_dtypes.bfloat16))
    session = open_session([CPU, REFERENCE], case.model)
    (partition,) = session.get_placement().partitions
    assert partition.provider == REFERENCE
    assert "onnxruntime refuses it" in partition.nodes[0].reasons[CPU]
    assert session.run(None, case.feeds)[0].tolist() == [5, -1]


@pytest.mark.parametrize("fallback", FALLBACKS)
def test_a_failed_run_is_our_error_and_the_session_goes_on(fallback):
    case = node_case("Reshape", seeded(6), [2, 3])
    session = open_session(fallback, case.model)
    with pytest.raises(MortiseError, match="eshape"):
        session.run(None, {**case.feeds, "x1": [4, 4]})
    (y,) = session.run(None, case.feeds)
    assert_array_equal(y, seeded(6).reshape(2, 3))
    assert not np.shares_memory(y, case.feeds["x0"])
