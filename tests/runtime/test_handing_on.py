"""A node that its provider claimed, and then cannot compile, goes to the next provider."""

import gc
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mortise
from mortise.compiler.ir.tensor import ancestry
from mortise.providers import lowering
from mortise.providers.compiled import compiling, control_flow, trace
from mortise.providers.simd.provider import SimdProvider
from mortise.runtime.partitioning import reassignment
from tests.harness import OPENCL, SIMD, open_session, seeded, text_model
from tests.harness.places import HOST, everywhere, run_bound, toy_provider

CPU = "CPUExecutionProvider"
X = seeded(6)
RESHAPED = text_model(
    """(float[n] x, int64[k] shape) => (y) {
    a = Neg(x)  b = Reshape(a, shape)  c = Reshape(b, flat)  y = Relu(c) }""",
    flat=[-1],
)
USUAL, MANY_AXES, WRONG = (
    {"x": X, "shape": np.array(shape)} for shape in ([2, 3], [6] + [1] * 32, [4, 4])
)
CHAIN = text_model("(float[n] x) => (y) { a = Neg(x)  b = Exp(a)  c = Tanh(b)  y = Add(c, x) }")
CHAIN_RESULT = np.tanh(np.exp(-X)) + X


def moved(placement):
    """The nodes on onnxruntime's kernels, with their reasons."""
    found = {}
    for partition in placement.partitions:
        if partition.provider == CPU:
            found |= {node.name: node.reasons for node in partition.nodes}
        for body in partition.bodies.values():
            found |= moved(body)
    return found


@pytest.fixture
def fail_on(monkeypatch):
    """`fail_on(operator, error)` makes the operator's lowering raise."""

    def arrange(op_type, error=None):
        def lower(node, values):
            if node.op_type == op_type:
                raise error or mortise.Unsupported(f"{node}: not for these shapes")
            return lowering.lower(node, values)

        monkeypatch.setattr(trace, "lower", lower)
        monkeypatch.setattr(control_flow, "lower", lower)

    return arrange


@pytest.fixture
def replans(monkeypatch):
    seen, reassign = [], reassignment.reassign
    monkeypatch.setattr(
        reassignment, "reassign", lambda *given: seen.append(None) or reassign(*given)
    )
    return seen


def test_only_the_node_moves_and_the_placement_says_why(provider):
    session = open_session(provider, RESHAPED, fallback=True)
    assert_array_equal(session.run(None, MANY_AXES)[0], np.maximum(-X, 0))
    placement = session.get_placement()
    assert placement.node_counts() == {provider: 3, CPU: 1}
    assert "33 axes; the limit is 32" in moved(placement)["b"][provider]
    assert_array_equal(session.run(None, USUAL)[0], np.maximum(-X, 0))


@pytest.mark.opencl
def test_each_provider_in_turn_gives_its_reason():
    session = open_session([OPENCL, SIMD], RESHAPED, fallback=True)
    session.run(None, MANY_AXES)
    assert list(moved(session.get_placement())["b"]) == [OPENCL, SIMD]


def test_a_wrong_input_names_the_node_and_moves_nothing():
    session = open_session(SIMD, RESHAPED, fallback=True)
    with pytest.raises(mortise.InvalidArgument, match=r"^Reshape 'b': "):
        session.run(None, WRONG)
    assert session.get_placement().node_counts() == {SIMD: 4}
    assert_array_equal(session.run(None, USUAL)[0], np.maximum(-X, 0))
    session.run(None, MANY_AXES)
    assert "33 axes" in moved(session.get_placement())["b"][SIMD]


def test_a_stream_of_wrong_inputs_compiles_nothing(compilations, replans):
    session, counts = open_session(SIMD, RESHAPED, fallback=True), []
    for _ in range(3):
        session.run(None, USUAL)
        with pytest.raises(mortise.InvalidArgument, match="Reshape 'b'"):
            session.run(None, WRONG)
        counts.append((len(compilations), len(replans)))
    assert counts[0] == counts[-1]


def test_later_runs_compile_nothing(compilations, replans):
    session = open_session(SIMD, RESHAPED, fallback=True)
    session.run(None, MANY_AXES)
    before = len(compilations)
    for _ in range(3):
        session.run(None, MANY_AXES)
    assert (len(compilations), len(replans)) == (before, 1)


@pytest.mark.parametrize("by_option", [False, True])
def test_without_fallback_the_error_is_raised(by_option):
    session = open_session(SIMD, RESHAPED, fallback=not by_option)
    session.disable_fallback()
    with pytest.raises(mortise.InvalidArgument, match=r"Reshape 'b'.*33 axes"):
        session.run(None, MANY_AXES)


