import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from tests.harness import seeded, text_model

pytestmark = pytest.mark.packages

EXAMPLES = Path(__file__).parents[2] / "examples"
W = seeded(16, 4)


@pytest.fixture
def model(tmp_path):
    graph = "(float[n, 16] x) => (y) { a = MatMul(x, w)  b = Neg(a)  y = Tanh(b) }"
    onnx.save(text_model(graph, w=W), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    ended = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=500
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


ON_A_SMALL_CLUSTER = """
import ray, runpy, sys
ray.init(
    "local", num_cpus=3, num_gpus=0, resources={"TPU": 0}, object_store_memory=100 << 20,
    include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=sys.argv.pop(),
)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_batch_inference_on_ray_data(model, tmp_path):
    rows, results = tmp_path / "rows.npy", tmp_path / "results.npy"
    np.save(rows, seeded(101, 16))
    # Without this file Ray asks the clouds' metadata addresses where it is, even with reports off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with tempfile.TemporaryDirectory() as short:  # It holds sockets, whose paths are limited.
        python(
            *("-c", ON_A_SMALL_CLUSTER, EXAMPLES / "ray_data.py", model, rows, results, short),
            HOME=str(tmp_path),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system, this keeps it to the loopback.
        )
    assert_allclose(np.load(results), np.tanh(-seeded(101, 16) @ W), atol=1e-5)


WITH_THE_PROVIDER = """
import mortise, numpy, sys
assert "NumpyExecutionProvider" in mortise.get_available_providers()
listed = ["NumpyExecutionProvider", "SimdExecutionProvider"]
session = mortise.InferenceSession(sys.argv[1], providers=listed)
numpy.save(sys.argv[2], session.run(None, {"x": numpy.eye(16, dtype="f")})[0])
print(session.get_placement())
"""


def test_an_installed_provider_is_found_placed_and_put_through_the_suite(model, tmp_path):
    source, site = shutil.copytree(EXAMPLES / "provider", tmp_path / "source"), tmp_path / "site"
    python("-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    placement = python("-c", WITH_THE_PROVIDER, model, tmp_path / "y.npy", PYTHONPATH=path)
    assert "partition 0, NumpyExecutionProvider: 1 MatMul" in placement
    assert "NumpyExecutionProvider did not take 1 of these nodes: it has only Add" in placement
    assert_allclose(np.load(tmp_path / "y.npy"), np.tanh(-W), atol=1e-6)
    table = tmp_path / "table.md"
    suite = ("conformance", "-p", "NumpyExecutionProvider", "-k", "test_tanh", "-j", "1")
    python("-m", "mortise", *suite, "--table", table, PYTHONPATH=path)
    assert "| Tanh | 2 | 2 |" in table.read_text()


@pytest.mark.parametrize("preload", [[], ["--preload"]])
def test_the_embedding_server_is_warm_before_its_first_request(tmp_path, preload):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0, "oak": 1, "ash": 2, "elm": 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    graph = "(int64[batch, length] input_ids) => (y) { y = Gather(w, input_ids) }"
    onnx.save(text_model(graph, w=W), tmp_path / "model.onnx")

    def ask(method, path, body=None):
        with closing(HTTPConnection(*listener.getsockname(), timeout=120)) as connection:
            connection.request(method, path, body)
            response = connection.getresponse()
            return response.status, json.load(response)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = [*preload, "--bind", f"fd://{listener.fileno()}", "--pythonpath", EXAMPLES]
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, "serve_embeddings:create()"],
            env=os.environ | {"MODEL_DIR": str(tmp_path), "HOME": str(tmp_path)},
            pass_fds=[listener.fileno()],
        )
        try:
            _, before = ask("GET", "/ready")
            status, vectors = ask("POST", "/embed", json.dumps(["oak ash elm", "elm"]))
            refusals = [ask("POST", "/embed", x)[0] for x in ("[", "[1]", "[]", '["\\ud800"]')]
            _, after = ask("GET", "/ready")
        finally:
            server.terminate()
            server.wait(120)
    sums = np.stack([W[1:4].sum(0), W[3]])
    assert (status, refusals) == (200, [400] * 4)
    assert_allclose(vectors, sums / np.linalg.norm(sums, axis=1, keepdims=True), 1e-5)
    assert after["compilations"] == before["compilations"] > 0
