import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mortise
from tests.harness import open_session, seeded, text_model

MODEL = text_model(
    "(float[n, 3] x, float[n, 3] z) => (y, same) { y = Add(x, z)  same = Identity(x) }"
)
X, Z = seeded(4, 3), seeded(4, 3, seed=1)


def misaligned(values):
    return np.frombuffer(b"." + values.tobytes(), values.dtype, offset=1).reshape(values.shape)


def test_a_wrong_feed_is_named_with_what_came_and_what_was_wanted(provider):
    session = open_session(provider, MODEL)
    for feeds, message in [
        ({"x": X}, "input 'z' is missing: ['x'] came, but the model wants ['x', 'z']"),
        ({"x": X, "z": Z, "q": Z}, "input 'q' was given, but the model wants ['x', 'z']"),
        ({"x": X, "q": Z}, "input 'q' was given"),
        ({"x": X, "z": Z[0]}, "input 'z' has the shape [3], but the model wants [n, 3]"),
        ({"x": X, "z": Z.T}, "input 'z' has the shape [3, 4], but the model wants [n, 3]"),
        (
            {"x": X, "z": Z.astype(float)},
            "'z' is float64, but the model wants float32; use .astype",
        ),
        ({"x": X, "z": None}, "input 'z' is None, but the model wants a NumPy array of float32"),
        ({"x": X, "z": "text"}, "input 'z' is a str"),
        ({"x": X, "z": [[1], [2, 3]]}, "input 'z' cannot become an array"),
        ({"x": X, "z": mortise.Tensor(np.int8, [4, 3]).allocate()}, "'z' is Tensor(int8"),
        ({"x": X, "z": Z[:2]}, "Add 'y': the shapes [4, 3] and [2, 3] do not broadcast"),
        ([X, Z], "feeds come as a dict by name, such as {'x': ..., 'z': ...}, not as a list"),
    ]:
        with pytest.raises(mortise.InvalidArgument, match=re.escape(message)):
            session.run(None, feeds)
    with pytest.raises(mortise.InvalidArgument, match=r"no output 'q'; its outputs: \['y', 'same"):
        session.run(["q"], {"x": X, "z": Z})
    assert_array_equal(session.run(["y"], {"x": X, "z": Z})[0], X + Z)


def test_any_layout_gives_the_same_answer_and_is_left_alone(provider):
    session = open_session(provider, MODEL)
    for x in (
        X.tolist(),
        X.astype(">f4"),
        misaligned(X),
        np.asfortranarray(X),
        X[::-1].copy()[::-1],
        np.repeat(X, 2, 1)[:, ::2],
        np.ma.masked_array(X.copy()),
        mortise.Tensor.from_numpy(X.copy()),
        mortise.OrtValue.ortvalue_from_numpy(X.copy()),
    ):
        y, same = session.run(None, {"x": x, "z": np.broadcast_to(Z[0], Z.shape)})
        assert_array_equal(y, X + Z[0])
        same[...] = 0
        assert_array_equal(np.asarray(x), X)
    assert session.run(None, {"x": X[:0], "z": Z[:0]})[0].shape == (0, 3)


def test_a_result_outlives_later_runs(provider):
    session = open_session(provider, MODEL)
    first = session.run(["y"], {"x": X, "z": Z})[0]
    session.run(None, {"x": Z, "z": Z})
    del session
    assert_array_equal(first, X + Z)


def test_an_array_that_was_pickled_is_judged_by_its_element_type(provider):
    session = open_session(provider, MODEL)
    x, z, wide = pickle.loads(pickle.dumps([X, Z, Z.astype(float)]))
    assert_array_equal(session.run(None, {"x": x, "z": z})[0], X + Z)
    with pytest.raises(mortise.InvalidArgument, match="'z' is float64"):
        session.run(None, {"x": x, "z": wide})