def test_an_absurd_size_is_refused_and_not_handed_on(replans):
    model = text_model("(int64[2] shape) => (y) { y = ConstantOfShape(shape) }")
    with pytest.raises(mortise.InvalidArgument, match="the limit is 549,755,813,888"):
        open_session(SIMD, model, fallback=True).run(None, {"shape": [10**6, 10**6]})
    assert not replans


def test_onnx_reference_does_not_judge_inputs_that_we_found_wrong(fail_on):
    fail_on("Neg", mortise.InvalidArgument("its input is wrong"))
    model = text_model("""(float[n] x) => (y) {
        half = Cast<to = 16>(x)  a = Neg(half)  y = Cast<to = 1>(a) }""")
    session = open_session([SIMD, "ReferenceExecutionProvider"], model, fallback=True)
    with pytest.raises(mortise.InvalidArgument, match="its input is wrong"):
        session.run(None, {"x": X})


@pytest.mark.parametrize("error", [RecursionError("too deep"), ZeroDivisionError("a bug")])
def test_a_fault_of_the_lowering_itself(fail_on, error):
    fail_on("Exp", error)
    session = open_session(SIMD, CHAIN, fallback=True)
    with pytest.warns(mortise.ProviderWarning, match=f"compiler failed.*{error}"):
        assert_allclose(session.run(None, {"x": X})[0], CHAIN_RESULT, 1e-5)
    reason = f"its compiler failed: {type(error).__name__}: {error}"
    assert moved(session.get_placement()) == {"b": {SIMD: reason}}


def test_a_fault_of_the_lowering_does_not_hide_a_wrong_input(fail_on):
    fail_on("Reshape", ZeroDivisionError())
    with pytest.raises(mortise.MortiseError, match="Reshape 'b': in onnxruntime's partition"):
        open_session(SIMD, RESHAPED, fallback=True).run(None, WRONG)


@pytest.mark.filterwarnings("ignore:a provider's compiler failed")
def test_the_node_that_the_planner_fails_on_is_found(monkeypatch):
    build = SimdProvider.build

    def refusing(self, recipe):
        assert not any("Tanh" in tensor.origin for tensor in ancestry(recipe.outputs)), "a bug"
        return build(self, recipe)

    monkeypatch.setattr(SimdProvider, "build", refusing)
    session = open_session(SIMD, CHAIN, fallback=True)
    for _ in range(2):
        assert_allclose(session.run(None, {"x": X})[0], CHAIN_RESULT, 1e-5)
    assert list(moved(session.get_placement())) == ["c"]


@pytest.mark.filterwarnings("ignore:a provider's compiler failed")
def test_nodes_that_all_fail_become_one_partition(monkeypatch):
    monkeypatch.setattr(SimdProvider, "build", lambda self, recipe: [][0])
    session = open_session(SIMD, CHAIN, fallback=True)
    for _ in range(2):
        assert_allclose(session.run(None, {"x": X})[0], CHAIN_RESULT, 1e-5)
    assert [partition.provider for partition in session.get_placement().partitions] == [CPU]


def test_several_failing_nodes_move_in_one_run(fail_on):
    fail_on("Abs")
    links = " ".join(f"a{n} = Abs(x{n}) x{n + 1} = Neg(a{n})" for n in range(6))
    session = open_session(SIMD, text_model(f"(float[n] x0) => (x6) {{ {links} }}"), fallback=True)
    assert_array_equal(session.run(None, {"x0": X})[0], -abs(X))
    assert session.get_placement().node_counts() == {CPU: 6, SIMD: 6}


def test_too_many_stages(monkeypatch):
    monkeypatch.setattr(compiling, "MOST_STAGES", 2)
    links = " ".join(f"k{n} = Cast<to = 9>(x{n}) x{n + 1} = Compress(x{n}, k{n})" for n in range(4))
    session = open_session(SIMD, text_model(f"(float[n] x0) => (x4) {{ {links} }}"), fallback=True)
    assert_array_equal(session.run(None, {"x0": np.float32([1, 0, 2])})[0], [1, 2])
    assert list(moved(session.get_placement())) == ["x3"]


@pytest.mark.filterwarnings("ignore:a provider's compiler failed")
def test_a_constant_that_cannot_be_folded(monkeypatch):
    monkeypatch.setattr(lowering, "_lower", lambda node, values: [][0])
    model = text_model("(float[n] x) => (y) { k = Neg(w)  y = Add(x, k) }", w=X)
    assert_array_equal(open_session(SIMD, model, fallback=True).run(None, {"x": X})[0], 0)


