"""The native side of the worker pool: a work-stealing scheduler for a job's launch table.

A job has one *worker slot* for each thread that may take part, and the caller has slot 0. The
tasks of each launch are divided into one contiguous share for each slot. Every thread goes through
all launches by itself, so there is no leader to wait for:

    for each launch:
        wait until the job's count of finished tasks covers all earlier launches
        take tasks from the front of this slot's share, then steal from the backs of the others'
        add the number taken to the count

The same share goes to the same thread launch after launch, which keeps its rows in its cache.
Stealing covers for a thread that is late, slow or absent.

The shared records are arrays of int64, and the `...Field` enumerations name their words.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from mortise.compiler.dtypes import I64
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.target import Target

RECORD_WORDS = 16
"""Records are two cache lines apart against false sharing, since lines are fetched in pairs."""

_RETURN_AFTER_NS = 50_000_000
"""How often the caller returns to Python, which handles signals only between native calls."""
_SPIN_NS = 1_000_000
"""How long an idle worker stays awake. Waking one takes some 50 microseconds."""
_SPINS_BETWEEN_YIELDS = 256
_COUNT_BITS = 20
MOST_TASKS = (1 << _COUNT_BITS) - 1


class PoolField(IntEnum):
    """The C functions that the pool calls, the number of its workers, and a record for each."""

    CLOCK, CLOCK_ID, YIELD, SLEEP, WAKE, WORKER_COUNT = range(6)
    FIRST_WORKER = RECORD_WORDS


class WorkerField(IntEnum):
    WAKE_FLAG, LOCK, TIMESPEC = range(3)


class WakeFlag(IntEnum):
    """Any greater value is the address of a slot that a caller has offered to the worker."""

    IDLE, ASLEEP, BUSY = range(3)


class JobField(IntEnum):
    POOL, LAUNCHES, LAUNCH_COUNT, VALUES, SLOT_COUNT, SCRATCH, SCRATCH_STRIDE, CANCELLED = range(8)
    TIMESTAMPS = 8
    """If not 0, the address of zeros that receive when each launch began, and the last ended."""
    FINISHED_TASKS = RECORD_WORDS
    COMPLETE, TIMESPEC = 2 * RECORD_WORDS, 2 * RECORD_WORDS + 1
    FIRST_SLOT = 3 * RECORD_WORDS


class SlotField(IntEnum):
    QUEUE, JOB, NUMBER, WORKER, HAS_LEFT = range(5)


class LaunchField(IntEnum):
    """UNITS, GRAIN (units per task) and TASKS are the places of those among the job's values."""

    FUNCTION, PARAMETERS, UNITS, GRAIN, TASKS = range(5)


class JobAction(IntEnum):
    START, RESUME, ABANDON = range(3)


class _PoolFunction(NativeFunction):
    pool: Memory

    def now(self, timespec: Memory) -> Value:
        self.call(self.pool.load(PoolField.CLOCK), self.pool.load(PoolField.CLOCK_ID), timespec)
        return timespec.load(0) * 1_000_000_000 + timespec.load(1)

    @contextmanager
    def spinning(self) -> Iterator[None]:
        """Repeats its block until that leaves, and lets other threads have the core meanwhile."""
        spins = self.variable(0)
        with self.forever():
            yield
            self.pause()
            spins.value += 1
            with self.when((spins.value % _SPINS_BETWEEN_YIELDS).equals(0)):
                self.call(self.pool.load(PoolField.YIELD))


