import pytest

from tests.faults.capped import Capped, open_and_run


@pytest.fixture(scope="session")
def capped():
    process = Capped()
    yield process
    process.close()


@pytest.fixture
def attempt(capped, provider):
    """`attempt(model, feeds)` opens a model on the provider, and runs it if there are feeds."""

    def attempt(source, feeds=None, **keywords):
        runs = [] if feeds is None else [feeds]
        for outcome in capped(open_and_run, provider, source, *runs, **keywords):
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
        return None

    return attempt
