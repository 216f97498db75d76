import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mortise
from mortise.compiler import cache
from mortise.providers.opencl import frame, table
from mortise.providers.opencl.driver import devices, programs
from mortise.providers.opencl.kernels import rendering
from mortise.providers.opencl.kernels.group import WorkGroupBuilder
from tests.harness import (
    OPENCL,
    SIMD,
    Case,
    check,
    node_case,
    open_session,
    run,
    seeded,
    text_model,
)
from tests.harness.places import DISCRETE, SHARED
from tests.providers.opencl.mocking import device

LAYER = text_model(
    "(float[n, 40] x) => (y) { p = MatMul(x, w)  y = Softmax(p) }", w=seeded(40, 40) / 6
)


def sources(monkeypatch):
    """A list that gathers each program's source."""
    found = []
    monkeypatch.setattr(
        table,
        "build",
        lambda c, kernels, _: found.append("".join(kernels)) or programs.build(c, kernels),
    )
    return found


def test_a_cpu_device_ranks_after_simd():
    names = mortise.get_available_providers()
    has_gpu = any(d.id == "gpu:0" for d in mortise.providers.registry.find(OPENCL).devices())
    assert (names.index(OPENCL) < names.index(SIMD)) == has_gpu


def test_without_a_driver_mortise_runs_and_says_what_to_install():
    script = """
import pyopencl, mortise
pyopencl.get_platforms = list
from tests.harness import OPENCL, SIMD, node_case, open_session, seeded
case = node_case("Abs", seeded(1) * 0 - 2)
print(open_session([OPENCL, SIMD], case.model).run(None, case.feeds)[0])"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.stdout == "[2.]\n"
    assert "pip install 'pyopencl[pocl]'" in finished.stderr


def test_a_pocl_that_cannot_compile_for_this_cpu_is_not_offered():
    script = """
import pyopencl
from mortise.providers import registry
def build(*_):
    raise pyopencl.RuntimeError("error: unknown target CPU 'generic'")
platforms = [p for p in pyopencl.get_platforms() if p.name == "Portable Computing Language"]
pyopencl.get_platforms = lambda: platforms
pyopencl.Program.build, pyopencl.Device.driver_version = build, "3.0-rc2"
print(registry.unavailable_reason(registry.OPENCL))"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "older than this CPU" in finished.stdout, finished.stderr


def test_a_driver_that_is_registered_twice_is_listed_once(monkeypatch):
    once, platforms = devices._installed_devices(), cl.get_platforms
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms() + platforms())
    assert devices._installed_devices.__wrapped__() == once != []


@pytest.mark.parametrize(
    ("traits", "lack"),
    [
        ({"extensions": "cl_khr_fp16"}, "64-bit integers"),
        ({"extensions": "cles_khr_int64", "single_fp_config": 8}, "NaNs, rounding to nearest"),
        ({"extensions": "cles_khr_int64"}, None),
    ],
)
def test_an_embedded_device_is_offered_only_if_it_has_enough(monkeypatch, traits, lack):
    for name, value in {"profile": "EMBEDDED_PROFILE", **traits}.items():
        monkeypatch.setattr(cl.Device, name, value)
    monkeypatch.setattr(devices, "all_devices", devices.all_devices.__wrapped__)
    reason = devices.unavailable_reason()
    assert lack in reason if lack else reason is None


def test_bad_devices_are_refused():
    with pytest.raises(mortise.InvalidArgument, match=r"no OpenCL device 'gpu:99'.*cpu:0"):
        open_session((OPENCL, {"device": "gpu:99"}), LAYER)
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    queue = cl.CommandQueue(SHARED.device.cl_context, properties=unordered)
    with pytest.raises(mortise.InvalidArgument, match="in order"):
        open_session((OPENCL, {"device": queue}), LAYER)


def test_a_device_without_doubles_leaves_them_out():
    with pytest.raises(mortise.Unsupported, match="float64 needs cl_khr_fp64"):
        run(device(has_doubles=False), node_case("Neg", seeded(3, dtype=np.float64)))


def test_a_tiny_device_gets_kernels_and_buffers_that_fit(monkeypatch):
    built, case = sources(monkeypatch), Case(LAYER, {"x": seeded(50, 40)})
    tiny = device(is_cpu=False, largest_group=16, local_bytes=0, largest_buffer=9100)
    check(tiny, case)
    assert "local " not in built[0]
    assert built[0].count("reqd_work_group_size(16,") == built[0].count("kernel ")
    with pytest.raises(mortise.DeviceFault, match="hold at most 9,100"):
        open_session(tiny, LAYER).run(None, {"x": seeded(60, 40)})


def test_a_gpu_changes_variants_with_the_length_and_builds_one_program():
    request = device(is_cpu=False, vendor="NVIDIA Corporation", compute_units=1)
    session, kernels = open_session(request, LAYER), []
    for length in (1, 20, 2, 9):
        feeds = {"x": seeded(length, 40)}
        with mortise.record(kernels=True) as recording:
            assert_allclose(session.run(None, feeds)[0].sum(axis=1), 1, 1e-5)
        kernels.append(recording.events[0].kernel)
    assert kernels == ["GridLoops", "TiledGemm", "GridLoops", "TiledGemm"]
    assert request[1]["device"].programs_built == 1


def test_threads_that_need_the_same_program_build_it_once(monkeypatch):
    load, context = programs._load, device()[1]["device"]
    monkeypatch.setattr(programs, "_load", lambda *given: time.sleep(0.05) or load(*given))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(programs.build, [context] * 2, [["kernel void k0() {}"]] * 2)
    assert first is second


