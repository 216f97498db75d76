import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import mortise
from models import catalog
from models.agreement import expectation
from mortise.adapters import plugin
from mortise.adapters.plugin import fused
from mortise.compiler.errors import Unsupported
from mortise.providers import Executable, Option, Provider, registry
from tests.harness import SIMD, Case, oracle, seeded, text_model
from tests.harness.running import native_log

NEGATING = "(float[n] x) => (float[n] y) { y = Neg(x) }"


def run_and_watch(session, feeds):
    """The outputs, the providers whose kernels ran, and the operators that they ran."""
    with mortise.record(kernels=True) as recording:
        outputs = session.run(None, feeds)
    operators = {node.split()[0] for event in recording.events for node in event.nodes}
    return outputs, {event.provider for event in recording.events}, operators


def test_our_kernels_run_inside_onnxruntime_at_any_size(stock, provider):
    model = text_model(
        """(float[n, 3, 9, 9] x, float[8] unused) => (float[n, 8] y, int64[n] best) {
            c = Conv<auto_pad = "SAME_UPPER", strides = [2, 1]>(x, w)
            r = LeakyRelu<alpha = 0.25>(c)
            y = ReduceMax<keepdims = 0>(r, axes)
            best = ArgMax<axis = 1, keepdims = 0>(y)
        }""",
        w=seeded(8, 3, 3, 3),
        axes=[2, 3],
    )
    session = stock(provider, model)
    assert provider in plugin.get_ep_names()
    assert session.get_providers()[0] == provider
    gc.collect()
    for batch in (2, 5, 0, 3000, 3000, 4):
        feeds = {"x": seeded(batch, 3, 9, 9), "unused": seeded(8)}
        (y, best), ran, operators = run_and_watch(session, feeds)
        assert_allclose(y, oracle(Case(model, feeds))[0], 1e-4, 1e-5, strict=True)
        assert_array_equal(best, y.argmax(1))
        assert not batch or (ran == {provider} and "Conv" in operators)


@pytest.mark.catalog
@pytest.mark.parametrize("name", catalog.WORKLOADS)
def test_the_catalogs_models_agree(stock, name):
    workload = catalog.WORKLOADS[name]
    has_control_flow = name in ("silero-vad", "keras-rnn")  # onnxruntime keeps those nodes.
    session = stock(SIMD, catalog.fetch(workload.model), fallback=has_control_flow)
    outputs, ran, _ = run_and_watch(session, workload.feeds())
    expected = expectation(workload)
    assert ran == {SIMD}
    assert expected.distance(outputs) <= expected.limit


def test_onnxruntime_keeps_the_rest_and_its_log_says_why(stock, capfd):
    model = text_model(
        """(int32[n] x, string[n] s) => (int32[n] y, string[n] t) {
            a = Add(x, x)
            h = com.microsoft.MurmurHash3<positive = 0>(a)
            y = Sub(h, a)
            t = Identity(s)
        }"""
    )
    feeds = {"x": np.arange(2, dtype=np.int32), "s": np.array(["a", "b"], object)}
    onnxruntime.set_default_logger_severity(1)
    try:
        outputs, _, operators = run_and_watch(stock(SIMD, model, fallback=True), feeds)
    finally:
        onnxruntime.set_default_logger_severity(2)
    assert_array_equal(outputs, oracle(Case(model, feeds)))
    assert operators == {"Add", "Sub"}
    log = native_log(capfd.readouterr().err)
    assert f"{SIMD} takes 2 of 4 nodes" in log
    assert "MurmurHash3 'h': there is no kernel" in log


@pytest.mark.parametrize("rows", [4, 1 << 20])
def test_only_a_heavy_loops_body_runs_on_our_kernels(stock, rows):
    model = text_model(
        """(int64 trips, float[2] x) => (float[2] y) {
            h = Abs(x)
            r = Loop(trips, , x) <body = go (int64 i, bool c, float[2] a) => (bool c, float[2] b) {
                s = Mul(a, h)
                row = Gather(k, i)
                b = Add(s, row)
            }>
            y = Sub(r, h)
        }""",
        k=np.tile(np.float32([1, 2]), (rows, 1)),
    )
    feeds = {"trips": np.array(3), "x": np.float32([2, -3])}
    (y,), _, operators = run_and_watch(stock(SIMD, model, fallback=True), feeds)
    assert_array_equal(y, [21, -58])
    assert {"Abs", "Sub"} <= operators
    assert ("Add" in operators) == (rows > 4)


