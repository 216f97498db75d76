import sys
from typing import NamedTuple

import pytest

from mortise.cli.main import main
from mortise.providers import registry


class Finished(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `mortise` in an empty folder. An exception that would print a traceback escapes."""
    monkeypatch.chdir(tmp_path)

    def call(line):
        monkeypatch.setattr(sys, "argv", ["mortise", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return Finished(stop.value.code, *capsys.readouterr())

    return call


@pytest.fixture
def add_provider():
    """Registers providers for one test."""
    added = []

    def add(provider):
        registry.add(provider)
        added.append(provider.name)

    yield add
    for name in added:
        registry.remove(name)