def test_like_layers_share_a_kernel_whose_loads_are_vectors(monkeypatch):
    built = sources(monkeypatch)
    model = text_model("(float[n, 64] x) => (y) { a = Softmax(x)  b = Softmax(a)  y = Softmax(b) }")
    open_session(OPENCL, model).run(None, {"x": seeded(2, 64)})
    assert built[0].count("kernel ") == 1
    assert "global float4" in built[0]


def test_binaries_come_from_the_cache_and_a_bad_one_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("MORTISE_CACHE_DIR", str(tmp_path))

    def builds(**traits):
        request = device(caches_programs=False, **traits)
        check(request, node_case("Neg", seeded(3)), -seeded(3))
        return request[1]["device"].programs_built

    assert [builds(), builds()] == [1, 0]
    for entry in cache.folder().glob("*.bin"):
        cache.write(entry.stem, b"what another release of the driver wrote")
    assert [builds(), builds()] == [1, 0]
    assert builds(version="OpenCL 3.0, updated") == 1


def test_a_build_failure_hands_the_nodes_on(monkeypatch, capfd):
    monkeypatch.setattr(
        table, "build", lambda c, kernels, _: programs.build(c, [*kernels, "broken"])
    )
    case = node_case("Neg", seeded(3))
    with pytest.raises(mortise.DeviceFault, match="could not build"):
        run(OPENCL, case)
    session = open_session([OPENCL, SIMD], case.model, fallback=True)
    with pytest.warns(mortise.ProviderWarning):
        assert_array_equal(session.run(None, case.feeds)[0], -seeded(3))
    assert "could not build" in session.get_placement().partitions[0].nodes[0].reasons[OPENCL]


def test_integers_past_32_bits_get_wide_indices():
    model = text_model(
        "(int64 start, int64 stop, int64 step) => (y) { y = Range(start, stop, step) }"
    )
    session = open_session(OPENCL, model)
    for bounds in ((1, 9, 2), (1, 9 << 29, 1 << 29), (1 << 40, (1 << 40) + 5, 1), (3, 9, 2)):
        feeds = dict(zip(("start", "stop", "step"), map(np.array, bounds), strict=True))
        assert_array_equal(session.run(None, feeds)[0], np.arange(*bounds))


def test_a_position_past_2_to_the_31_is_reached():
    model = text_model(
        """(float[2] x, int64[2] shape, int64[1] i) => (y) {
            wide = Expand(x, shape)  flat = Reshape(wide, all)  y = Gather(flat, i) }""",
        all=[-1],
    )
    feeds = {"x": np.float32([5, 7]), "shape": np.array([3 << 30, 2]), "i": np.array([-1])}
    check(OPENCL, Case(model, feeds), np.float32([7]))


def test_a_long_launch_is_cut_into_slices(monkeypatch):
    monkeypatch.setitem(frame._BATCH_OPERATIONS, True, 2048)
    launches, enqueue = [], cl.enqueue_nd_range_kernel
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *a: launches.append(a) or enqueue(*a))
    case = node_case("Neg", seeded(1001))
    check(device(is_cpu=True, compute_units=1), case, -seeded(1001))
    assert len(launches) > 1


def test_a_discrete_device_counts_its_transfers():
    session = open_session(DISCRETE.request, LAYER)
    for length in (3, 300, 3):
        case = Case(LAYER, {"x": seeded(length, 40)})
        with mortise.record() as recording:
            (y,) = session.run(None, case.feeds)
        assert [(c.value, c.nbytes) for c in recording.copies] == [(n, y.nbytes) for n in "xy"]
        assert_array_equal(y, open_session(SHARED.request, LAYER).run(None, case.feeds)[0])


def test_events_name_their_nodes_and_count_their_work():
    with mortise.record(kernels=True) as recording:
        open_session(OPENCL, LAYER).run(None, {"x": seeded(3, 40)})
    product, softmax = recording.events
    assert (product.nodes, softmax.nodes) == (("MatMul 'p'",), ("Softmax 'y'",))
    assert (product.flops, softmax.nbytes) == (2 * 3 * 40 * 40, 2 * 3 * 40 * 4)
    assert product.start_ns < product.start_ns + product.duration_ns <= softmax.start_ns


def test_the_guard_bytes_catch_an_overrun(monkeypatch):
    below = WorkGroupBuilder.below
    monkeypatch.setattr(WorkGroupBuilder, "below", lambda k, at, end, **_: below(k, at, end + 1))
    case = node_case("Cast", seeded(13, dtype=np.int16), to=1, static=True)
    monkeypatch.setattr(rendering, "_rendered", {})
    with pytest.raises(AssertionError, match="wrote after a tensor of 52 bytes"):
        run(DISCRETE.request, case)


def test_a_cache_folder_that_cannot_be_made_only_costs_time(tmp_path):
    script = """
from tests.harness import OPENCL, node_case, run, seeded
print(run(OPENCL, node_case("Abs", seeded(1) * 0 - 2))[0])"""
    (tmp_path / "file").touch()
    folders = {"XDG_CACHE_HOME": str(tmp_path / "file"), "POCL_CACHE_DIR": str(tmp_path)}
    finished = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | folders
    )
    assert finished.stdout == "[2.]\n", finished.stderr


def test_the_first_run_builds_only_its_own_kernels_and_a_later_one_all_the_rest(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("MORTISE_CACHE_DIR", str(tmp_path))
    built = sources(monkeypatch)
    request = device(is_cpu=False, vendor="ARM", caches_programs=False)
    session = open_session(request, LAYER)
    for length, programs_so_far in ((1, 1), (2, 1), (20, 2), (1, 2), (300, 2)):
        assert_allclose(session.run(None, {"x": seeded(length, 40)})[0].sum(axis=1), 1, 1e-5)
        assert len(built) == programs_so_far
    assert [source.count("kernel ") for source in built] == [2, 1]
