import sys

import pytest

from mortise.compiler import progress
from tests.harness import open_session
from tests.harness.storing import EMBEDDING, IDS


@pytest.mark.parametrize(
    ("is_terminal", "patience", "is_shown"),
    [(True, 0, True), (True, 999, False), (False, 0, False)],
)
def test_only_a_long_compilation_shows_on_a_terminal(
    provider, monkeypatch, capsys, is_terminal, patience, is_shown
):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "_PATIENCE_S", patience)
    monkeypatch.setattr(progress, "_REFRESH_S", 0)
    open_session(provider, EMBEDDING).run(None, IDS)
    text = capsys.readouterr().err
    assert ("[mortise] lowering node 2/4" in text, text.endswith(" \r")) == (is_shown,) * 2
