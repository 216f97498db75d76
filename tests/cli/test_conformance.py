import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.conformance
def test_a_strangers_provider_is_counted_through_crashes_hangs_and_fallbacks(tmp_path):
    shutil.copy(Path(__file__).with_name("unruly_provider.py"), tmp_path)
    package = tmp_path / "unruly-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: unruly\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(
        "[mortise.providers]\nUnrulyExecutionProvider = unruly_provider:UnrulyProvider\n"
    )
    arguments = (
        "conformance -p unruly -k Abs -k ceil_example -k floor_example -k Neg -k Sqrt -k Constant "
        "--jobs 2 --timeout 5 --reasons --table table.md"
    )
    printed = subprocess.check_output(
        [sys.executable, "-m", "mortise", *arguments.split()],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        text=True,
    )
    for line in [
        "test_abs fails: crashed: Killed",
        "test_ceil_example fails: no result after 5 s",
        "test_floor_example fails: AssertionError: Not equal to tolerance",
        "test_sqrt needs a fallback: it knows four operators",
    ]:
        assert line in printed
    rows = (tmp_path / "table.md").read_text().splitlines()
    for row in [
        "| Unruly | node cases | 8 | 3 | 2 | 3 |",
        "| Abs | 1 | 0 |",
        "| Constant | 1 | 1 |",
        "| Neg | 2 | 2 |",
        "| Sqrt | 2 | 0 (+2) |",
    ]:
        assert row in rows


def test_a_wrong_option_is_one_error(command):
    status, _, err = command("conformance -p simd -o isa=mmx")
    assert status == 1
    assert "choose from" in err
