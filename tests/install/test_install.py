"""The package, installed outside the checkout as its users would."""

import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.harness import SIMD, seeded, text_model

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]
X, W = seeded(5, 8), seeded(8, 3)


def call(*command, cwd, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | variables
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, with nothing that git ignores."""
    folder = tmp_path_factory.mktemp("repository")
    listed = call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = "-c user.name=test -c user.email=test@localhost"
    for line in ("init --quiet", "add --all", f"{identity} commit --quiet --message=test"):
        call("git", *line.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, which so has to be whole too."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The `bin` of an environment that gets only what the package asks for."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, with_pip=True)
    return folder / "bin"


def test_the_wheel_claims_one_top_level_name(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"mortise"}
    assert "mortise/py.typed" in names
    assert "mortise/adapters/takeover/startup/sitecustomize.py" in names


@pytest.mark.parametrize("source", ["wheel", "git", "git without a compiler"])
def test_once_installed_it_runs_a_model(source, repository, wheel, programs, tmp_path):
    requirement = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    tools = {"CC": "false"} if "without" in source else {}
    pip = [programs / "pip", "--quiet", "--disable-pip-version-check"]
    call(*pip, "uninstall", "--yes", "onnx-mortise", cwd=tmp_path)
    call(*pip, "install", requirement, cwd=tmp_path, **tools)

    graph = "(float[n, 8] x) => (y) { a = MatMul(x, w)  y = Relu(a) }"
    onnx.save(text_model(graph, w=W), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", X)

    def mortise(line):
        return call(programs / "mortise", *line.split(), cwd=tmp_path)

    assert SIMD in mortise("run model.onnx -i x.npy --no-fallback --save y.npz")
    with np.load(tmp_path / "y.npz") as saved:
        np.testing.assert_allclose(saved["y"], np.maximum(X @ W, 0), atol=1e-5)
    mortise("explain model.onnx --html page.html")
    assert "MatMul" in (tmp_path / "page.html").read_text()
    plugin = json.loads(mortise("providers --json"))["plugin"]
    assert plugin["available"] == (not tools)
    assert plugin["available"] or "compiler" in plugin["reason"]