class _LaunchLoop:
    """Emits one thread's part in a job. Only the caller has a deadline, and notes times."""

    def __init__(self, k: _PoolFunction, job: Memory, slot: Int, deadline: Value | None) -> None:
        self.k, self.job, self.slot, self.deadline = k, job, slot, deadline
        self.values = k.memory(job.load(JobField.VALUES))
        self.slot_count = job.load(JobField.SLOT_COUNT)
        self.scratch = job.load(JobField.SCRATCH) + job.load(JobField.SCRATCH_STRIDE) * slot
        self.earlier_tasks, self.stop = k.variable(0), k.variable(0)

    def emit(self) -> Value:
        """Gives whether the thread stopped early, because of the deadline or a cancellation."""
        k, job = self.k, self.job
        with k.loop(0, job.load(JobField.LAUNCH_COUNT)) as number:
            launch = k.memory(job.load(JobField.LAUNCHES)).at(number * len(LaunchField))
            fields = LaunchField.UNITS, LaunchField.GRAIN, LaunchField.TASKS
            units, grain, tasks = (self.values.load(launch.load(field)) for field in fields)
            # A lone task is the caller's: a worker would only drag its data to another core.
            with k.when((tasks > 1) | k.value(self.slot).equals(0)):
                self._await_launch(number)
                self._run_tasks(launch, number + 1, units, grain, tasks)
            self.earlier_tasks.value += tasks
            k.leave_if(self.stop.value > 0)
        if self.deadline is not None:
            with k.when(self.stop.value.equals(0)):
                self._await_launch(job.load(JobField.LAUNCH_COUNT))
        return self.stop.value > 0

    def _check_stop(self) -> None:
        self.stop.value = self.k.atomic_load(self.job.at(JobField.CANCELLED))
        if self.deadline is not None:
            now = self.k.now(self.job.at(JobField.TIMESPEC))
            self.stop.value |= (now > self.deadline).cast(I64)

    def _await_launch(self, number: Value) -> None:
        """Wait until all launches before this one have finished."""
        k, job = self.k, self.job
        with k.spinning():
            k.leave_if(k.atomic_load(job.at(JobField.FINISHED_TASKS)) >= self.earlier_tasks.value)
            self._check_stop()
            k.leave_if(self.stop.value > 0)
        if self.deadline is not None:
            times = job.load(JobField.TIMESTAMPS)
            with k.when((times > 0) & self.stop.value.equals(0)):
                with k.when(k.memory(times).load(number).equals(0)):  # A resumed job has it.
                    k.memory(times).store(number, k.now(job.at(JobField.TIMESPEC)))

    def _run_tasks(
        self, launch: Memory, epoch: Value, units: Value, grain: Value, tasks: Value
    ) -> None:
        k = self.k
        k.memory(self.scratch).store(0, -1)  # This tells kernels that scratch holds nothing of use.
        taken = k.variable(0)
        with k.loop(0, self.slot_count) as distance:
            owner = (distance + self.slot) % self.slot_count
            with k.forever():
                k.leave_if(self.stop.value > 0)
                task = self._take_task(owner, distance.equals(0), epoch, tasks)
                k.leave_if(task < 0)
                first, parameters = task * grain, launch.load(LaunchField.PARAMETERS)
                last, function = (first + grain).minimum(units), launch.load(LaunchField.FUNCTION)
                k.call(function, self.values, parameters, first, last, self.scratch)
                taken.value += 1
                self._check_stop()
        with k.when(taken.value > 0):
            k.atomic_add(self.job.at(JobField.FINISHED_TASKS), taken.value)

    def _take_task(self, owner: Value, is_own: Value, epoch: Value, tasks: Value) -> Value:
        """A task from the share of the slot `owner`, or -1 if none is left.

        A slot's queue is one word: the epoch of a launch, and how many tasks are gone from the
        front and from the back. A queue of an older epoch counts as full, so nobody resets it.
        """
        k, slots = self.k, self.job.load(JobField.SLOT_COUNT)
        first, end = (((tasks * n + slots - 1) // slots) for n in (owner, owner + 1))
        word = _slot(self.job, owner).at(SlotField.QUEUE)
        task = k.variable(-1)
        with k.forever():
            k.leave_if(first.equals(end))
            seen = k.atomic_load(word)
            queue = seen.maximum(epoch << 2 * _COUNT_BITS)
            front, back = (queue >> _COUNT_BITS) & MOST_TASKS, queue & MOST_TASKS
            k.leave_if(((seen >> 2 * _COUNT_BITS) > epoch) | (first + front + back >= end))
            step = is_own.cast(I64) * MOST_TASKS + 1  # One more from the front, or from the back.
            with k.when(k.compare_and_swap(word, seen, queue + step)):
                task.value = where(is_own, first + front, end - 1 - back)
            k.leave_if(task.value >= 0)
        return task.value


def _slot(job: Memory, number: Value) -> Memory:
    return job.at(number * RECORD_WORDS + JobField.FIRST_SLOT)


def caller_function(target: Target) -> NativeFunction:
    """`(job, action)`. Call it again, to resume or abandon, until the job says it is complete."""
    k = _PoolFunction(target)
    job, action = k.pointer_argument(I64), k.integer_argument()
    k.pool = k.memory(job.load(JobField.POOL))
    with k.when(action.equals(JobAction.START)):
        _start(k, job)
    unfinished = k.variable(k.value(0) > 0)
    with k.when(action.equals(JobAction.ABANDON)):
        k.atomic_store(job.at(JobField.CANCELLED), 1)
    with k.otherwise():
        deadline = k.now(job.at(JobField.TIMESPEC)) + _RETURN_AFTER_NS
        unfinished.value = _LaunchLoop(k, job, 0, deadline).emit()
    with k.when(~unfinished.value & job.load(JobField.COMPLETE).equals(0)):
        _release_workers(k, job)
        job.store(JobField.COMPLETE, 1)
    return k


def _start(k: _PoolFunction, job: Memory) -> None:
    """Reset the job, and offer its slots to workers that no other job has."""
    slot_count = job.load(JobField.SLOT_COUNT)
    for field in (JobField.CANCELLED, JobField.FINISHED_TASKS, JobField.COMPLETE):
        job.store(field, 0)
    with k.loop(0, slot_count) as number:
        initial = {SlotField.JOB: k.address(job), SlotField.NUMBER: number}
        for word in SlotField:
            _slot(job, number).store(word, initial.get(word, 0))
    filled = k.variable(1)
    with k.loop(0, k.atomic_load(k.pool.at(PoolField.WORKER_COUNT))) as number:
        k.leave_if(filled.value >= slot_count)
        worker = k.pool.at(number * RECORD_WORDS + PoolField.FIRST_WORKER)
        wake_flag, slot = worker.at(WorkerField.WAKE_FLAG), _slot(job, filled.value)
        with k.forever():  # It tries again if the worker falls asleep just now.
            state = k.atomic_load(wake_flag)
            k.leave_if(state > WakeFlag.ASLEEP)
            offered = k.compare_and_swap(wake_flag, state, k.address(slot))
            with k.when(offered):
                slot.store(SlotField.WORKER, k.address(worker))
                filled.value += 1
                with k.when(state.equals(WakeFlag.ASLEEP)):
                    k.call(k.pool.load(PoolField.WAKE), worker.load(WorkerField.LOCK))
            k.leave_if(offered)


def _release_workers(k: _PoolFunction, job: Memory) -> None:
    """Wait until no worker uses the job any more."""
    with k.loop(1, job.load(JobField.SLOT_COUNT)) as number:
        slot = _slot(job, number)
        worker = slot.load(SlotField.WORKER)
        k.leave_if(worker.equals(0))
        # An offer not yet accepted is withdrawn, so a short job never waits for a worker to wake.
        wake_flag = k.memory(worker).at(WorkerField.WAKE_FLAG)
        with k.when(~k.compare_and_swap(wake_flag, k.address(slot), WakeFlag.IDLE)), k.spinning():
            k.leave_if(k.atomic_load(slot.at(SlotField.HAS_LEFT)) > 0)


def worker_function(target: Target) -> NativeFunction:
    """`(pool, worker)`. It spins for a while after each job, then sleeps, and never returns."""
    k = _PoolFunction(target)
    k.pool, worker = k.pointer_argument(I64), k.pointer_argument(I64)
    wake_flag, timespec = worker.at(WorkerField.WAKE_FLAG), worker.at(WorkerField.TIMESPEC)
    with k.forever():
        spin_until = k.now(timespec) + _SPIN_NS
        with k.spinning():
            k.leave_if(k.atomic_load(wake_flag) > WakeFlag.BUSY)
            k.leave_if(k.now(timespec) > spin_until)
        offer = k.atomic_load(wake_flag)
        with k.when(offer > WakeFlag.BUSY):
            with k.when(k.compare_and_swap(wake_flag, offer, WakeFlag.BUSY)):
                slot = k.memory(offer)
                job = k.memory(slot.load(SlotField.JOB))
                _LaunchLoop(k, job, slot.load(SlotField.NUMBER), deadline=None).emit()
                k.atomic_store(wake_flag, WakeFlag.IDLE)
                k.atomic_store(slot.at(SlotField.HAS_LEFT), 1)
        with k.otherwise(), k.when(k.compare_and_swap(wake_flag, WakeFlag.IDLE, WakeFlag.ASLEEP)):
            k.call(k.pool.load(PoolField.SLEEP), worker.load(WorkerField.LOCK), 1)
    return k
