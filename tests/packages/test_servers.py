"""The workers of real servers get our kernels under `mortise exec`."""

import json
import signal
import socket
import subprocess
import sys
from http.client import HTTPConnection

import onnx
import pytest

from tests.harness import SIMD, text_model

pytestmark = pytest.mark.packages

APPLICATION = """\
import json, os
import numpy as np
from onnxruntime import InferenceSession

session = InferenceSession("m.onnx", providers=["CPUExecutionProvider"])

def answer():
    (y,) = session.run(None, {"x": np.ones(2, np.float32)})
    return json.dumps([os.getpid(), session.get_providers()[0], y.tolist()]).encode()

def wsgi(environment, start):
    start("200 OK", [])
    return [answer()]

async def asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": answer()})
"""


@pytest.mark.parametrize(
    "line",
    [
        "gunicorn --workers 2 --bind fd://{} application:wsgi",
        "gunicorn --workers 2 --preload --bind fd://{} application:wsgi",
        "uvicorn --workers 2 --lifespan off --fd {} application:asgi",
    ],
)
def test_a_servers_workers_run_on_our_kernels(line, tmp_path, monkeypatch):
    onnx.save(text_model("(float[2] x) => (y) { y = Neg(x) }"), tmp_path / "m.onnx")
    (tmp_path / "application.py").write_text(APPLICATION)
    monkeypatch.setenv("HOME", str(tmp_path))  # gunicorn keeps a control socket there.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = line.format(listener.fileno()).split()
        server = subprocess.Popen(
            [sys.executable, "-m", "mortise", "exec", "-p", "simd", *arguments],
            cwd=tmp_path,
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
            text=True,
        )
        try:
            connection = HTTPConnection(*listener.getsockname(), timeout=120)
            connection.request("GET", "/")
            worker, provider, y = json.load(connection.getresponse())
            connection.close()
        finally:
            server.send_signal(signal.SIGTERM)
            _, said = server.communicate(timeout=120)
    assert (provider, y, server.returncode) == (SIMD, [-1, -1], 0)
    assert worker != server.pid
    assert "no session ran" not in said