@pytest.mark.posix
def test_a_time_limit_by_alarm_ends_the_run(monkeypatch):
    def alarm(*arguments):
        raise TimeoutError

    monkeypatch.setattr(SimdProvider, "build", lambda *_: signal.raise_signal(signal.SIGUSR1))
    session, before = open_session(SIMD, CHAIN, fallback=True), signal.signal(signal.SIGUSR1, alarm)
    try:
        with pytest.raises(TimeoutError):
            session.run(None, {"x": X})
    finally:
        signal.signal(signal.SIGUSR1, before)


BODIES = {
    "loop": """y = Loop(count, , x) <body = l (int64 i, bool c, float[n] v) => (bool d, w) {
        d = Identity(c)  e = Abs(v)  w = Sub(e, one) }>""",
    "compiled branch": """c = Cast<to = 9>(count)  y = If(c) <
        then_branch = t () => (p) { e = Abs(x)  p = Sub(e, one) },
        else_branch = f () => (q) { q = Neg(x) }>""",
}


@pytest.mark.parametrize(("body", "trips"), [("loop", 3), ("compiled branch", 1)])
def test_within_control_flow(fail_on, replans, body, trips):
    fail_on("Abs")
    graph = f"(float[n] x, int64 count) => (y) {{ {BODIES[body]} }}"
    session, expected = open_session(SIMD, text_model(graph, one=np.float32(1)), fallback=True), X
    for _ in range(trips):
        expected = abs(expected) - 1
    for _ in range(2):
        assert_array_equal(session.run(None, {"x": X, "count": np.array(trips)})[0], expected)
    moves = 2 if body == "loop" else 1  # A loop first goes to the runtime.
    assert (list(moved(session.get_placement())), len(replans)) == (["e"], moves)


def test_a_node_that_reads_a_default(fail_on):
    fail_on("Sub")
    model = text_model("(float[n] x, float[n] w) => (y) { a = Sub(x, w)  y = Mul(a, w) }", w=2 * X)
    session = open_session(SIMD, model, fallback=True)
    for feeds, w in [({}, 2 * X), ({"w": 3 * X}, 3 * X), ({}, 2 * X)]:
        assert_allclose(session.run(None, {"x": X, **feeds})[0], (X - w) * w)


def test_a_recording_counts_the_moved_node_as_the_fallbacks(fail_on):
    fail_on("Exp")
    with mortise.record(kernels=True) as recording:
        open_session(SIMD, CHAIN, fallback=True).run(None, {"x": X})
    assert [event.provider for event in recording.events if "Exp 'b'" in event.nodes] == [CPU]


def test_threads_that_meet_the_failure_together(replans):
    session = open_session(SIMD, RESHAPED, fallback=True)
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(lambda n: session.run(None, {**MANY_AXES, "x": n * X})[0], range(24))
    for n, y in enumerate(results):
        assert_array_equal(y, np.maximum(-n * X, 0))
    assert (session.get_placement().node_counts(), len(replans)) == ({SIMD: 3, CPU: 1}, 1)


def test_a_session_is_freed_without_the_cycle_collector():
    session = open_session(SIMD, CHAIN, fallback=True)
    session.run(None, {"x": X})
    placed = weakref.ref(session._runtime._placed)
    gc.disable()
    try:
        del session
        assert placed() is None
    finally:
        gc.enable()


def test_another_provider_may_decline_by_raising_unsupported():
    def only_short(self, inputs):
        if len(inputs[0]) > 3:
            raise mortise.Unsupported("it is too long")

    with toy_provider() as toy:
        toy.on_run = only_short
        session = open_session(["Toy", SIMD], CHAIN, fallback=True)
    assert_allclose(session.run(None, {"x": X})[0], CHAIN_RESULT, 1e-5)
    assert session.get_placement().node_counts() == {SIMD: 4}


@everywhere
@pytest.mark.parametrize(("reduction", "updated"), [("add", 7), ("none", 5)])
@pytest.mark.parametrize("size", ["Identity(t)", "NonZero(t)"], ids=["same stage", "later stage"])
def test_state_is_updated_once(fail_on, place, reduction, updated, size):
    fail_on("Abs")
    model = text_model(f"""(float[4] s, int64[1] i, float[1] u) => (t, y) {{
        t = ScatterElements<reduction = "{reduction}">(s, i, u)  k = {size}  y = Abs(k) }}""")
    session, state = open_session(place.request, model, fallback=True), np.float32([0, 2, 0, 0])
    state, y = place.tensor(state), mortise.Tensor(np.int64 if "Zero" in size else np.float32)
    run_bound(
        session,
        {"s": state, "i": HOST.tensor([1]), "u": HOST.tensor(np.float32([5]))},
        {"t": state, "y": y},
    )
    assert_array_equal(state.numpy(copy=True), [0, updated, 0, 0])
    assert_array_equal(y.numpy(), [[1]] if "Zero" in size else [0, updated, 0, 0])
