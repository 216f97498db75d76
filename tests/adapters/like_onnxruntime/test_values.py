"""`OrtValue` and `IOBinding`."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mortise
from tests.adapters.like_onnxruntime.common import B, W, X, Y
from tests.adapters.observing import serialised


def test_a_value_shares_its_arrays_memory(ort, session):
    x = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(x, "cpu", 0)
    assert (value.data_ptr(), value.tensor_size_in_bytes()) == (x.ctypes.data, 24)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.device_name(), value.is_tensor(), value.has_value()) == ("cpu", True, True)
    assert (value.is_sparse_tensor(), value.is_tensor_sequence()) == (False, False)
    value.update_inplace(2 * X)
    assert_array_equal(x, 2 * X)
    assert ort.OrtValue.from_dlpack(x).data_ptr() == x.ctypes.data
    (y,) = session.run_with_ort_values(["y"], {"x": value})
    assert_allclose(y.numpy(), 2 * X @ W + B, rtol=1e-5)
    bits = np.zeros(2, np.uint16)
    half = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    assert half.data_type() == "tensor(bfloat16)"


def test_binding_by_array_value_and_address(ort, session):
    binding, x, y = session.io_binding(), X.copy(), np.zeros_like(Y)
    binding.bind_cpu_input("x", x)
    binding.bind_output("size")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert_allclose(y, Y, rtol=1e-5)
    assert [output.shape() for output in binding.get_outputs()] == [[2], [2, 3]]
    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    value = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    binding.bind_input("x", "cpu", 0, onnx.TensorProto.FLOAT, x.shape, x.ctypes.data)
    binding.bind_ortvalue_output("y", value)
    x *= 2
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    assert_allclose(value.numpy(), 2 * X @ W + B, rtol=1e-5)
    assert_array_equal(binding.copy_outputs_to_cpu()[0], value.numpy())


def test_dlpack_takes_capsules_and_bfloat16(ort):
    x = X.copy()
    value = ort.OrtValue.from_dlpack(x.__dlpack__())
    value.update_inplace(2 * X)
    assert_array_equal(x, 2 * X)
    bits = X.astype(ml_dtypes.bfloat16).view(np.uint16)
    for maker in (onnxruntime, mortise):
        half = maker.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
        for source in (half, half.__dlpack__()):
            value = ort.OrtValue.from_dlpack(source)
            assert (value.data_type(), value.data_ptr()) == ("tensor(bfloat16)", bits.ctypes.data)
    session = ort.InferenceSession(serialised("(bfloat16[m, n] x) => (y) { y = Cast<to = 1>(x) }"))
    assert_allclose(session.run(None, {"x": value})[0], X, rtol=2**-8)


@pytest.mark.parametrize("maker", [onnxruntime, mortise], ids=lambda module: module.__name__)
def test_sequences_and_strings_pass_between_the_packages_as_values(ort, maker):
    first = maker.InferenceSession(
        serialised("(float[3] x) => (s, t) { s = SequenceConstruct(x, x)  t = Cast<to = 8>(x) }")
    )
    second = ort.InferenceSession(
        serialised("""(seq(float[3]) s, string[3] t) => (y) {
            a = ConcatFromSequence<axis = 0>(s)  b = Cast<to = 1>(t)
            y = Concat<axis = 0>(a, b) }""")
    )
    s, t = first.run_with_ort_values(None, {"x": maker.OrtValue.ortvalue_from_numpy(B)})
    (y,) = second.run_with_ort_values(None, {"s": s, "t": t})
    assert_allclose(y.numpy(), np.tile(B, 3), rtol=1e-5)


def test_a_sequence_has_the_element_type_of_its_tensors(ort):
    session = ort.InferenceSession(serialised("(float[3] x) => (y) { y = SequenceConstruct(x) }"))
    (y,) = session.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(B)})
    assert y.element_type() == onnx.TensorProto.FLOAT
