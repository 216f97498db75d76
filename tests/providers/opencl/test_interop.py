"""Zero copy between tensor handles and pyopencl, shown by identity and by the counters."""

import gc

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from numpy.testing import assert_array_equal

import mortise
from mortise import Tensor
from tests.harness import OPENCL, open_session, seeded, text_model
from tests.harness.places import DISCRETE, SHARED, at, run_bound

NEGATE = text_model("(float[n, 64] x) => (y) { y = Neg(x) }")
X = seeded(70, 64)


_contexts = []
"""On Intel's CPU runtime, a queue does not keep its context valid."""


def new_queue():
    _contexts.append(cl.Context([SHARED.device.queue.device]))
    return cl.CommandQueue(_contexts[-1])


@pytest.fixture(scope="module")
def queue():
    """A caller's own."""
    return cl.CommandQueue(SHARED.device.cl_context)


@pytest.fixture(scope="module")
def session(queue):
    return open_session((OPENCL, {"device": queue}), NEGATE)


def test_a_run_reads_and_writes_the_callers_arrays(session, queue):
    x, y = cl.array.to_device(queue, X), cl.array.empty(queue, X.shape, X.dtype)
    source, target = Tensor.from_opencl(x), Tensor.from_opencl(y)
    assert run_bound(session, {"x": source}, {"y": target}).bytes_copied == 0
    assert_array_equal(y.get(), -X)
    assert target.to_opencl().base_data.int_ptr == y.base_data.int_ptr


def test_a_buffer_is_shared_and_outlives_its_name(session, queue):
    buffer = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=X)
    x, y = Tensor.from_opencl(buffer, np.float32, X.shape, queue), Tensor(np.float32, None, queue)
    assert x.to_opencl().base_data.int_ptr == buffer.int_ptr
    cl.enqueue_copy(queue, buffer, 2 * X)
    del buffer
    gc.collect()
    assert run_bound(session, {"x": x}, {"y": y}).bytes_copied == 0
    assert_array_equal(y.to_opencl().get(), -2 * X)


def test_a_slice_that_is_not_aligned_for_vectors_is_still_shared(session, queue):
    whole = cl.array.to_device(queue, np.append(np.float32(0), X))
    x, y = Tensor.from_opencl(whole[1:].reshape(X.shape)), Tensor(np.float32, None, queue)
    assert run_bound(session, {"x": x}, {"y": y}).bytes_copied == 0
    assert_array_equal(y.numpy(copy=True), -X)


@at(SHARED, DISCRETE)
def test_an_exported_sub_tensor_is_a_view(place):
    tensor = place.tensor(X)
    rows = tensor.sub_tensor((2, 64), (3, 0)).to_opencl()
    assert (rows.base_data.int_ptr, rows.offset) == (tensor.to_opencl().base_data.int_ptr, 3 * 256)
    rows.set(np.zeros((2, 64), np.float32))
    assert_array_equal(np.flatnonzero(~tensor.numpy(copy=True).any(axis=1)), [3, 4])
    assert not tensor.release_if_unused()


def test_shared_virtual_memory_keeps_its_address(session, queue):
    memory = cl.fsvm_empty(queue.context, X.shape, X.dtype, alignment=0)
    memory[...] = X
    x = Tensor.from_opencl(cl.SVM(memory), device=queue)
    y = Tensor(np.float32, X.shape, queue).allocate(svm=True)
    assert run_bound(session, {"x": x}, {"y": y}).bytes_copied == 0
    assert x.to_svm().svm_ptr == x.data_ptr() == memory.ctypes.data
    assert y.to_svm().svm_ptr == y.data_ptr()
    assert_array_equal(y.to_svm().mem.view(np.float32), -X.ravel())


def test_what_cannot_be_shared_is_refused_or_copied_on_request(queue):
    transposed, foreign = cl.array.to_device(queue, X).T, cl.array.to_device(new_queue(), X)
    odd = np.append(np.float32(0), X)[1:]
    over_host = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=odd)
    for memory, reason, values in (
        (transposed, "strides", X.T),
        (foreign, "another OpenCL", X),
        (cl.array.Array(queue, X.shape, X.dtype, data=over_host), "alignment", X),
    ):
        with pytest.raises(mortise.InvalidArgument, match=reason):
            Tensor.from_opencl(memory, device=queue)
        copy = Tensor.from_opencl(memory, device=queue, copy=True)
        assert_array_equal(copy.numpy(copy=True), values)
    with pytest.raises(mortise.InvalidArgument, match="svm=True"):
        SHARED.tensor(X).to_svm()
    with pytest.raises(mortise.InvalidArgument, match="not on an OpenCL device"):
        Tensor.from_numpy(X).to_opencl()
    with pytest.raises(mortise.InvalidArgument, match="needs 17,920 bytes, not 16"):
        Tensor.from_opencl(cl.Buffer(queue.context, 0, 16), np.float32, X.shape)


def test_a_read_only_buffer_takes_no_output(session, queue):
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_ONLY, X.nbytes)
    with pytest.raises(mortise.InvalidArgument, match="read-only"):
        run_bound(session, {"x": X}, {"y": Tensor.from_opencl(buffer, X.dtype, X.shape, queue)})


def test_a_buffer_that_was_released_under_a_tensor_stays_valid(session, queue):
    buffer = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=X)
    x, y = Tensor.from_opencl(buffer, X.dtype, X.shape, queue), Tensor(np.float32, None, queue)
    buffer.release()
    run_bound(session, {"x": x}, {"y": y})
    assert_array_equal(y.numpy(copy=True), -X)
