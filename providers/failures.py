"""Separates compile failures, which another provider may not have, from errors that end the run."""

import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from mortise.compiler.errors import Declined, DeviceFault, Fail, InvalidArgument, TooLarge
from mortise.providers.graph import Node


@contextmanager
def declining() -> Iterator[None]:
    """Turns a failure of the compiler into `Declined`.

    Lowering has already turned each node's `InvalidArgument` into `Declined`. One that is left is
    about a bound output or an allocator, so it is the caller's mistake.
    """
    try:
        yield
    except DeviceFault as fault:
        fault.inputs_intact = True
        raise
    except (Declined, InvalidArgument):
        raise
    except Exception as error:
        decline(error, None)
        raise


def decline(error: Exception, node: Node | None) -> None:
    """Raise `Declined`, unless the error is meant to end the run."""
    if is_compile_failure(error):
        raise Declined(error, next(filter(None, node.outputs)) if node else None) from None


def is_compile_failure(error: Exception) -> bool:
    ends_the_run = isinstance(error, TooLarge | Fail | MemoryError | Warning)
    return not (ends_the_run or _is_from_a_signal(error))


def _is_from_a_signal(error: Exception) -> bool:
    """Programs put a time limit on a call by raising from the handler of an alarm."""
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
