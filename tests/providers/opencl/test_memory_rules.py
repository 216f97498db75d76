"""What the specification asks of memory that the host and a device both use."""

from itertools import pairwise

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import mortise
from mortise.providers.opencl.driver import staging
from mortise.providers.opencl.driver.context import OpenCLContext
from mortise.providers.opencl.frame import OpenCLFrame
from mortise.providers.tensors.host import address_of, aligned_bytes
from tests.harness import OPENCL, open_session, seeded, text_model
from tests.harness.places import DISCRETE, SHARED, run_bound
from tests.providers.opencl.mocking import device

SUM = text_model("(float[n] a, float[n] b) => (y) { y = Add(a, b) }")


class Caching(OpenCLContext):
    """Its driver keeps a copy of the host's memory, as the specification allows."""

    def __init__(self):
        super().__init__(SHARED.device.queue, "opencl:caching", may_share=False)
        self.shares_memory = True

    def _wrap(self, memory, *, writable):
        return cl.Buffer(self.cl_context, cl.mem_flags.COPY_HOST_PTR, hostbuf=memory)


def test_a_driver_that_caches_shared_memory_is_told_of_each_change():
    context, table = Caching(), seeded(50)
    model = text_model("(int64[n] at) => (y) { y = Gather(table, at) }", table=table)
    session = open_session((OPENCL, {"device": context}), model)
    for at in (np.arange(9)[1:], np.arange(30)[1:]):
        assert_array_equal(session.run(None, {"at": at})[0], table[at])
    with pytest.raises(mortise.InvalidArgument, match="Gather"):
        session.run(None, {"at": np.int64([50])})
    at, y = (mortise.Tensor(kind, [2], context).allocate() for kind in (np.int64, np.float32))
    for first in (3, 4):
        at.numpy()[:] = first, 7
        run_bound(session, {"at": at}, {"y": y})
        assert_array_equal(y.numpy(), table[[first, 7]])


def test_no_two_buffers_of_a_run_overlap(monkeypatch):
    spans, bind = set(), OpenCLFrame.bind

    def noting(frame, number, handle, offset):
        first = address_of(handle.get_host_array((1,), np.uint8))
        spans.add((first, first + handle.size, handle.int_ptr))
        bind(frame, number, handle, offset)

    monkeypatch.setattr(OpenCLFrame, "bind", noting)
    session, whole = open_session(SHARED.request, SUM), aligned_bytes(4096).view(np.float32)
    whole[:] = seeded(1024)
    for a, b in ((whole, whole), (whole[:512], whole[256:768]), (whole[512:], whole[:512])):
        spans.clear()
        with mortise.record() as recording:
            assert_array_equal(session.run(None, {"a": a, "b": b})[0], a + b)
        ordered = sorted(spans)
        assert all(x[1] <= y[0] for x, y in pairwise(ordered))
        assert not recording.copies


def test_shared_virtual_memory_needs_no_more_alignment_than_it_can_get():
    context = device(alignment=1 << 20)[1]["device"]
    tensors = [mortise.Tensor(np.float32, [5], context).allocate(svm=True) for _ in range(3)]
    assert all(tensor.data_ptr() % 128 == 0 for tensor in tensors)


def test_a_large_array_travels_while_the_rest_of_it_is_copied(monkeypatch):
    monkeypatch.setattr(staging, "_PIECE", 1024)
    session, send, seen = open_session(DISCRETE.request, SUM), staging.Staging.send, []
    a, b, zeros = seeded(700), seeded(700, seed=1), np.zeros(700, np.float32)
    session.run(None, {"a": zeros, "b": zeros})

    def noting(own, queue, end, commands, start=0):
        seen.append((start, end, np.count_nonzero(own.host[:2800].view(np.float32))))
        send(own, queue, end, commands, start)

    monkeypatch.setattr(staging.Staging, "send", noting)
    assert_array_equal(session.run(None, {"a": a, "b": b})[0], a + b)
    assert seen[:3] == [(0, 1024, 256), (1024, 2048, 512), (2048, 2800, 700)]


def test_a_new_length_sets_no_argument_but_the_operands(monkeypatch):
    model = text_model("(float[n, 64] x) => (y) { a = Softmax(x)  b = Softmax(a)  y = Softmax(b) }")
    session, calls, set_arg = open_session(DISCRETE.request, model), [], cl.Kernel.set_arg
    wanted = session.run(None, {"x": seeded(9, 64)})[0]
    monkeypatch.setattr(cl.Kernel, "set_arg", lambda *a: calls.append(a) or set_arg(*a))
    assert_array_equal(session.run(None, {"x": seeded(9, 64)[:5]})[0], wanted[:5])
    assert len(calls) == 2
