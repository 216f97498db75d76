"""Finds out whether commands succeeded, which neither `clFinish` nor a blocking call reports."""

from collections.abc import Sequence

import pyopencl as cl

from mortise.compiler.errors import DeviceFault


def wait_for(commands: Sequence[cl.Event]) -> None:
    """Raise `DeviceFault` if any of the commands failed.

    Each has to be asked: a driver may go on with the queue after a failure, so that the last
    command succeeds, on whatever an earlier run left in memory.
    """
    if not commands:
        return
    try:
        cl.wait_for_events(commands)
    except cl.Error as error:
        status = min(command.command_execution_status for command in commands)
        if status >= 0:
            raise
        raise DeviceFault(f"an OpenCL command failed with the status {status}") from error
