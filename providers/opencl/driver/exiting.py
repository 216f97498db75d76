"""Keeps daemon threads out of the driver while the interpreter exits.

Python ends such a thread when it next asks for the GIL, which inside pyopencl aborts the process.
"""

import atexit
import os
import threading
import time

_exiting: threading.Thread | None = None
_inside: dict["ExitGuard", int] = {}
"""The open guards, each with its process id, since a fork copies this but not the threads."""


def end_if_exiting() -> None:
    if _exiting is not None and _exiting is not threading.current_thread():
        raise SystemExit  # This ends a thread without a traceback.


class ExitGuard:
    """The interpreter does not exit while a thread is in this block."""

    def __enter__(self) -> None:
        _inside[self] = os.getpid()
        if _exiting is not None:
            _inside.pop(self, None)
            end_if_exiting()

    def __exit__(self, *exception: object) -> None:
        _inside.pop(self, None)


@atexit.register
def _wait_for_threads() -> None:
    global _exiting
    _exiting = threading.current_thread()
    while os.getpid() in list(_inside.values()):
        time.sleep(0.001)
