import os
import subprocess
import sys
import venv
from pathlib import Path
from unittest import mock

import numpy
import onnx
import onnxruntime
import pytest

from tests.harness import SIMD, text_model
from tests.harness.running import native_log

PROGRAM = """\
import sys
import numpy as np
from onnxruntime import InferenceSession
import neighbour

session = InferenceSession("m.onnx", providers=["CPUExecutionProvider"])
print(__name__, sys.argv[1:], session.run(None, {"x": np.ones(2, np.float32)})[0])
sys.exit(7) if "--help" in sys.argv else 1 / 0
"""


CHILD = """\
import sys

def work(how):
    import numpy as np, onnxruntime
    session = onnxruntime.InferenceSession("m.onnx", providers=["CPUExecutionProvider"])
    session.run(None, {"x": np.ones(2, np.float32)})
    print(how, session.get_providers()[0], flush=True)

if __name__ == "__main__":
    work(sys.argv[1])
"""

PARENT = """\
import multiprocessing, subprocess, sys
from child import work

def from_the_script(how):
    work(how)

if __name__ == "__main__":
    for how in sys.argv[1:]:
        if how == "subprocess":
            subprocess.run([sys.executable, "-m", "child", how], check=True)
        else:
            process = multiprocessing.get_context(how).Process(target=from_the_script, args=[how])
            process.start()
            process.join()
"""

WARNING = "no session ran on Mortise's kernels"


@pytest.fixture
def folder(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("exec")  # Short, because the fork server's socket is in it.
    onnx.save(text_model("(float[2] x) => (y) { y = Neg(x) }"), tmp_path / "m.onnx")
    files = {"program": PROGRAM, "child": CHILD, "parent": PARENT, "neighbour": ""}
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text)
    for name in ("temporary", "commands"):
        (tmp_path / name).mkdir()
    return tmp_path