def test_every_kind_of_attribute_and_packed_weights(stock):
    model = text_model(
        """(float[3, 1, 2] x) => (float[3, 1, 1, 2] y, int8[a, b, c] filled) {
            w = DequantizeLinear(packed, scale)
            y = RNN<hidden_size = 2, activations = ["LeakyRelu"], activation_alpha = [0.5]>(x, w, r)
            shape = Shape(x)
            some = NonZero(x)
            size = Shape(some)
            longer = Concat<axis = 0>(size, one)
            filled = ConstantOfShape<value = int8[1] {7}>(longer)
        }""",
        packed=np.array([[[1, -2], [-7, 3]]]).astype(ml_dtypes.int4),
        scale=np.float32(0.5),
        r=seeded(1, 2, 2),
        one=[1],
    )
    case = Case(model, {"x": seeded(3, 1, 2)})
    for found, wanted in zip(stock(SIMD, model).run(None, case.feeds), oracle(case), strict=True):
        assert_allclose(found, wanted, 1e-5, strict=True)


def test_an_initializer_can_be_overridden(stock):
    model = text_model("(float[1] x, float[1] w) => (float[1] y) { y = Sub(x, w) }", w=seeded(1))
    session, x = stock(SIMD, model), np.float32([5])
    assert session.run(None, {"x": x}) == [x - seeded(1)]
    assert session.run(None, {"x": x, "w": x}) == [0]


def test_large_tensors_are_not_copied(stock, monkeypatch):
    seen, input_of = [], fused.input_of
    monkeypatch.setattr(fused, "input_of", lambda *a: seen.append(input_of(*a)) or seen[-1])
    monkeypatch.delattr(fused, "copy_out")
    session = stock(SIMD, text_model(NEGATING))
    for length in (100_000, 200_000):
        x = seeded(length)
        with mortise.record() as recording:
            assert_array_equal(session.run(None, {"x": x})[0], -x)
        assert seen[-1][0].ctypes.data == x.ctypes.data
        assert not recording.copies


def test_an_error_arrives_as_onnxruntimes_and_the_session_goes_on(stock):
    model = text_model("(int64[1] i) => (float[1] y) { y = Gather(w, i) }", w=np.float32([4, 5]))
    session = stock(SIMD, model)
    with pytest.raises(InvalidArgument, match="Gather 'y'"):
        session.run(None, {"i": np.array([2])})
    assert session.run(None, {"i": np.array([1])}) == [5]


def test_a_wrong_option_is_named(stock):
    with pytest.raises(Exception, match=f"{SIMD} cannot take isa='z80'"):
        stock(SIMD, text_model(NEGATING), {"isa": "z80"})


def test_threads_share_a_session(stock):
    session = stock(SIMD, text_model(NEGATING))
    inputs = [seeded(length) for length in (3, 50_000, 70, 20_000)] * 25
    with ThreadPoolExecutor(4) as threads:
        for x, (y,) in zip(
            inputs, threads.map(lambda x: session.run(None, {"x": x}), inputs), strict=True
        ):
            assert_array_equal(y, -x)


class Scaling(Executable):
    def __init__(self, factor):
        self.factor = factor

    def run(self, inputs):
        if not self.factor:
            raise ZeroDivisionError("nothing to scale by")
        return [inputs[0] * self.factor]


class Stranger(Provider):
    name = "StrangerExecutionProvider"
    accepted_options = (Option("factor", "What Neg multiplies by.", -1, parse=int),)
    made: ClassVar = weakref.WeakSet()

    def query(self, node, graph):
        return None if node.op_type == "Neg" else "it only negates"

    def compile(self, graph):
        self.made.add(self)
        return Scaling(self.options["factor"])


def test_any_registered_provider_is_offered_with_its_options_and_is_freed(library, stock):
    registry.add(Stranger)
    onnxruntime.register_execution_provider_library(Stranger.name, library)
    try:
        options = {"factor": "3", "intra_op_num_threads": "5"}
        session, x = stock(Stranger.name, text_model(NEGATING), options), seeded(50_000)
        for _ in range(2):
            assert_array_equal(session.run(None, {"x": x})[0], 3 * x)
        assert [made.settings.threads for made in Stranger.made] == [5]
        with pytest.raises(Fail, match="ZeroDivisionError: nothing to scale by"):
            stock(Stranger.name, text_model(NEGATING), {"factor": "0"}).run(None, {"x": x})
        del session
        gc.collect()
        assert not Stranger.made
    finally:
        onnxruntime.unregister_execution_provider_library(Stranger.name)
        registry.remove(Stranger.name)


