import subprocess
import sys

import onnx
import pytest

from tests.harness import text_model

PROGRAM = """\
import sys
import numpy as np
from onnxruntime import InferenceSession
import neighbour

session = InferenceSession("m.onnx", providers=["CPUExecutionProvider"])
print(__name__, sys.argv[1:], session.run(None, {"x": np.ones(2, np.float32)})[0])
sys.exit(7) if "--help" in sys.argv else 1 / 0
"""


@pytest.fixture
def execute(tmp_path):
    onnx.save(text_model("(float[2] x) => (y) { y = Neg(x) }"), tmp_path / "m.onnx")
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    return lambda line: subprocess.run(
        [sys.executable, "-P", "-m", "mortise", "exec", *line.split()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("program", ["program.py", "-m program"])
def test_a_program_keeps_its_arguments_and_status_and_gets_our_kernels(execute, program):
    finished = execute(f"-p simd --explain {program} --help -p x")
    assert (finished.returncode, finished.stdout) == (
        7,
        "__main__ ['--help', '-p', 'x'] [-1. -1.]\n",
    )
    assert "partition 0, SimdExecutionProvider: 1 Neg" in finished.stderr


def test_a_programs_failure_shows_its_own_traceback(execute):
    finished = execute("program.py")
    assert finished.returncode == 1
    assert finished.stderr.count('File "') == 1
    assert "ZeroDivisionError" in finished.stderr
