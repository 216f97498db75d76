"""The runtime makes up for each capability that a provider lacks, and uses each that it has."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mortise
from mortise.runtime.accommodation import MOST_SHAPES
from tests.harness import SIMD, open_session, seeded, text_model
from tests.harness.places import HOST, OPENCL, run_bound, toy_provider

NEGATE = text_model("(float[m, n] x) => (y) { y = Neg(x) }")
both_ways = pytest.mark.parametrize("able", [False, True])


@both_ways
def test_non_constant_weights(able):
    model = text_model(
        "(float[2, 2] x, float[2, 2] fed) => (y) { a = MatMul(x, w)  y = MatMul(a, fed) }",
        w=seeded(2, 2),
    )
    with toy_provider(non_constant_weights=able):
        placement = open_session(["Toy", SIMD], model).get_placement()
    assert placement.node_counts() == ({"Toy": 2} if able else {"Toy": 1, SIMD: 1})
    assert ("needs constant weights, and 'fed'" in str(placement)) != able


@both_ways
def test_constants_as_inputs(able):
    model = text_model("(float[3] x) => (y) { y = Add(x, w) }", w=seeded(3, seed=1))
    with toy_provider(constants_as_inputs=able) as toy:
        (y,) = open_session("Toy", model).run(None, {"x": seeded(3)})
    assert_array_equal(y, seeded(3) + seeded(3, seed=1))
    assert (len(toy.graphs[0].constants), len(toy.seen[0])) == ((0, 2) if able else (1, 1))


@both_ways
def test_dynamic_shapes(able):
    lengths = [1, 2, 1, *range(3, MOST_SHAPES + 2), 1, 2]
    with toy_provider(dynamic_shapes=able) as toy:
        session = open_session("Toy", NEGATE)
    for length in lengths:
        assert_array_equal(session.run(None, {"x": seeded(length, 2)})[0], -seeded(length, 2))
    compiled = [graph.types["x"].shape for graph in toy.graphs]
    # Only the shape that went unused for longest has been dropped, and is compiled twice.
    static = [(length, 2) for length in (*range(1, MOST_SHAPES + 2), 2)]
    assert compiled == ([("m", "n")] if able else static)


@both_ways
def test_async_execution(able):
    meeting = threading.Barrier(2, timeout=60 if able else 0.2)

    def meet(self, inputs):
        try:
            meeting.wait()
        except threading.BrokenBarrierError:
            return

    with toy_provider(async_execution=able) as toy, ThreadPoolExecutor(2) as pool:
        toy.on_run = meet
        session = open_session("Toy", NEGATE)
        list(pool.map(lambda _: session.run(None, {"x": seeded(1, 1)}), range(2)))
    assert meeting.broken != able


@both_ways
@pytest.mark.parametrize(
    ("capability", "needed", "parent"),
    [
        ("preimported_io", [], None),
        ("sub_tensors", ["preimported_io"], (3, 2)),
        ("sub_tensor_packing", ["preimported_io", "sub_tensors"], (3, 3)),
    ],
)
def test_handles_reach_only_a_provider_that_takes_them(able, capability, needed, parent):
    x, y = (
        HOST.empty(parent).sub_tensor([2, 2], [1, 0]) if parent else HOST.empty([2, 2])
        for _ in range(2)
    )
    x.write(seeded(2, 2))
    with toy_provider(**dict.fromkeys(needed, True), **{capability: able}) as toy:
        recording = run_bound(open_session("Toy", NEGATE), {"x": x}, {"y": y})
    assert_array_equal(y.numpy(), -seeded(2, 2))
    assert isinstance(toy.seen[0][0], mortise.Tensor) == able
    assert recording.bytes_copied == (0 if able else 16)


@both_ways
def test_in_place_updates(able):
    x = HOST.tensor(seeded(2, 2))
    with toy_provider(preimported_io=True, in_place_updates=able):
        recording = run_bound(open_session("Toy", NEGATE), {"x": x}, {"y": x})
    assert_array_equal(x.numpy(), -seeded(2, 2))
    assert recording.bytes_copied == (0 if able else 16)


def test_working_memory_is_refused_for_a_provider_that_would_ignore_it():
    options = mortise.RunOptions(working_memory={"Toy": HOST.empty([64], np.uint8)})
    with toy_provider(), pytest.raises(mortise.InvalidArgument, match="memory came for Toy"):
        open_session("Toy", NEGATE).run(None, {"x": seeded(1, 1)}, options)


@pytest.mark.opencl
def test_protected_content_goes_only_to_providers_that_protect_it():
    options = mortise.SessionOptions()
    options.add_session_config_entry("session.protected_content", "1")
    model = NEGATE.SerializeToString()
    with toy_provider(protected_content=True):
        assert mortise.InferenceSession(model, options, ["Toy"]).get_providers() == ["Toy"]
    for ours in (SIMD, OPENCL):
        with pytest.raises(mortise.Unsupported, match=f"host can read {ours}'s memory"):
            mortise.InferenceSession(model, options, [ours])


@pytest.mark.parametrize("name", [SIMD, OPENCL])
def test_a_provider_works_without_a_session(name):
    provider = mortise.get_provider(name, "cpu:0")
    x, y = provider.create_tensor(np.float32, [2, 3]), provider.create_tensor(np.float32)
    x.write(seeded(2, 3))
    negate = mortise.CompiledModel(NEGATE.SerializeToString(), provider)
    assert negate(x, outputs=[y]) == [y]
    assert_allclose(negate(y)[0], seeded(2, 3))
    with pytest.raises(mortise.InvalidArgument, match=r"2 values came for \['x'\]"):
        negate(x, x)
    with pytest.raises(mortise.InvalidArgument, match="gpu:99"):
        mortise.get_provider(name, "gpu:99")