LIFE_OF_A_PROCESS = """
import contextlib, signal, sys, threading, time, numpy as np, onnxruntime
try:
    onnxruntime.register_execution_provider_library("early", sys.argv[1])
except Exception as error:
    print("get_library_path" in str(error))

from mortise.adapters import plugin
from mortise.system import host
onnxruntime.register_execution_provider_library("mortise", plugin.get_library_path())
session = onnxruntime.InferenceSession(sys.stdin.buffer.read(), providers=["SimdExecutionProvider"])
print(session.run(None, {"shape": np.array([2, 3])})[0])
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.3, host.interrupt).start()
try:
    with contextlib.suppress(Exception):
        session.run(None, {"shape": np.array([500_000, 1_000_000])})
    time.sleep(60)
except KeyboardInterrupt:
    print("interrupted")
print(session.run(None, {"shape": np.array([4, 3])})[0])
sys.kept_to_the_very_end = session
"""


def test_ctrl_c_and_an_exit_with_a_live_session(library):
    model = text_model(
        """(int64[2] shape) => (float y) {
            ones = ConstantOfShape<value = float[1] {1}>(shape)
            rows = ReduceSum(ones, one)
            y = ReduceSum<keepdims = 0>(rows)
        }""",
        one=[1],
    )
    command = [sys.executable, "-c", LIFE_OF_A_PROCESS, library]
    done = subprocess.run(command, input=model.SerializeToString(), capture_output=True, timeout=90)
    assert done.stdout.split() == [b"True", b"6.0", b"interrupted", b"12.0"], done.stderr
    assert done.returncode == 0
    log = native_log(done.stderr.decode())
    assert len(log.strip().splitlines()) == 1, log  # onnxruntime logs the failed run.


def test_without_the_library_only_this_route_says_what_it_needs(monkeypatch):
    monkeypatch.setattr(plugin, "find_spec", lambda name: None)
    with pytest.raises(Unsupported, match="no C compiler"):
        plugin.get_library_path()


def test_a_node_that_cannot_be_compiled_runs_on_onnxruntime(stock):
    model = text_model("(float[2] x, int64[k] shape) => (y) { h = Reshape(x, shape) y = Neg(h) }")
    feeds = {"x": np.float32([1, 2]), "shape": np.array([1] * 32 + [2])}
    assert stock(SIMD, model, fallback=True).run(None, feeds)[0].ravel().tolist() == [-1, -2]
    with pytest.raises(Exception, match="33 axes; the limit is 32"):
        stock(SIMD, model).run(None, feeds)


def run_on_one_buffer(session, memory, **feeds):
    """With `x` and `y` both bound to the array, as a decoder binds its past and its present."""
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, memory.dtype.type, memory.shape, memory.ctypes.data)
    binding.bind_output("y", "cpu", 0, memory.dtype.type, memory.shape, memory.ctypes.data)
    for name, value in feeds.items():
        binding.bind_cpu_input(name, value)
    with mortise.record(kernels=True) as recording:
        session.run_with_iobinding(binding)
    return recording


def test_an_output_may_be_bound_to_an_input_that_is_still_needed(stock, provider):
    graph = "(float[n, 128] x) => (float[n, 128] y) { y = Gather(x, order) }"
    order, memory = np.roll(np.arange(256), 1), seeded(256, 128)
    session = stock(provider, text_model(graph, order=order))
    for _ in range(3):
        wanted = memory[order]
        run_on_one_buffer(session, memory)
        assert_array_equal(memory, wanted)
    before = memory.copy()
    assert_array_equal(session.run(None, {"x": memory})[0], before[order])
    assert_array_equal(memory, before)


def test_a_shared_cache_is_updated_in_place_from_the_second_run_on(stock):
    graph = """(float[1, n, 128] x, float[1, 1, 128] row, int64[1] at) => (float[1, n, 128] y) {
        y = TensorScatter(x, row, at)
    }"""
    session, memory = stock(SIMD, text_model(graph, opset=24)), seeded(1, 256, 128)
    wanted, launches = memory.copy(), []
    for step in range(3):
        wanted[:, step] = row = seeded(1, 1, 128, seed=step)
        launches.append(
            len(run_on_one_buffer(session, memory, row=row, at=np.int64([step])).events)
        )
        assert_array_equal(memory, wanted)
    assert launches[0] - 1 == launches[1] == launches[2]  # The launch that copies the cache.
