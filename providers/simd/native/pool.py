"""The process's one pool of worker threads, shared by all sessions. `dispatch` has their code."""

import ctypes
import os
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import cffi

from mortise.compiler.dtypes import I64, Array
from mortise.providers.simd.native import dispatch, jit
from mortise.providers.simd.native.dispatch import (
    RECORD_WORDS,
    WORKER_WORDS,
    JobField,
    PoolField,
    WorkerField,
)
from mortise.providers.simd.native.memory import address_of, allocate
from mortise.providers.simd.native.target import choose_target

MOST_THREADS = 1024

ffi = cffi.FFI()
_TWO_WORDS = ffi.typeof("void(*)(int64_t, int64_t)")


class WorkerPool:
    def __init__(self) -> None:
        words = PoolField.FIRST_WORKER + WORKER_WORDS * MOST_THREADS
        self._record = allocate(8 * words).view(I64)
        libc, python = ctypes.CDLL(None), ctypes.pythonapi
        # CPython's own locks are portable semaphores, and work without the GIL.
        functions = {
            PoolField.CLOCK: libc.clock_gettime,
            PoolField.YIELD: libc.sched_yield,
            PoolField.SLEEP: python.PyThread_acquire_lock,
            PoolField.WAKE: python.PyThread_release_lock,
        }
        if _may_set_affinity():
            functions[PoolField.CURRENT_CPU] = libc.sched_getcpu
            functions[PoolField.GET_AFFINITY] = libc.sched_getaffinity
            functions[PoolField.SET_AFFINITY] = libc.sched_setaffinity
        for field, function in functions.items():
            self._record[field] = ctypes.cast(function, ctypes.c_void_p).value
        self._record[PoolField.CLOCK_ID] = time.CLOCK_MONOTONIC
        self._caller = jit.load(dispatch.caller_function(choose_target(None)))
        self._worker = jit.load(dispatch.worker_function(choose_target(None)))
        self.run = ffi.cast(_TWO_WORDS, self._caller.address)
        """`run(address of a job, action)`, with the GIL released."""
        self._forget_workers()
        os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        self.workers = 0
        self._record[PoolField.WORKER_COUNT :] = 0
        self._growing = threading.Lock()

    def new_job(self, launches: Array, values: Array, most_slots: int) -> Array:
        """The caller keeps the two arrays alive, and sets the job's slot count and scratch."""
        job = allocate(8 * (JobField.FIRST_SLOT + RECORD_WORDS * most_slots)).view(I64)
        job[JobField.POOL], job[JobField.VALUES] = address_of(self._record), address_of(values)
        job[JobField.LAUNCHES], job[JobField.LAUNCH_COUNT] = address_of(launches), len(launches)
        job[JobField.COMPLETE] = 1
        return job

    def grow(self, workers: int) -> None:
        """Start threads until there are that many. They sleep when idle, and never end."""
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
        acquire = ffi.cast(_TWO_WORDS, int(self._record[PoolField.SLEEP]))
        with self._growing:
            while self.workers < workers:
                worker = self._record[PoolField.FIRST_WORKER + WORKER_WORDS * self.workers :]
                worker[WorkerField.LOCK] = lock = new_lock()
                acquire(lock, 1)
                name = f"mortise-worker-{self.workers + 1}"
                threading.Thread(target=self._serve, name=name, args=[worker], daemon=True).start()
                self._record[PoolField.WORKER_COUNT] = self.workers = self.workers + 1

    def _serve(self, worker: Array) -> None:
        # This frame keeps `self`, and so the code, alive even while the interpreter shuts down.
        ffi.cast(_TWO_WORDS, self._worker.address)(address_of(self._record), address_of(worker))


def _may_set_affinity() -> bool:
    """Hardened services have a filter that ends the process for this system call."""
    with suppress(OSError):
        return sys.platform == "linux" and "Seccomp:\t0" in Path("/proc/self/status").read_text(
            "latin-1"
        )
    return False


@cache
def shared_pool() -> WorkerPool:
    return WorkerPool()
