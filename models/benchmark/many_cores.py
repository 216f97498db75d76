"""Simulates more workers than the machine has cores.

One thread runs and times every task of a real run. Those times are then added to the workers'
clocks, in the order in which the scheduler would hand the tasks out.
"""

import heapq
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import mortise
from models import catalog, inputs
from models.benchmark.tables import Table
from models.benchmark.track import Track
from mortise.compiler.dtypes import I64, Array
from mortise.providers.simd import program
from mortise.providers.simd.native import dispatch, jit
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.memory import address_of
from mortise.providers.simd.native.pool import WorkerPool, ffi, shared_pool
from mortise.providers.simd.native.records import JUMP, JobAction, JobField, LaunchField
from mortise.providers.simd.native.target import choose_target

WORKERS = (8, 16, 64)
_TURNS = 10
_TASK = "void(*)(int64_t, int64_t, int64_t, int64_t, int64_t)"
_SUBJECTS: dict[str, Callable[[], inputs.Feeds]] = {
    "resnet50": inputs.images,
    "vit": inputs.images,
    "smollm2-int4": partial(inputs.smollm2_prompt, 512),
}


class Simulated(NamedTuple):
    """One launch."""

    tasks: int
    work: float
    span: float
    """The seconds of all its tasks, and from its start until the last worker is done."""


def _seconds(function: Callable[..., None], *arguments: int) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


