import numpy as np
import pytest
from numpy.testing import assert_allclose

import mortise
from tests.harness import SIMD, open_session, seeded, text_model
from tests.harness.places import DISCRETE, HOST, OPENCL, SHARED, run_bound, toy_provider

MODEL = text_model("(float[n] x) => (y) { k = Neg(w)  a = Add(x, k)  y = Relu(a) }", w=seeded(1))
NEGATION = "(float[n] x) => (y) { y = Neg(x) }"
X = seeded(5)
EXPECTED = np.maximum(X - seeded(1), 0)


def overheat(*arguments):
    raise mortise.DeviceFault("it overheated")


@pytest.mark.parametrize("moment", ["compile", "on_run"])
@pytest.mark.parametrize("bound", [False, True])
def test_the_nodes_go_to_the_next_provider_with_the_reason(moment, bound):
    def run():
        session, y = open_session(["Toy", SIMD], MODEL, fallback=True), HOST.empty()
        if not bound:
            return session, session.run(None, {"x": X})[0]
        run_bound(session, {"x": X}, {"y": y})
        return session, y.numpy()

    with toy_provider() as toy:
        setattr(toy, moment, overheat)
        with pytest.warns(mortise.ProviderWarning, match="overheated"):
            session, y = run()
    assert_allclose(y, EXPECTED)
    placement = session.get_placement()
    assert placement.node_counts() == {SIMD: 2}
    assert placement.partitions[0].nodes[0].reasons == {"Toy": "its device failed: it overheated"}
    assert [node.name for node in placement.folded] == ["k"]


def test_a_fault_in_a_loops_body_is_handed_on_too():
    model = text_model("""(float[n] x, int64 trips) => (y) {
        y = Loop(trips, , x) <body = b (int64 i, bool c, float[n] v) => (bool d, float[n] w) {
            d = Identity(c)  w = Neg(v) }> }""")
    with toy_provider() as toy:
        toy.on_run = overheat
        session = open_session(["Toy", SIMD], model, fallback=True)
    with pytest.warns(mortise.ProviderWarning):
        assert_allclose(session.run(None, {"x": X, "trips": np.array(3)})[0], -X)


@pytest.mark.parametrize("fallback", [False, True])
def test_without_fallback_the_fault_is_raised_and_the_session_lives(fallback):
    with toy_provider() as toy:
        session = open_session(["Toy", SIMD], MODEL, fallback=fallback)
    session.disable_fallback()
    healthy, toy.on_run = toy.on_run, overheat
    with pytest.raises(mortise.DeviceFault, match="overheated"):
        session.run(None, {"x": X})
    toy.on_run = healthy
    assert_allclose(session.run(None, {"x": X})[0], EXPECTED)
    assert session.get_placement().node_counts()["Toy"] == 1


def test_a_full_opencl_device_hands_its_nodes_to_simd():
    class Full:
        allocate = free = overheat

    request = OPENCL, {"device": SHARED.device, "allocator": Full()}
    model = text_model("(float[5] x) => (y) { y = Add(x, w) }", w=X)
    session = open_session([request, SIMD], model, fallback=True)
    with pytest.warns(mortise.ProviderWarning):
        assert_allclose(session.run(None, {"x": X})[0], 2 * X)
    assert session.get_placement().node_counts() == {SIMD: 1}


def test_a_fault_after_an_update_in_place_does_not_repeat_it():
    model = text_model(
        """(float[2] s) => (t, y) {
            t = ScatterElements<reduction = "add">(s, i, u)  y = Neg(t) }""",
        i=[1],
        u=np.float32([1]),
    )
    with toy_provider() as toy:
        toy.on_run = overheat
        session = open_session(["Toy", SIMD], model, fallback=True)
    state, y = HOST.tensor(np.float32([0, 0])), HOST.empty()
    with pytest.warns(mortise.ProviderWarning):
        run_bound(session, {"s": state}, {"t": state, "y": y})
    assert (state.numpy().tolist(), y.numpy().tolist()) == ([0, 1], [0, -1])


def test_a_fault_during_an_update_in_place_is_raised_and_the_next_run_works():
    with toy_provider(preimported_io=True, in_place_updates=True) as toy:
        toy.on_run = overheat
        session = open_session(["Toy", SIMD], text_model(NEGATION), fallback=True)
    state = HOST.tensor(X)
    with (
        pytest.warns(mortise.ProviderWarning),
        pytest.raises(mortise.DeviceFault, match="may be partly written"),
    ):
        run_bound(session, {"x": state}, {"y": state})
    run_bound(session, {"x": state}, {"y": state})
    assert_allclose(state.numpy(), -X)


def test_a_wrong_input_that_a_device_fails_on_moves_nothing():
    with toy_provider() as toy:
        toy.on_run = overheat
        model = text_model("(float[n] x, float[m] z) => (y) { y = Add(x, z) }")
        session = open_session(["Toy", SIMD], model, fallback=True)
    with pytest.raises(mortise.InvalidArgument, match="Add 'y'"):
        session.run(None, {"x": X, "z": X[:2]})
    assert session.get_placement().node_counts() == {"Toy": 1}


def test_values_that_are_lost_with_a_device_are_computed_again(monkeypatch):
    model = text_model("(float[n] x) => (y) { a = Relu(x)  y = Neg(a) }")
    with toy_provider():
        session = open_session(["Toy", DISCRETE.request, SIMD], model, fallback=True)
    monkeypatch.setattr(DISCRETE.device, "read", overheat)
    with pytest.warns(mortise.ProviderWarning):
        assert_allclose(session.run(None, {"x": X})[0], -np.maximum(X, 0))
    assert session.get_placement().node_counts() == {SIMD: 1, "Toy": 1}
