"""A kernel that the driver will not build or launch gives way to a smaller variant."""

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mortise
from mortise.providers.opencl import table
from mortise.providers.opencl.driver import programs
from tests.harness import OPENCL, SIMD, open_session, seeded, text_model
from tests.harness.places import run_bound
from tests.providers.opencl.mocking import device

MODEL = text_model("(float[3, 40] x) => (s, y) { s = ReduceSum(x, axes)  y = Neg(x) }", axes=[1])
X = seeded(3, 40)
QUERY = cl.kernel_work_group_info


@pytest.fixture
def groups(monkeypatch):
    """The work-group sizes of the launches that the driver has accepted."""
    sizes, enqueue = [], cl.enqueue_nd_range_kernel

    def launch(queue, kernel, items, group, *rest):
        event = enqueue(queue, kernel, items, group, *rest)
        sizes.append(group[0])
        return event

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", launch)
    return sizes


def answer(monkeypatch, query, value):
    """The driver says `value(name, group)` of each kernel."""
    ask = cl.Kernel.get_work_group_info

    def get_work_group_info(kernel, param, device):
        group = ask(kernel, QUERY.COMPILE_WORK_GROUP_SIZE, device)[0]
        return value(kernel.function_name, group) if param == query else ask(kernel, param, device)

    monkeypatch.setattr(cl.Kernel, "get_work_group_info", get_work_group_info)


def refuse_launches(monkeypatch, is_refused):
    enqueue = cl.enqueue_nd_range_kernel

    def launch(queue, kernel, items, group, *rest):
        wrong = (group[0] + 1,) if is_refused(kernel.function_name, group[0]) else group
        return enqueue(queue, kernel, items, wrong, *rest)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", launch)


def run_twice(request):
    session = open_session(request, MODEL)
    for _ in range(2):
        sums, negated = session.run(None, {"x": X})
        assert_allclose(sums, X.sum(axis=1, keepdims=True), 1e-5, 1e-5)
        assert_array_equal(negated, -X)
    return session


@pytest.mark.parametrize(
    ("query", "value"),
    [
        (QUERY.WORK_GROUP_SIZE, lambda name, group: 32 if name == "k0" else 64),
        (QUERY.LOCAL_MEM_SIZE, lambda name, group: (name == "k0" and group > 16) << 40),
    ],
    ids=["work-items", "local memory"],
)
def test_a_kernel_has_lower_limits_than_its_device(monkeypatch, groups, query, value):
    answer(monkeypatch, query, value)
    run_twice(device(is_cpu=True))
    assert groups == [16, 64] * 2


def test_a_launch_is_refused(monkeypatch, groups):
    refuse_launches(monkeypatch, lambda name, group: name == "k1" and group > 16)
    run_twice(device(is_cpu=True))
    assert groups == [64, 64, 16, 64, 16]


def test_one_kernel_does_not_build(monkeypatch, groups, capfd):
    def build(context, kernels, binary):
        is_large = any("size(64," in x and " k1(" in x for x in kernels)
        return programs.build(context, [*kernels, "too much shared data"] if is_large else kernels)

    monkeypatch.setattr(table, "build", build)
    run_twice(device(is_cpu=True))
    assert groups == [64, 16] * 2


def test_the_tuner_starts_from_a_variant_that_runs(monkeypatch, groups, capsys):
    answer(monkeypatch, QUERY.WORK_GROUP_SIZE, lambda name, group: 32)
    name, options = device(is_cpu=True, largest_group=64)
    run_twice((name, {**options, "tuning": "rapid"}))
    assert set(groups) == {16}


def test_without_any_variant_the_next_provider_runs(monkeypatch):
    answer(monkeypatch, QUERY.WORK_GROUP_SIZE, lambda name, group: 0)
    session = open_session([device(), SIMD], MODEL, fallback=True)
    with pytest.warns(mortise.ProviderWarning, match="no reduction kernel is left.*gives it 0"):
        assert_array_equal(session.run(None, {"x": X})[1], -X)
    assert OPENCL not in session.get_placement().node_counts()


def test_a_run_that_may_have_changed_an_input_is_not_repeated(monkeypatch):
    model = text_model("""(float[4] x, int64[1] at, float[1] more) => (y) {
        y = ScatterElements<reduction = "add">(x, at, more) }""")
    request = device(is_cpu=True)
    x = mortise.Tensor.from_numpy(np.zeros(4, np.float32), request[1]["device"], copy=True)
    refuse_launches(monkeypatch, lambda name, group: group > 16)
    feeds = {"x": x, "at": np.int64([1]), "more": np.float32([5])}
    with pytest.raises(mortise.DeviceFault, match=r"^OpenCL could not launch"):
        run_bound(open_session(request, model), feeds, {"y": x})
