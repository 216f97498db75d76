import copy
import pickle
import shutil

import onnx
import pytest
from numpy.testing import assert_allclose

import mortise
from mortise.providers import registry
from tests.harness import SIMD, seeded, text_model

X, W = seeded(2, 32), seeded(32, 32)


def model():
    return text_model("(float[n, 32] x) => (y) { y = MatMul(x, w) }", w=W)


class Labelled(mortise.InferenceSession):
    pass


@pytest.mark.parametrize("external", [False, True])
def test_a_pickle_carries_the_model_and_what_was_asked_for(provider, external, tmp_path):
    (folder := tmp_path / "models").mkdir()
    onnx.save(model(), folder / "m.onnx", save_as_external_data=external, location="data")
    options = mortise.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    session = mortise.InferenceSession(folder / "m.onnx", options, [provider])
    session.run(None, {"x": X})
    data = pickle.dumps(session)
    shutil.rmtree(folder)
    received = pickle.loads(pickle.dumps(pickle.loads(data)))
    assert received.get_providers() == session.get_providers()
    assert received.get_inputs()[0].shape == [2, 32]
    assert_allclose(received.run(None, {"x": X})[0], X @ W, atol=1e-5)
    with pytest.raises(mortise.Fail, match="changed or gone"):
        pickle.dumps(session)


def test_the_receiver_chooses_the_default_providers_for_itself(monkeypatch):
    data = pickle.dumps(mortise.InferenceSession(model().SerializeToString()))
    monkeypatch.setattr(registry, "defaults", lambda: ["ReferenceExecutionProvider"])
    assert pickle.loads(data).get_placement().node_counts() == {"ReferenceExecutionProvider": 1}


def test_a_subclass_keeps_its_attributes():
    session = Labelled(model().SerializeToString(), providers=[SIMD])
    session.labels = ["cat"]
    twin = copy.deepcopy(session)
    assert (type(twin), twin.labels) == (Labelled, ["cat"])


def test_errors_pickle_too():
    error = pickle.loads(pickle.dumps(mortise.NoSuchFile("gone")))
    assert (type(error), str(error)) == (mortise.NoSuchFile, "gone")
