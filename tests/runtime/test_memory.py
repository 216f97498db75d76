"""Allocators, working memory that the caller hands in, and what sessions share."""

import gc
import weakref

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_allclose

import mortise
from tests.harness import open_session, seeded, text_model
from tests.harness.ledger import Ledger
from tests.harness.places import HOST, OPENCL, SHARED, at

W, X = seeded(256, 256) / 16, seeded(32, 256)
on_both = at(HOST, SHARED)


def layers(w):
    return text_model("(float[n, 256] x) => (y) { a = MatMul(x, w)  y = MatMul(a, w) }", w=w)


def assert_right(session, w=W, options=None):
    assert_allclose(session.run(None, {"x": X}, options)[0], X @ w @ w, atol=1e-4)


@on_both
def test_weights_and_working_memory_come_from_the_allocator_and_go_back(place):
    ledger = Ledger(place)
    session = ledger.open(layers(W))
    assert_right(session)
    assert ledger.nbytes >= W.nbytes + X.nbytes
    while gc.collect():  # Compiling leaves cycles behind, but a session has none.
        pass
    del session
    assert ledger.lent == {}


@on_both
def test_two_sessions_of_one_model_share_their_packed_weights(place):
    ledger = Ledger(place)
    first, second = ledger.open(layers(W)), ledger.open(layers(W))
    assert_right(first)
    alone = ledger.nbytes
    assert_right(second)
    third = ledger.open(layers(W))
    del first
    assert_right(third)
    assert ledger.nbytes - alone < W.nbytes


@on_both
def test_weights_that_differ_in_one_element_are_not_shared(place):
    other = W.copy()
    other[100, 7] += 1
    sessions = [open_session(place.request, layers(w)) for w in (W, other)]
    assert_right(sessions[0])
    assert_right(sessions[1], other)


@on_both
def test_a_run_works_in_the_memory_that_it_is_handed(place):
    ledger = Ledger(place)
    session = ledger.open(layers(W))
    (need,) = session.get_working_memory({"x": X}).values()
    weights = ledger.nbytes
    memory = place.tensor(np.zeros(need, np.uint8))
    assert_right(session, options=mortise.RunOptions(working_memory={place.provider: memory}))
    assert ledger.nbytes == weights
    assert np.count_nonzero(memory.numpy(copy=True)) > X.nbytes // 2
    too_little = mortise.RunOptions(working_memory={place.provider: place.empty([8], np.uint8)})
    with pytest.raises(mortise.InvalidArgument, match=f"{need:,} bytes"):
        session.run(None, {"x": X}, too_little)
    assert_right(session)


def test_an_allocator_that_gives_too_little_is_refused():
    ledger = Ledger(HOST)
    ledger.allocate, ledger.free = lambda nbytes, alignment: bytearray(1), lambda memory: None
    with pytest.raises(mortise.InvalidArgument, match="allocator was asked for"):
        assert_right(ledger.open(layers(W)))


def test_the_last_session_or_tensor_frees_the_context():
    queue = cl.CommandQueue(cl.Context([SHARED.device.queue.device]))
    sessions = [open_session((OPENCL, {"device": queue}), layers(W)) for _ in range(2)]
    tensor = mortise.Tensor(np.float32, [4], queue).allocate()
    context = weakref.ref(tensor.context)
    while sessions:
        assert_right(sessions[-1])
        assert sessions.pop()._runtime.providers[0].context is context()
    gc.collect()
    assert context() is not None
    del tensor
    assert context() is None
    assert queue.reference_count == 1
