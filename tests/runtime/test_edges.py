import numpy as np
import pytest
from numpy.testing import assert_allclose

import mortise
from mortise.providers import registry
from tests.harness import SIMD, open_session, seeded, text_model
from tests.harness.places import DISCRETE, OPENCL, SHARED, at, run_bound, toy_provider

CHAIN = text_model(
    "(float[n, 8] x) => (y) { a = MatMul(x, w)  b = Neg(a)  c = MatMul(b, w)  y = Mul(c, a) }",
    w=seeded(8, 8),
)
X = seeded(4, 8)
EXPECTED = (-(X @ seeded(8, 8)) @ seeded(8, 8)) * (X @ seeded(8, 8))


def refuse(monkeypatch, provider, op_type):
    kind = registry.find(provider)
    query = kind.query
    monkeypatch.setattr(
        kind, "query", lambda s, node, g: "no" if node.op_type == op_type else query(s, node, g)
    )


@at(SHARED, DISCRETE)
def test_an_edge_is_direct_else_exported_else_copied(place, monkeypatch):
    refuse(monkeypatch, OPENCL, "Neg")
    session = open_session([place.request, SIMD], CHAIN)
    placement = session.get_placement()
    assert [part.provider for part in placement.partitions] == [OPENCL, SIMD, OPENCL]
    y = place.empty()
    recording = run_bound(session, {"x": place.tensor(X)}, {"y": y})
    assert_allclose(y.numpy(copy=True), EXPECTED, rtol=1e-4)
    across = ("exported", 0) if place is SHARED else ("copied", X.nbytes)
    found = {
        (edge.value, edge.target): (edge.kind, recording.bytes_copied_on(edge))
        for edge in placement.edges
    }
    assert found == {("a", 1): across, ("b", 2): across, ("a", 2): ("direct", 0)}
    assert recording.bytes_copied == 2 * across[1]
    assert_allclose(session.run(None, {"x": X})[0], EXPECTED, rtol=1e-4)


def test_an_exported_value_keeps_its_address(monkeypatch):
    refuse(monkeypatch, OPENCL, "Neg")
    model = text_model("(float[n, 8] x) => (a, y) { a = MatMul(x, w)  y = Neg(a) }", w=seeded(8, 8))
    a = SHARED.empty()
    with toy_provider(preimported_io=True) as toy:
        run_bound(open_session([SHARED.request, "Toy"], model), {"x": X}, {"a": a})
    assert toy.seen[0][0].data_ptr() == a.data_ptr()


def test_nothing_is_copied_round_a_node_of_onnxruntimes(monkeypatch):
    refuse(monkeypatch, SIMD, "Neg")
    session = open_session(SIMD, CHAIN, fallback=True)
    with mortise.record() as recording:
        assert_allclose(session.run(None, {"x": X})[0], EXPECTED, rtol=1e-4)
    assert [edge.kind for edge in session.get_placement().edges] == ["direct"] * 3
    assert recording.copies == []


@pytest.mark.parametrize(
    ("x", "reason"), [(np.asfortranarray(X), "row-major"), (X.astype(">f4"), "byte order")]
)
def test_the_copy_of_a_feed_is_counted(x, reason):
    session = open_session(SIMD, CHAIN)
    with mortise.record() as recording:
        session.run(None, {"x": x})
    (copy,) = recording.copies
    assert (copy.value, copy.nbytes) == ("x", X.nbytes)
    assert reason in copy.reason
