"""The process's one pool of workers, shared by all sessions. `dispatch` has what they do."""

import ctypes
import os
import threading
import time
from functools import cache

import cffi

from mortise.compiler.dtypes import I64
from mortise.providers.simd.native import jit
from mortise.providers.simd.native.dispatch import (
    LINE,
    Mailbox,
    Pool,
    caller_function,
    worker_function,
)
from mortise.providers.simd.native.memory import address_of, allocate
from mortise.providers.simd.native.target import choose_target

MOST_THREADS = 1024

ffi = cffi.FFI()
_TWO_WORDS = ffi.typeof("void(*)(int64_t, int64_t)")


class WorkerPool:
    def __init__(self) -> None:
        self._record = allocate(8 * (Pool.FIRST_MAILBOX + LINE * MOST_THREADS)).view(I64)
        self.address = address_of(self._record)
        libc, python = ctypes.CDLL(None), ctypes.pythonapi
        # CPython's own locks are portable semaphores, and work without the GIL.
        for field, function in {
            Pool.CLOCK: libc.clock_gettime,
            Pool.YIELD: libc.sched_yield,
            Pool.SLEEP: python.PyThread_acquire_lock,
            Pool.WAKE: python.PyThread_release_lock,
        }.items():
            self._record[field] = ctypes.cast(function, ctypes.c_void_p).value
        self._record[Pool.CLOCK_ID] = time.CLOCK_MONOTONIC
        self._caller = jit.load(caller_function(choose_target(None)))
        self._worker = jit.load(worker_function(choose_target(None)))
        self.run = ffi.cast(_TWO_WORDS, self._caller.address)
        """`run(job, action)`, with the GIL released."""
        self._forget_workers()
        os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        self.workers = 0
        self._record[Pool.WORKERS :] = 0
        self._growing = threading.Lock()

    def grow(self, workers: int) -> None:
        """Start threads until there are that many. They sleep when idle, and never end."""
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
        acquire = ffi.cast(_TWO_WORDS, int(self._record[Pool.SLEEP]))
        with self._growing:
            while self.workers < workers:
                mailbox = self._record[Pool.FIRST_MAILBOX + LINE * self.workers :]
                mailbox[Mailbox.LOCK] = lock = new_lock()
                acquire(lock, 1)
                name = f"mortise-worker-{self.workers + 1}"
                thread = threading.Thread(
                    None, self._serve, name, [address_of(mailbox)], daemon=True
                )
                thread.start()
                self._record[Pool.WORKERS] = self.workers = self.workers + 1

    def _serve(self, mailbox: int) -> None:
        # This frame keeps `self`, and so the code, alive even while the interpreter shuts down.
        ffi.cast(_TWO_WORDS, self._worker.address)(self.address, mailbox)


@cache
def shared_pool() -> WorkerPool:
    return WorkerPool()
