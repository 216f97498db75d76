"""Runs cases in other processes, so that one that crashes or hangs fails alone."""

import multiprocessing
import os
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import SimpleQueue

from mortise.adapters.conformance.cases import Case, Setup, failure_of
from mortise.adapters.store import CACHE_SESSIONS

CASE_SECONDS = 300
"""A light model on a CPU's OpenCL driver compiles for minutes."""


def run_cases(
    cases: Sequence[Case], setup: Setup, jobs: int, timeout: float = CASE_SECONDS
) -> Iterator[str | None]:
    """For each case in order, why it fails, or None if it passes."""
    workers = [_Worker(setup) for _ in range(jobs)]
    idle: SimpleQueue[_Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(case: Case) -> str | None:
        worker = idle.get()
        try:
            return worker.run(case, timeout)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(jobs) as threads:
        try:
            yield from threads.map(run, cases)
        finally:
            for worker in workers:
                worker.kill()


class _Worker:
    """A process that is started when it is needed, and again after it is lost."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._process: BaseProcess | None = None

    def run(self, case: Case, timeout: float) -> str | None:
        try:
            if self._process is None:
                self._start()
            self._pipe.send(case)
            if self._pipe.poll(timeout):
                failure: str | None = self._pipe.recv()
                return failure
        except (EOFError, ConnectionError):
            return f"crashed: {self._discard()}"
        self._discard()
        return f"no result after {timeout:g} s"

    def _start(self) -> None:
        # Not forked: an OpenCL driver that this process has loaded would not survive it.
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._setup), daemon=True)
        process.start()
        self._process = process
        theirs.close()
        self._pipe.recv()  # Its imports do not count against the first case's time.

    def kill(self) -> None:
        if process := self._process:
            process.kill()

    def _discard(self) -> str | None:
        """End the process, and say how it ended."""
        process, self._process = self._process, None
        assert process is not None
        process.kill()
        process.join()
        status = process.exitcode or 0
        return signal.strsignal(-status) if status < 0 else f"exit status {status}"


def _serve(pipe: Connection, setup: Setup) -> None:
    os.environ[CACHE_SESSIONS] = "0"  # No case is ever opened again.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.
    with suppress(EOFError, ConnectionError):
        pipe.send("ready")
        while True:
            pipe.send(failure_of(pipe.recv(), setup))
