"""Runs functions in a second process, where a crash, a hang or a glut of memory fails one test."""

import multiprocessing
import resource

import pytest

import mortise

_MOST_BYTES = 3 << 30
_MOST_SECONDS = 60


class Capped:
    """`capped(function, *arguments)` gives what the function returns, or raises what it raises."""

    def __init__(self, seconds=_MOST_SECONDS):
        self._seconds = seconds
        self._process = None

    def __call__(self, function, *arguments, **keywords):
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        self._pipe.send((function, arguments, keywords))
        try:
            if not self._pipe.poll(self._seconds):
                raise EOFError
            succeeded, outcome = self._pipe.recv()
        except EOFError:
            pytest.fail(f"the process hung or died; its exit code is {self.close()}")
        if succeeded:
            return outcome
        raise outcome

    def close(self):
        process, self._process = self._process, None
        if process is None:
            return None
        process.join(0.2)
        process.kill()
        process.join()
        return process.exitcode


def _serve(pipe):
    # Unlike the address space, this leaves out what libraries reserve and never use.
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    while True:
        function, arguments, keywords = pipe.recv()
        try:
            pipe.send((True, function(*arguments, **keywords)))
        except Exception as error:
            pipe.send((False, error))


def open_and_run(provider, source, *runs, fallback=False):
    """Each run's outputs, or the error that it raised. An error in opening is raised."""
    options = mortise.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(not fallback)))
    source = source.SerializeToString() if hasattr(source, "graph") else source
    session = mortise.InferenceSession(source, options, [provider])
    outcomes = []
    for feeds in runs:
        try:
            outcomes.append(session.run(None, feeds))
        except Exception as error:
            outcomes.append(error)
    return outcomes
