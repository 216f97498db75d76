"""The package, installed outside the checkout as its users would."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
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


PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SMOKE_TESTS = [
    "tests/adapters/test_cached_sessions.py",
    "tests/adapters/like_onnxruntime",
    "tests/cli/test_inputs.py",
    "tests/cli/test_run_and_bench.py",
    "tests/providers/simd/test_linking.py",
]


def conda(folder, package):
    call(
        "micromamba",
        "create",
        "-qy",
        "-p",
        folder / "env",
        "-c",
        "conda-forge",
        *package.split(),
        cwd=folder,
    )
    return folder / "env" / "bin"


@pytest.mark.parametrize(("python", "is_oldest"), [("3.11", True), ("3.14", False)])
def test_the_oldest_and_the_newest_that_we_claim(python, is_oldest, wheel, tmp_path):
    programs = conda(tmp_path, f"python={python} pip")
    pins = [re.sub(r">=([\d.]+).*", r"==\1", x) for x in PROJECT["dependencies"]] * is_oldest
    call(
        programs / "pip",
        "install",
        "-q",
        "--no-compile",
        wheel,
        *pins,
        "hypothesis",
        "pytest",
        cwd=tmp_path,
    )
    chosen = ["-k", "not opencl", "-p", "no:cacheprovider", *SMOKE_TESTS]
    done = subprocess.run(
        [programs / "python", "-m", "pytest", "-q", *chosen],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout


def test_the_readmes_commands_leave_another_build_of_onnxruntime_alone(repository, tmp_path):
    readme = (ROOT / "README.md").read_text("utf-8")
    lines = re.search(r"```sh\n(pip install --no-deps .*?)```", readme, re.S)[1].splitlines()
    needed = {re.match(r"\w+", x)[0] for x in PROJECT["dependencies"]} - {"onnxruntime"}
    assert {re.match(r"\w+", x)[0] for x in shlex.split(lines[1])[2:]} == needed

    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    call(programs / "pip", "install", "-q", "--no-compile", "onnxruntime", cwd=tmp_path)
    # Other builds own the same folder, under another distribution's name.
    (record,) = tmp_path.glob("env/lib/*/site-packages/onnxruntime-*.dist-info")
    text = (
        (record / "METADATA")
        .read_text("utf-8")
        .replace("Name: onnxruntime", "Name: onnxruntime-gpu")
    )
    (record / "METADATA").write_text(text, "utf-8")
    record.rename(record.with_name(record.name.replace("onnxruntime", "onnxruntime_gpu")))
    (theirs := record.parent / "onnxruntime" / "their_file").touch()
    before = (theirs.parent / "__init__.py").stat().st_mtime_ns
    for line in lines:
        call(programs / "pip", *shlex.split(line)[1:], "-q", "--no-compile", cwd=repository)
    assert (theirs.parent / "__init__.py").stat().st_mtime_ns == before
    assert not list(record.parent.glob("onnxruntime-*.dist-info"))
    onnx.save(text_model("(float[n, 8] x) => (y) { y = MatMul(x, w) }", w=W), tmp_path / "m.onnx")
    assert "agree" in call(programs / "mortise", "compare", "m.onnx", cwd=tmp_path)


def test_the_wheel_has_the_plugins_library(wheel):
    assert "mortise/adapters/plugin/_entry.abi3.so" in zipfile.ZipFile(wheel).namelist()


def test_the_workflow_is_valid(tmp_path):
    call(conda(tmp_path, "actionlint") / "actionlint", *ROOT.glob(".github/workflows/*"), cwd=ROOT)
