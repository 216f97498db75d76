"""Calls functions on a device in another process, so that a driver's crash ends only that one."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

import pyopencl as cl

from mortise.compiler.errors import DeviceFault
from mortise.providers.opencl.driver import devices
from mortise.providers.opencl.driver.context import OpenCLContext
from mortise.providers.opencl.driver.devices import DeviceInfo, driver_call
from mortise.providers.opencl.refusals import KernelRefused

_PATIENCE_S = 120
"""For each call. A build on a slow machine takes a fraction of this, and a hang is a failure."""
_READY = b"the device is open\n"
_NOT_INHERITED = ("MORTISE_DUMP", "MORTISE_EXEC", "MORTISE_PROGRESS", "PYTHONINSPECT")
_FROM_OUTSIDE = {-signal.SIGINT, -signal.SIGTERM, -getattr(signal, "SIGKILL", signal.SIGTERM)}
_CRASHES = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGILL}
_SHORTAGES = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


class Failed(Exception):
    """The call raised an error, or ended its process."""


class _Refused(Failed):
    """The driver would not build or launch a kernel, which leaves it in working order."""


class Inconclusive(DeviceFault):
    """The call failed for a reason that may pass, so nothing should be remembered."""


class DeviceProcess:
    """Calls in a child process, or in this one if no child can start and open the device."""

    def __init__(self, device: cl.Device) -> None:
        self._device = device
        self._name = next((n for n, x in devices.all_devices().items() if x == device), None)
        self._child: subprocess.Popen[bytes] | None = None
        # An application that embeds Python may give its own program as the interpreter.
        is_python = Path(sys.executable or "").name.lower().startswith("python")
        self._can_start = bool(self._name) and is_python and not getattr(sys, "frozen", False)
        self._has_started = False
        self._own: cl.Context | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def call(self, function: str, info: DeviceInfo, *arguments: object) -> Any:
        """The function, named `module:name`, gets a context with that `info`, and the arguments."""
        request = function, info, arguments
        if self._child is None and self._can_start:
            self._can_start = self._start()
            if self._has_started and not self._can_start:  # Here, a crash would be the caller's.
                self._can_start = True
                raise Inconclusive("the device could not be opened again after a failed check")
            self._has_started = self._can_start
        if self._child is not None:
            reply = self._ask(self._child, request)
        else:
            self._own = self._own or _new_context(self._device)
            reply = _reply(self._own, *request)
        if isinstance(reply, Failed | Inconclusive):
            if not isinstance(reply, _Refused):  # After a fault, a driver may fail all commands.
                self._stop()
            raise reply
        return reply

    def _start(self) -> bool:
        """Start the child, with this process's `sys.path`. True if it opened the same device."""
        own = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        script = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as x; x.serve()"
        command = [sys.executable, "-P", "-c", script, str(self._name), *map(str, sys.path)]
        try:
            self._child = child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=own,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except OSError:
            return False
        assert child.stdout is not None
        with contextlib.suppress(EOFError):
            is_ready = any(line.endswith(_READY) for line in child.stdout)
            if is_ready and pickle.load(child.stdout) == DeviceInfo.of(self._device):
                return True
        self._stop()
        if child.returncode in _CRASHES:
            raise Failed(f"the driver crashed with the signal {-child.returncode} as it was opened")
        return False

    def _ask(self, child: subprocess.Popen[bytes], request: object) -> Any:
        assert child.stdin is not None
        assert child.stdout is not None
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            pickle.dump(request, child.stdin)
            child.stdin.flush()
            return pickle.load(child.stdout)
        if (status := child.wait()) in _FROM_OUTSIDE:
            return Inconclusive(f"the check of the device was ended by the signal {-status}")
        return Failed(f"the driver crashed or hung, and its process ended with the status {status}")

    def _stop(self) -> None:
        child, self._child, self._own = self._child, None, None
        if child is not None:
            with contextlib.suppress(OSError), child:
                child.kill()


def serve() -> None:
    """The other process. Drivers print to the standard output, so replies use a copy of that."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    faulthandler.dump_traceback_later(_PATIENCE_S, exit=True)
    own = _new_context(devices.all_devices()[sys.argv[1]])
    replies.write(_READY)
    reply: object = DeviceInfo.of(own.devices[0])
    while True:  # Until the caller ends it, or ends.
        pickle.dump(reply, replies)
        replies.flush()
        faulthandler.cancel_dump_traceback_later()
        request = pickle.load(sys.stdin.buffer)
        faulthandler.dump_traceback_later(_PATIENCE_S, exit=True)
        reply = _reply(own, *request)


def _new_context(device: cl.Device) -> cl.Context:
    with driver_call("open the device"):
        devices.require_usable(device)
        return cl.Context([device])


def _reply(own: cl.Context, function: str, info: DeviceInfo, arguments: tuple[object, ...]) -> Any:
    try:
        context = OpenCLContext(cl.CommandQueue(own), "opencl:checked")
        context.info = info
        return pkgutil.resolve_name(function)(context, *arguments)
    except (DeviceFault, MemoryError) as error:
        if isinstance(error, MemoryError) or getattr(error.__cause__, "code", 0) in _SHORTAGES:
            return Inconclusive(f"memory is too short to check the device: {error}")
        return (_Refused if isinstance(error, KernelRefused) else Failed)(str(error))
    except Exception as error:
        return Inconclusive(f"the device could not be checked: {error!r}")
