"""What a run takes and gives."""

import queue

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from tests.adapters.like_onnxruntime.common import B, W, X, Y
from tests.adapters.observing import serialised
from tests.harness import seeded, text_model


def test_outputs_come_in_the_order_asked_for(session):
    assert [y.shape for y in session.run([], {"x": X})] == [(2, 3), (2,)]
    outputs = session.run(output_names=["size", "y"], input_feed={"x": X}, run_options=None)
    assert isinstance(outputs, list)
    assert outputs[0].tolist() == [2, 3]


def test_feeds_may_be_lists_strided_read_only_or_values(ort, session):
    value = ort.OrtValue.ortvalue_from_numpy(X)
    for x in (X.tolist(), np.asfortranarray(X), np.broadcast_to(X, X.shape), value):
        assert_allclose(session.run(["y"], {"x": x})[0], Y, rtol=1e-5)


def test_an_initializer_is_overridden_for_one_run(session):
    assert_allclose(session.run(["y"], {"x": X, "b": 0 * B})[0], X @ W, rtol=1e-5)
    assert_allclose(session.run(["y"], {"x": X})[0], Y, rtol=1e-5)


def test_strings_and_sequences(ort):
    graph = "(string[n] x, seq(float[m]) s) => (y, t) { y = Identity(x)  t = SequenceErase(s) }"
    session = ort.InferenceSession(text_model(graph).SerializeToString())
    y, t = session.run(None, {"x": np.array(["é", "b"]), "s": [B, 2 * B]})
    assert (y.dtype, y.tolist()) == (object, ["é", "b"])
    assert_array_equal(t, [B])


def test_terminate_ends_runs_until_it_is_cleared(ort, session):
    options = ort.RunOptions()
    options.add_run_config_entry("key", "value")
    assert options.get_run_config_entry("key") == "value"
    options.terminate = True
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, {"x": X}, options)
    options.terminate = False
    assert_allclose(session.run(["y"], {"x": X}, options)[0], Y, rtol=1e-5)


def test_run_async_calls_back_with_outputs_or_an_error(ort, path):
    options, calls = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(path, options)
    session.run_async(["y"], {"x": X}, lambda *call: calls.put(call), "mine")
    (y,), user_data, error = calls.get(timeout=60)
    assert (user_data, error) == ("mine", "")
    assert_allclose(y, Y, rtol=1e-5)
    session.run_async(["y"], {"x": W[:, :2].copy()}, lambda *call: calls.put(call), None)
    outputs, _, error = calls.get(timeout=60)
    assert outputs == []
    assert "x" in error


def test_set_seed_repeats_random_numbers(ort, monkeypatch):
    monkeypatch.setattr("mortise.adapters.seeds.was_set", False)
    graph = "(float[8] x) => (y, z) { y = RandomNormalLike(x)  z = RandomNormalLike(x) }"

    def drawn(seed):
        ort.set_seed(seed)
        session = ort.InferenceSession(serialised(graph))
        return [y.tolist() for _ in range(2) for y in session.run(None, {"x": seeded(8)})]

    first = drawn(5)
    assert len(set(map(tuple, first))) == 4
    assert drawn(6) != first == drawn(5)


def test_text_may_be_utf_8_bytes_or_any_objects(ort):
    session = ort.InferenceSession(serialised("(string[n] x) => (y) { y = StringConcat(x, x) }"))
    for x, y in [
        (np.array(["é".encode(), b"b"], "S4"), ["éé", "bb"]),
        (np.array([1, None], object), ["11", "NoneNone"]),
    ]:
        assert session.run(None, {"x": x})[0].tolist() == y


def test_none_for_a_name_that_the_model_lacks_is_skipped(session):
    assert_allclose(session.run({"y"}, {"x": X, "token_type_ids": None})[0], Y, rtol=1e-5)
