"""The process's one pool of worker threads, shared by all sessions. `dispatch` has their code."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

from _cffi_backend import FFI  # The class in `cffi` loads a C parser, which takes 20 ms.

from mortise.compiler.arrays import I64, Array
from mortise.providers.simd.native.loader import Code, MachineCode
from mortise.providers.simd.native.memory import address_of, allocate
from mortise.providers.simd.native.records import (
    RECORD_WORDS,
    WORKER_WORDS,
    JobField,
    PoolField,
    WorkerField,
)
from mortise.system import host

MOST_THREADS = 1024

ffi: Any = FFI()
_TWO_WORDS = ffi.typeof("void(*)(int64_t, int64_t)")


class WorkerPool:
    def __init__(self, scheduler: Sequence[MachineCode]) -> None:
        words = PoolField.FIRST_WORKER + WORKER_WORDS * MOST_THREADS
        self._record = allocate(8 * words).view(I64)
        self._record[PoolField.CLOCK : PoolField.SLEEP] = host.waiting()
        # CPython's own locks are portable semaphores, and work without the GIL.
        self._record[PoolField.SLEEP] = host.c_function("PyThread_acquire_lock")
        self._record[PoolField.WAKE] = host.c_function("PyThread_release_lock")
        self._code = Code(scheduler)
        self.run, self._work = (
            ffi.cast(_TWO_WORDS, address) for address in self._code.entry_points()
        )
        """`run(address of a job, action)`, with the GIL released."""
        self._forget_workers()
        host.at_fork(after_in_child=self._forget_workers)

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
        signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
        acquire = signature(("PyThread_acquire_lock", ctypes.pythonapi))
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
        self._work(address_of(self._record), address_of(worker))


_pools: dict[None, WorkerPool] = {}


def shared_pool(scheduler: Sequence[MachineCode]) -> WorkerPool:
    """Every program brings the scheduler's code along, and the first one's is used."""
    return _pools.get(None) or _pools.setdefault(None, WorkerPool(scheduler))