class SimulatedPool:
    """Stands in for the pool of a Simd program."""

    workers = math.inf

    def __init__(self, real: WorkerPool, handover: float, launches: list[Simulated]) -> None:
        self.new_job, self._handover, self._launches = real.new_job, handover, launches
        self._nothing = jit.load(NativeFunction(choose_target(None)))
        empty = ffi.cast(_TASK, self._nothing.addresses[0])
        self._timing = min(_seconds(empty, 0, 0, 0, 0, 0) for _ in range(1000))
        """What Python adds to each timed task. The scheduler calls tasks from native code."""

    def run(self, address: int, action: int) -> None:
        job = ffi.cast("int64_t *", address)
        table, values = (
            ffi.cast("int64_t *", job[x]) for x in (JobField.LAUNCHES, JobField.VALUES)
        )
        number = 0
        while action == JobAction.START and number < job[JobField.LAUNCH_COUNT]:
            self._launches.append(self._launch(job, table + number * len(LaunchField), values))
            number, values[JUMP] = number + values[JUMP] + 1, 0

    def _launch(self, job: Any, launch: Any, values: Any) -> Simulated:
        units, tasks = values[launch[LaunchField.UNITS]], values[launch[LaunchField.TASKS]]
        slots, function = job[JobField.SLOT_COUNT], ffi.cast(_TASK, launch[LaunchField.FUNCTION])
        given = job[JobField.VALUES], launch[LaunchField.PARAMETERS]
        scratches = [job[JobField.SCRATCH] + job[JobField.SCRATCH_STRIDE] * n for n in range(slots)]
        for scratch in scratches:
            ffi.cast("int64_t *", scratch)[0] = -1
        ends = [-(-tasks * n // slots) for n in range(slots + 1)]
        shares = [deque(range(ends[n], ends[n + 1])) for n in range(slots)]

        def seconds(task: int, slot: int) -> float:
            first, last = units * task // tasks, units * (task + 1) // tasks
            return _seconds(function, *given, first, last, scratches[slot]) - self._timing

        # A share is timed in one piece, since a real worker has its caches to itself.
        times = [seconds(task, slot) for slot in range(slots) for task in shares[slot]]
        clocks = [(0.0, slot) for slot in range(slots) if shares[slot] or not slot]
        work = span = 0.0
        while clocks:
            now, slot = heapq.heappop(clocks)
            reach = [1 << n for n in range((slots - 1).bit_length())] if slot else range(1, slots)
            victim = next((x for n in (0, *reach) if (x := shares[(slot + n) % slots])), None)
            if victim is shares[slot]:
                taken = times[shares[slot].popleft()]
            elif victim is not None:  # The thief may have to repeat its victim's preparations.
                taken = max(times[task := victim.pop()], seconds(task, slot)) + self._handover
            else:
                continue
            work, span = work + taken, max(span, now + taken)
            heapq.heappush(clocks, (now + taken, slot))
        return Simulated(tasks, work, span + self._handover * math.log2(slots) * (tasks > 1))


def simulate(
    model: Path, feeds: inputs.Feeds, counts: Sequence[int], handover: float
) -> list[list[Simulated]]:
    """For each number of workers, each launch's quickest of a few runs. The numbers take turns, so
    that they are all affected alike if the machine slows down."""
    launches: list[Simulated] = []

    def pool(scheduler: Sequence[Any]) -> SimulatedPool:
        return SimulatedPool(shared_pool(scheduler), handover, launches)

    def opened(workers: int) -> mortise.InferenceSession:
        options = mortise.SessionOptions()
        options.intra_op_num_threads = workers
        return mortise.InferenceSession(model, options, ["SimdExecutionProvider"])

    def run(session: mortise.InferenceSession) -> list[Simulated]:
        launches.clear()
        session.run(None, feeds)
        return launches.copy()

    with mock.patch.object(program, "shared_pool", pool):
        sessions = list(map(opened, counts))
        turns = [list(map(run, sessions)) for _ in range(_TURNS)]
    return [
        [min(same, key=lambda launch: launch.span) for same in zip(*runs, strict=True)]
        for runs in zip(*turns, strict=True)
    ]


def handover_seconds() -> float:
    """What a launch on two real threads takes beyond its tasks, which only count for a while."""
    k = NativeFunction(target := choose_target(None))
    counter = k.variable(k.integer_argument())
    with k.loop(0, 5_000):
        counter.value = k.opaque(counter.value + 1)
    k.hold(counter.value.cast(np.dtype("f")))
    task, scheduler = jit.load(k), list(map(jit.compiled, dispatch.functions(target.is_x86)))
    pool, count, scratch = shared_pool(scheduler), 1000, np.zeros(64, I64)
    pool.grow(1)

    def seconds(threads: int) -> float:
        values: Array = np.array([0, 0, threads], I64)
        table = np.array([[*task.entry_points(), 0, 2, 2]] * count, I64)
        job = pool.new_job(table, values, threads)
        job[JobField.SLOT_COUNT], job[JobField.SCRATCH] = threads, address_of(scratch)
        job[JobField.SCRATCH_STRIDE] = scratch.nbytes // 2
        start = time.perf_counter()
        pool.run(address_of(job), int(JobAction.START))
        while not job[JobField.COMPLETE]:
            pool.run(address_of(job), int(JobAction.RESUME))
        return (time.perf_counter() - start) / count

    return median(seconds(2) - seconds(1) for _ in range(51))


def many_cores(track: Track) -> Table:
    handover = handover_seconds()
    table = Table(
        "Simulated efficiency on many cores",
        "**This is a simulation.** One core runs and times the tasks that so many workers would "
        "get, in the scheduler's order, less the time of an empty call from Python. Efficiency is "
        "the time on one worker, over the simulated time and the number of workers. A launch on "
        f"two real threads cost {handover * 1e6:.1f} µs beyond its tasks. The simulation charges "
        "that for each stolen task, and for each doubling of the workers in a launch. It leaves "
        "out the traffic between caches, shared memory bandwidth and lower clocks, so real "
        "machines do worse. The decoder reads a prompt of 512 tokens.",
    )
    for name, feeds in _SUBJECTS.items():
        if track.wants(name):
            runs = simulate(catalog.fetch(name), feeds(), (1, *WORKERS), handover)
            alone, *spans = (sum(launch.span for launch in run) for run in runs)
            shares = {
                f"% on {n}": 100 * alone / span / n for n, span in zip(WORKERS, spans, strict=True)
            }
            table.rows.append({"workload": name, "ms on one": alone * 1e3, **shares})
    return table