@pytest.fixture
def execute(folder):
    def call(line, *words, **variables):
        variables["TMPDIR"] = str(folder / "temporary")
        variables["PATH"] = f"{folder / 'commands'}{os.pathsep}{os.environ['PATH']}"
        finished = subprocess.run(
            [sys.executable, "-P", "-m", "mortise", "exec", *line.split(), *words],
            cwd=folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        assert list((folder / "temporary").glob("mortise-exec*")) == []
        return finished

    return call


def add_command(folder, name, text):
    (path := folder / "commands" / name).write_text(text)
    path.chmod(0o755)


@pytest.mark.parametrize("program", ["program.py", "-m program"])
def test_a_program_keeps_its_arguments_and_status_and_gets_our_kernels(execute, program):
    finished = execute(f"-p simd --explain {program} --help -p x")
    assert (finished.returncode, finished.stdout) == (
        7,
        "__main__ ['--help', '-p', 'x'] [-1. -1.]\n",
    )
    assert "partition 0, SimdExecutionProvider: 1 Neg" in finished.stderr
    assert WARNING not in finished.stderr


def test_a_programs_failure_shows_its_own_traceback(execute):
    finished = execute("program.py")
    assert finished.returncode == 1
    assert finished.stderr.count('File "') == 1
    assert "ZeroDivisionError" in finished.stderr


@pytest.mark.parametrize(
    "ways",
    ["subprocess spawn"]
    if os.name == "nt"
    else ["subprocess fork", pytest.param("spawn forkserver", marks=pytest.mark.soak)],
)
def test_children_get_our_kernels_and_their_runs_count(execute, ways):
    finished = execute(f"-p simd parent.py {ways}")
    assert finished.stdout.splitlines() == [f"{how} {SIMD}" for how in ways.split()]
    assert (finished.returncode, native_log(finished.stderr)) == (0, "")


@pytest.mark.soak
def test_it_warns_once_if_only_the_fallback_ran(execute):
    finished = execute("-p cpu parent.py fork spawn")
    assert (finished.stdout.count("CPUExecutionProvider"), finished.stderr.count(WARNING)) == (2, 1)


@pytest.mark.soak
def test_a_console_script_is_found_on_the_path(execute, folder):
    add_command(folder, "serve", f"#!{sys.executable}\n{CHILD}")
    finished = execute("-p simd serve --now")
    assert (finished.stdout, finished.stderr) == (f"--now {SIMD}\n", "")


@pytest.mark.posix
def test_other_children_pay_nothing_and_keep_their_own_sitecustomize(execute, folder):
    (folder / "own").mkdir()
    (folder / "own/sitecustomize.py").write_text("greeting = 'hello'")
    report = "import sys, sitecustomize as s; print(s.greeting, sys.path, sorted(sys.modules))"
    add_command(folder, "launch", f'#!/bin/sh\n"{sys.executable}" -c "{report}"\nexit 5')
    variables = {"PYTHONPATH": str(folder / "own")}
    alone = subprocess.run(
        folder / "commands/launch", env=os.environ | variables, capture_output=True, text=True
    )
    finished = execute("-p simd launch", **variables)
    assert alone.stdout.startswith("hello")
    assert (finished.returncode, finished.stdout) == (5, alone.stdout)
    assert WARNING in finished.stderr


@pytest.mark.soak
def test_a_python_without_mortise_keeps_stock_onnxruntime(execute, folder):
    venv.create(folder / "other", symlinks=True)
    add_command(folder, "serve", f"#!{folder}/other/bin/python\n{CHILD}")
    (folder / "commands/serve").rename(folder / "other/bin/serve")
    (folder / "packages").mkdir()
    for module in (numpy, onnxruntime):
        for part in Path(module.__file__).parents[1].glob(f"{module.__name__}*"):
            (folder / "packages" / part.name).symlink_to(part)
    finished = execute("-p simd other/bin/serve other", PYTHONPATH=str(folder / "packages"))
    assert finished.stdout == "other CPUExecutionProvider\n"
    assert [WARNING in line for line in finished.stderr.splitlines()] == [True]


@pytest.mark.soak
@pytest.mark.parametrize("first", ["mortise.providers.fallback.inner_session", "mortise.cli.main"])
def test_a_child_may_use_mortise_itself(execute, folder, first):
    child = f"import {first}, child, mortise; mortise.install(); child.work('own')"
    add_command(folder, "launch", f'#!/bin/sh\n"{sys.executable}" -c "{child}"')
    finished = execute("-p simd launch", MORTISE_PROVIDERS=SIMD)
    assert (finished.stdout, finished.stderr) == (f"own {SIMD}\n", "")


@pytest.mark.parametrize("program", ["lasting.py", "-m lasting"])
def test_the_main_module_is_as_under_python_and_outlives_an_exit(folder, execute, program):
    (folder / "lasting.py").write_text(
        "import atexit, pickle, sys\n"
        "class Result: pass\n"
        "atexit.register(lambda: print(pickle.dumps(Result()), sys.argv))\n"
        "print(__file__, __package__, type(__builtins__))\n"
        "sys.exit(0)\n"
    )
    plain = subprocess.check_output([sys.executable, *program.split()], cwd=folder, text=True)
    assert execute(program).stdout == plain


def test_a_programs_own_hook_gets_its_failure(folder, execute):
    (folder / "hooked.py").write_text("import sys\nsys.excepthook = lambda *a: print(a[1])\n1 / 0")
    finished = execute("hooked.py")
    assert (finished.returncode, finished.stdout) == (1, "division by zero\n")


def test_a_compiled_programs_python_gets_our_kernels(execute, folder):
    (folder / "inner.py").write_text(CHILD)
    assert execute("-p simd", sys.executable, "inner.py", "-x").stdout == f"-x {SIMD}\n"


@pytest.mark.skipif(os.name != "nt", reason="only Windows has batch files")
def test_a_batch_files_python_gets_our_kernels(execute, folder):
    (folder / "inner.py").write_text(CHILD)
    (folder / "serve.bat").write_text("@%PYTHON% inner.py %*")
    with mock.patch.dict(os.environ, PYTHON=f'"{sys.executable}"'):
        assert execute("-p simd serve.bat --now").stdout == f"--now {SIMD}\n"
