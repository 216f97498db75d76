import numpy as np
import pytest
from numpy.testing import assert_allclose

import mortise
from tests.harness import SIMD, open_session, seeded, text_model
from tests.harness.places import HOST, OPENCL, SHARED, run_bound, toy_provider

MODEL = text_model("(float[n] x) => (y) { k = Neg(w)  a = Add(x, k)  y = Relu(a) }", w=seeded(1))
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
