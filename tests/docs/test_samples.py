"""The README and the pages under docs/: their samples run, and their links lead somewhere.

A page's Python samples run in order in one process, in a folder that holds `model.onnx`, from `x`,
float32[batch, 3, 224, 224], to `y`, float32[batch, 10]. After `<!-- needs: MARKER -->`, a sample
runs only with the tests of that marker.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer

from mortise.cli.main import application
from tests.harness import seeded, text_model

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
PYTHON = re.compile(r"(?:<!-- needs: (\w+) -->\s*)?^```python\n(.*?)^```", re.M | re.S)
CODE = re.compile(r"^```(?:sh|bash|console)\n(?s:.*?)^```|^    .*", re.M)


def programs():
    for page, text in PAGES.items():
        samples = PYTHON.findall(text)
        for marker in dict.fromkeys(marker for marker, _ in samples):
            source = "\n".join(code for needs, code in samples if needs in ("", marker))
            marks = [getattr(pytest.mark, marker)] if marker else []
            yield pytest.param(source, id=f"{page} {marker}".strip(), marks=marks)


def scripts(program):
    """For every code block that calls the program, the arguments of each call."""
    pattern = re.compile(rf"^ *(?:\$ )?(?:\.venv/bin/)?{program} (.*)", re.M)
    blocks = [pattern.findall(block) for text in PAGES.values() for block in CODE.findall(text)]
    return [[shlex.split(line, comments=True) for line in lines] for lines in blocks if lines]


def command_scripts():
    for calls in scripts("mortise"):
        marks = [pytest.mark.soak] if calls[0][0] == "tune" else []
        yield pytest.param(calls, id=" ".join(calls[0]), marks=marks)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    graph = """(float[batch, 3, 224, 224] x) => (float[batch, 10] y) {
        a = Conv<strides = [4, 4]>(x, filters)  b = Relu(a)  c = GlobalAveragePool(b)
        d = Flatten(c)  y = MatMul(d, weights)
    }"""
    model = text_model(graph, filters=seeded(16, 3, 4, 4), weights=seeded(16, 10))
    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", seeded(1, 3, 224, 224))
    for name in ("examples", "models"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("source", list(programs()))
def test_a_pages_python_runs(source, folder):
    (folder / "sample.py").write_text(source, "utf-8")
    finished = subprocess.run([sys.executable, "sample.py"], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("calls", list(command_scripts()))
def test_commands_parse_and_those_that_take_the_model_run(calls, folder):
    command = typer.main.get_command(application())
    for words in calls:
        if "model.onnx" in words:
            assert not command.main(words, standalone_mode=False)
        else:
            assert command.commands[words[0]].make_context(words[0], words[1:]).params


def test_every_make_target_exists():
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))
    named = {name for text in PAGES.values() for name in re.findall(r"`make ([\w-]+)`", text)}
    assert named | {words[0] for calls in scripts("make") for words in calls} <= targets


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page], flags=re.S)
    links = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [link for link in links if not (ROOT / page).parent.joinpath(link).exists()] == []
