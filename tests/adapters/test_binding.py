"""Runs on bound tensors, on each kind of device."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import mortise
from tests.harness import open_session, seeded, text_model
from tests.harness.places import DISCRETE, HOST, SHARED, at, everywhere, run_bound

W, X = seeded(4, 4), seeded(3, 4)
GRAPHS = {
    "product": "(float[n, 4] x) => (y) { y = MatMul(x, w) }",
    "two": "(float[n, 4] x) => (y, z) { y = MatMul(x, w)  z = Neg(x) }",
    "positives": "(float[n] x) => (y) { m = Cast<to = 9>(x)  y = Compress(x, m) }",
    "cache": """(float[n, 4] x, int64[m, 4] at, float[m, 4] rows) => (y, sums) {
        y = ScatterElements(x, at, rows)  sums = MatMul(y, w) }""",
    "old and new": """(float[n, 4] x, int64[m, 4] at, float[m, 4] rows) => (y, sums) {
        y = ScatterElements(x, at, rows)  sums = Sub(y, x) }""",
}


@cache
def session_of(name, place):
    return open_session(place.request, text_model(GRAPHS[name], w=W))


def assert_holds(tensor, expected):
    assert_allclose(tensor.numpy(copy=True), expected, rtol=1e-5, atol=1e-5)


@everywhere
def test_tensors_are_bound_once_and_never_copied(place):
    session, x, y = session_of("product", place), place.empty([3, 4]), place.empty([3, 4])
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", mortise.OrtValue(y))
    with mortise.record() as recording:
        for seed in range(3):
            x.write(seeded(3, 4, seed=seed))
            session.run_with_iobinding(binding)
            assert_holds(y, seeded(3, 4, seed=seed) @ W)
    assert recording.copies == []
    assert not y.release_if_unused()
    binding.clear_binding_outputs()
    assert y.release_if_unused()


@everywhere
def test_one_sessions_device_output_feeds_the_next(place):
    first, second = session_of("product", place), session_of("two", place)
    binding = first.io_binding()
    binding.bind_ortvalue_input("x", place.tensor(X))
    binding.bind_output("y", place.device)
    first.run_with_iobinding(binding)
    (middle,) = binding.get_outputs()
    following, y = second.io_binding(), place.empty()
    following.bind_input("x", middle.device_name(), 0, np.float32, [3, 4], middle.data_ptr())
    following.bind_ortvalue_output("y", y)
    with mortise.record() as recording:
        second.run_with_iobinding(following)
    assert_holds(y, X @ W @ W)
    assert all(copy.value == "z" for copy in recording.copies)


@everywhere
@pytest.mark.parametrize("other", [HOST, SHARED, DISCRETE], ids=lambda place: place.name)
@pytest.mark.parametrize("shape", [None, (3, 4)])
def test_tensors_of_another_device_are_shared_or_else_counted(place, other, shape):
    y = other.empty(shape)
    recording = run_bound(session_of("product", place), {"x": other.tensor(X)}, {"y": y})
    assert_holds(y, X @ W)
    crosses = (place is DISCRETE) != (other is DISCRETE) and HOST in (place, other)
    assert recording.bytes_copied == 2 * X.nbytes * crosses


@everywhere
def test_an_unshaped_tensor_takes_each_runs_shape(place):
    y = place.empty()
    for values in ([1, 0, 2], [0, 0, 0], [4, 5, 6]):
        run_bound(session_of("positives", place), {"x": np.float32(values)}, {"y": y})
        assert y.numpy(copy=True).tolist() == [value for value in values if value]


@everywhere
@pytest.mark.parametrize("axis", [0, 1])
def test_producers_write_straight_into_a_concatenation(place, axis):
    whole = place.empty()
    y = whole.sub_tensor([3, 4], [0, 0], extend_parent=True)
    z = whole.sub_tensor([3, 4], [0, 4] if axis else [3, 0], extend_parent=True)
    whole.allocate()
    first = run_bound(session_of("two", place), {"x": place.tensor(X)}, {"y": y, "z": z})
    assert_holds(whole, np.concatenate([X @ W, -X], axis))
    second = run_bound(session_of("product", place), {"x": z}, {"y": y})
    assert_holds(whole, np.concatenate([-X @ W, -X], axis))
    assert first.copies == second.copies == []


@everywhere
def test_an_output_that_overlaps_an_input_is_still_right(place):
    session, values = session_of("two", place), seeded(4, 4, seed=2)
    for start in (0, 1):
        memory, z = place.tensor(values), place.empty()
        x, y = (memory.sub_tensor([3, 4], [row, 0]) for row in (0, start))
        recording = run_bound(session, {"x": x}, {"y": y, "z": z})
        assert_holds(y, values[:3] @ W)
        assert_holds(z, -values[:3])
        assert [(copy.value, copy.nbytes) for copy in recording.copies] == [("y", X.nbytes)]


@everywhere
def test_an_unshaped_output_can_be_its_own_next_input(place):
    session, state = session_of("product", place), place.empty()
    run_bound(session, {"x": X}, {"y": state})
    assert run_bound(session, {"x": state}, {"y": state}).copies == []
    assert_holds(state, X @ W @ W)


corners = st.tuples(st.integers(0, 5), st.sampled_from([0, 2, 4]))


@at(HOST, DISCRETE)
@given(x=corners, y=corners, z=corners)
def test_any_boxes_of_one_tensor_are_right_or_refused(place, x, y, z):
    expected = seeded(8, 8)
    memory, session = place.tensor(expected), session_of("two", place)
    inputs = {"x": memory.sub_tensor([3, 4], x)}
    outputs = {"y": memory.sub_tensor([3, 4], y), "z": memory.sub_tensor([3, 4], z)}
    if abs(y[0] - z[0]) < 3 and abs(y[1] - z[1]) < 4:
        with pytest.raises(mortise.InvalidArgument, match="same memory"):
            run_bound(session, inputs, outputs)
    else:
        run_bound(session, inputs, outputs)
        x, y, z = (expected[row : row + 3, column : column + 4] for row, column in (x, y, z))
        y[...], z[...] = x @ W, -x
    assert_holds(memory, expected)


def test_an_output_may_overlap_an_array_that_is_fed():
    x = X.copy()
    run_bound(session_of("product", HOST), {"x": x[::-1]}, {"y": x})
    assert_allclose(x, X[::-1] @ W, rtol=1e-5)


@everywhere
@pytest.mark.parametrize("graph", ["cache", "old and new"])
def test_a_cache_is_updated_in_place_unless_its_old_values_are_needed(place, graph):
    expected, cache, sums = X.copy(), place.tensor(X), place.empty()
    for row in range(3):
        rows, before = seeded(1, 4, seed=row), expected.copy()
        expected[row] = rows
        feeds = {"x": cache, "at": place.tensor(np.full((1, 4), row)), "rows": place.tensor(rows)}
        recording = run_bound(session_of(graph, place), feeds, {"y": cache, "sums": sums})
        assert_holds(cache, expected)
        assert_holds(sums, expected @ W if graph == "cache" else expected - before)
        assert recording.bytes_copied == (0 if graph == "cache" else X.nbytes)


@at(HOST, DISCRETE)
def test_a_tensor_that_is_not_fit_to_run_on_is_refused(place):
    session, x, y = session_of("two", place), place.tensor(X), place.empty([3, 4])
    freed = place.empty([3, 4])
    freed.free()
    read_only = mortise.Tensor.from_buffer(bytes(48), np.float32, [3, 4])
    for inputs, outputs, message in [
        ({"x": freed}, {"y": y}, "input 'x'.*has been freed"),
        ({"x": x}, {"y": freed}, "output 'y'.*has been freed"),
        ({"x": place.empty()}, {"y": y}, "input 'x'.*no memory"),
        ({"x": x}, {"y": read_only}, "read-only"),
        ({"x": x}, {"y": place.empty([2, 4])}, r"shape \[3, 4\], but is bound to"),
        ({"x": x}, {"y": place.empty([3, 4], np.int32)}, r"tensor\(float\), but is bound to"),
        ({"x": x}, {"y": y, "z": y}, "same memory"),
        ({"x": x}, {"y": y, "z": y.sub_tensor([3, 4], [0, 0])}, "same memory"),
        ({"x": x}, {}, "no output"),
    ]:
        with pytest.raises(mortise.InvalidArgument, match=message):
            run_bound(session, inputs, outputs)
    for tensor in (x, y):
        with tensor.map(), pytest.raises(mortise.InvalidArgument, match="is mapped"):
            run_bound(session, {"x": x}, {"y": y})
    with pytest.raises(mortise.InvalidArgument, match="living OrtValue"):
        session.io_binding().bind_input("x", "opencl", 0, np.float32, [3, 4], 4096)
    run_bound(session, {"x": x}, {"y": y})
    assert_holds(y, X @ W)


@everywhere
def test_inputs_constants_and_control_flow_reach_bound_outputs(place):
    model = text_model(
        """(float[3, 4] x) => (x, w, y) {
            s = SequenceConstruct(x, x)  y = ConcatFromSequence<axis = 0>(s) }""",
        w=W,
    )
    x, outputs = place.tensor(X), {name: place.empty() for name in "xwy"}
    run_bound(open_session(place.request, model), {"x": x}, outputs)
    x.write(np.zeros_like(X))
    for tensor, expected in zip(outputs.values(), (X, W, np.vstack([X, X])), strict=True):
        assert_array_equal(tensor.numpy(copy=True), expected)
