"""A command that fails is a `DeviceFault`, and never an earlier run's answer."""

import contextlib
import threading

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import mortise
from mortise.providers.opencl import frame
from mortise.providers.opencl.driver.context import OpenCLContext
from tests.harness import OPENCL, SIMD, open_session, text_model
from tests.harness.places import SHARED, run_bound

MODEL = text_model("(float[n] x, int64[k] at) => (y) { y = Gather(x, at) }")
OLD, NEW = ({"x": np.float32([n, 2 * n]), "at": np.int64([1, 0])} for n in (1, 10))
OUT_OF_RESOURCES = -5

_failed = []
"""PoCL aborts when some failed events are released."""


@pytest.fixture(params=["shared", "discrete"])
def context(request):
    queue = cl.CommandQueue(SHARED.device.cl_context)
    return OpenCLContext(queue, f"opencl:{request.param}", may_share=request.param == "shared")


@contextlib.contextmanager
def losing(function, context, which=0):
    """One call of pyopencl's function enqueues nothing, and gives an event that has failed.

    That is how a driver behaves that goes on with its queue after a failure.
    """
    real, calls = getattr(cl, function), []

    def enqueue(*arguments, **keywords):
        calls.append(None)
        if len(calls) != which + 1:
            return real(*arguments, **keywords)
        _failed.append(event := cl.UserEvent(context.cl_context))
        event.set_status(OUT_OF_RESOURCES)
        return (real(*arguments)[0], event) if function == "enqueue_map_buffer" else event

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cl, function, enqueue)
        with pytest.raises(mortise.DeviceFault, match="command failed with the status -5"):
            yield


def warm_session(context, model=MODEL, **options):
    session = open_session((OPENCL, {"device": context, **options}), model)
    session.run(None, OLD)
    return session


@pytest.mark.parametrize("way", ["plain", "bound", "profiled"])
def test_a_failed_launch_is_raised_and_the_session_lives(context, way):
    session, y = warm_session(context), mortise.Tensor(np.float32, [2], context).allocate()
    recording = mortise.record(kernels=True) if way == "profiled" else contextlib.nullcontext()
    with losing("enqueue_nd_range_kernel", context), recording:
        run_bound(session, NEW, {"y": y}) if way == "bound" else session.run(None, NEW)
    assert_array_equal(session.run(None, NEW)[0], [20, 10])


def test_an_early_launch_of_a_long_run(context, monkeypatch):
    monkeypatch.setitem(frame._BATCH_OPERATIONS, context.info.is_cpu, 1024)
    session = warm_session(context)
    with losing("enqueue_nd_range_kernel", context):
        session.run(None, {**NEW, "at": np.zeros(1 << 20, np.int64)})


@pytest.mark.parametrize("context", ["discrete"], indirect=True)
def test_each_transfer_of_a_run(context):
    session = warm_session(context)
    for which in range(4):  # Two inputs, the flag for a bad index, and the output.
        with losing("enqueue_copy", context, which):
            session.run(None, NEW)
        assert_array_equal(session.run(None, OLD)[0], [2, 1])


@pytest.mark.parametrize("context", ["discrete"], indirect=True)
def test_the_transfers_of_a_tensor(context):
    tensor = mortise.Tensor.from_numpy(OLD["x"], context, copy=True)
    with losing("enqueue_copy", context):
        tensor.write(NEW["x"])
    with losing("enqueue_copy", context):
        tensor.numpy(copy=True)
    with losing("enqueue_map_buffer", context):
        context.pinned(64)


@pytest.mark.parametrize("context", ["shared"], indirect=True)
def test_the_tuner_records_no_time_for_a_failed_launch(context, tmp_path):
    model = text_model("(float[n, 8] x) => (y) { y = Softmax(x) }")
    options = {"device": context, "tuning": "rapid", "tuning_file": tmp_path / "tuning.json"}
    with losing("enqueue_nd_range_kernel", context):
        open_session((OPENCL, options), model).run(None, {"x": np.ones((4, 8), np.float32)})
    assert not options["tuning_file"].exists()


def test_the_next_provider_answers_after_the_driver_fails_the_queue(context, monkeypatch):
    if context.info.driver.startswith("Intel"):
        pytest.skip("this driver runs the commands after a failed one, and they succeed")
    session = open_session([(OPENCL, {"device": context}), SIMD], MODEL, fallback=True)
    session.run(None, OLD)
    gate, finish = cl.UserEvent(context.cl_context), cl.CommandQueue.finish
    _failed.extend([gate, cl.enqueue_marker(context.queue, wait_for=[gate])])
    once = threading.Lock()

    def fail_and_finish(queue):
        if once.acquire(blocking=False):
            gate.set_status(OUT_OF_RESOURCES)
        finish(queue)

    monkeypatch.setattr(cl.CommandQueue, "finish", fail_and_finish)
    with pytest.warns(mortise.ProviderWarning):
        assert_array_equal(session.run(None, NEW)[0], [20, 10])
    assert session.get_placement().node_counts() == {SIMD: 1}
