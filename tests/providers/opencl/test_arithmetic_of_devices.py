"""Devices that divide inexactly, have no subnormals, or lack float64."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto

from mortise.providers.opencl.driver import division, programs
from tests.harness import OPENCL, SIMD, check, node_case, open_session, text_model
from tests.providers.opencl.mocking import device

OFF_BY_TWO_PLACES = """
float spoilt(float x) { return isnormal(x * 0.25f) ? as_float(as_int(x) - 2) : x; }
float rough_quotient(float a, float b) { return spoilt(a / b); }
float rough_root(float x) { return spoilt(sqrt(x)); }
"""


def assert_same_bits(found, wanted):
    assert_array_equal(found, wanted)
    assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize("has_fma", [True, False])
def test_inexact_quotients_and_roots_are_corrected(monkeypatch, has_fma):
    monkeypatch.setattr(division, "_OWN", OFF_BY_TWO_PLACES)
    model = text_model("(float[n] a, float[n] b) => (q, r) { q = Div(a, b)  r = Sqrt(a) }")
    session = open_session(device(divides_exactly=False, has_fma=has_fma), model)
    edges = np.float32([0, -0.0, 1, -3, np.inf, -np.inf, np.nan, 2.0**-125, 3 * 2.0**-149, 3e38])
    whole, random = np.arange(1, 4000, dtype=np.float32), np.random.default_rng(0)
    spread = np.float32(random.standard_normal((2, 4000)) * 10 ** random.uniform(-15, 15, 4000))
    a = np.hstack([edges.repeat(len(edges)), whole, whole * whole, spread[0]])
    b = np.hstack([np.tile(edges, len(edges)), whole, whole, spread[1]])
    quotients, roots = session.run(None, {"a": a, "b": b})
    with np.errstate(all="ignore"):
        assert_same_bits(quotients, a / b)
        assert_same_bits(roots, np.sqrt(a))


@pytest.fixture
def flushing(monkeypatch):
    options = programs.build_options
    monkeypatch.setattr(
        programs, "build_options", lambda *a: [*options(*a), "-cl-denorms-are-zero"]
    )
    return device(has_subnormals=False)


def test_a_zero_gets_the_least_scale_without_subnormals(flushing):
    x, kind = np.float32([0, 2.0**-127, 2.0**-126, 1]), TensorProto.FLOAT8E8M0
    case = node_case("Cast", x, to=kind, round_mode="down", opset=24)
    (y,) = open_session(flushing, case.model).run(None, case.feeds)
    assert y.view(np.uint8).tolist() == [0, 0, 1, 127]


def test_what_counts_on_a_subnormal_goes_to_the_next_provider(flushing):
    guarded = text_model(
        "(float[n] x) => (y) { s = Add(x, least)  y = Log(s) }", least=np.float32(2.0**-140)
    )
    session = open_session([flushing, SIMD], guarded)
    assert_allclose(session.run(None, {"x": np.float32([0])})[0], -140 * np.log(2), 1e-6)
    assert "'least' is subnormal" in session.get_placement().partitions[0].nodes[0].reasons[OPENCL]
    scale = np.uint8(0).view(ml_dtypes.float8_e8m0fnu)
    case = node_case("QuantizeLinear", np.zeros(3, np.float32), np.array(scale), opset=24)
    assert open_session([flushing, SIMD], case.model).get_placement().node_counts() == {SIMD: 1}


def test_ranges_and_powers_of_float32_need_no_doubles():
    check(device(has_doubles=False), node_case("Range", *np.float32([1, 2, 0.3])))
    check(device(has_doubles=False), node_case("Pow", np.float32([-2, 3]), np.int64([5, -2])))


def test_only_the_node_that_computes_in_doubles_moves():
    model = text_model("""(int32[n] x, float[n] e) => (y) {
        a = Neg(x)  p = Pow(a, e)  y = Abs(p) }""")
    session = open_session([device(has_doubles=False), SIMD], model, fallback=True)
    feeds = {"x": np.int32([3, 4097]), "e": np.float32([3, 2])}
    assert_array_equal(session.run(None, feeds)[0], [27, 4097**2])
    placement = session.get_placement()
    assert placement.node_counts() == {OPENCL: 2, SIMD: 1}
    assert "lacks cl_khr_fp64" in placement.partitions[1].nodes[0].reasons[OPENCL]
