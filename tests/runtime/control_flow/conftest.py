import pytest

from mortise.providers.compiled import stage


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows by one whenever a stage is lowered for new inputs."""
    seen, trace = [], stage.trace
    monkeypatch.setattr(stage, "trace", lambda *given: seen.append(None) or trace(*given))
    return seen
