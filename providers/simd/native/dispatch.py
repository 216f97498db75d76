"""The native side of the worker pool: a work-stealing scheduler for a job's launch table.

A job has one *worker slot* for each thread that may take part, and the caller has slot 0. Only the
caller walks the table, so a launch may jump to another one, or change the sizes of later ones. The
caller runs a lone task by itself. It divides any other launch into one contiguous share of tasks
for each slot, and each thread with a share then does this:

    take tasks from the front of this slot's share, then steal from the backs of its neighbours'
    add the number taken to this slot's count; the caller waits for the sum of the counts

The same share goes to the same thread launch after launch, which keeps its rows in its cache.
Stealing covers for a thread that is late, slow or absent. A worker's neighbours are 1, 2, 4 and so
on slots away, so that fast cores reach slow ones without every thread reading every share. The
caller visits all shares.

`records` has the layout of the memory that the threads share.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mortise.compiler.dtypes import I64
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.records import (
    JUMP,
    RECORD_WORDS,
    WORKER_WORDS,
    JobAction,
    JobField,
    LaunchField,
    PoolField,
    SlotField,
    TimeField,
    WakeFlag,
    WorkerField,
)
from mortise.providers.simd.native.target import BASELINES, Target

_RETURN_AFTER_NS = 50_000_000
"""How often the caller returns to Python, which handles signals only between native calls."""
_SPIN_NS = 1_000_000
"""How long an idle worker stays awake. Waking one takes some 50 microseconds."""
_SPINS_BETWEEN_YIELDS = 256
_COUNT_BITS = 20
MOST_TASKS = (1 << _COUNT_BITS) - 1


class _PoolFunction(NativeFunction):
    pool: Memory

    def now(self, timespec: Memory) -> Value:
        which = self.pool.load(PoolField.CLOCK_ID)
        first = where(which < 0, self.address(timespec), which)
        self.call(self.pool.load(PoolField.CLOCK), first, timespec)
        return timespec.load(0) * self.pool.load(PoolField.CLOCK_SCALE) + timespec.load(1)

    def current_cpu(self) -> Value:
        """-1 if the system cannot tell."""
        cpu, function = self.variable(-1), self.pool.load(PoolField.CURRENT_CPU)
        with self.when(function.differs(0)):
            cpu.value = self.call_for_int(function)
        return cpu.value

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


class _Participant:
    """Emits one thread's part in a job."""

    def __init__(self, k: _PoolFunction, job: Memory, slot: Int) -> None:
        self.k, self.job, self.slot = k, job, slot
        self.values = k.memory(job.load(JobField.VALUES))
        self.slot_count = job.load(JobField.SLOT_COUNT)
        self.scratch = job.load(JobField.SCRATCH) + job.load(JobField.SCRATCH_STRIDE) * slot

    def size(self, number: Value, field: LaunchField) -> Value:
        return self.values.load(self._launch(number).load(field))

    def _launch(self, number: Value) -> Memory:
        return self.k.memory(self.job.load(JobField.LAUNCHES)).at(number * len(LaunchField))

    def forget_scratch(self) -> None:
        """Tells kernels that scratch holds nothing of use."""
        self.k.memory(self.scratch).store(0, -1)

    def run_units(self, number: Value, first: Int, last: Int) -> None:
        launch = self._launch(number)
        function, parameters = map(launch.load, (LaunchField.FUNCTION, LaunchField.PARAMETERS))
        self.k.call(function, self.values, parameters, first, last, self.scratch)

    def run_task(self, number: Value, task: Value) -> None:
        """The units are spread evenly, so that tasks differ by at most one of them."""
        units, tasks = (self.size(number, x) for x in (LaunchField.UNITS, LaunchField.TASKS))
        self.run_units(number, units * task // tasks, units * (task + 1) // tasks)

    @contextmanager
    def _distances(self) -> Iterator[Value]:
        """To the slots whose shares it takes from, its own first."""
        k, distance = self.k, self.k.variable(0)
        with k.forever():
            k.leave_if(distance.value >= self.slot_count)
            yield distance.value
            is_caller = isinstance(self.slot, int)
            distance.value += 1 if is_caller else distance.value.maximum(1)

    def run_tasks(self, has_to_stop: Callable[[], Value]) -> Value:
        """Gives how many it ran. Their launch cannot end before that number is accounted for."""
        k = self.k
        taken, stop = k.variable(0), k.variable(k.value(0) > 0)
        with self._distances() as distance:
            owner = distance + self.slot
            owner -= where(owner < self.slot_count, k.value(0), self.slot_count)
            queue, is_own = _slot(self.job, owner).at(SlotField.QUEUE), distance.equals(0)
            with k.forever():
                seen = k.atomic_load(queue)
                number, front, end = _unpacked(seen)
                k.leave_if(stop.value | (front >= end))
                left = where(is_own, seen + (1 << _COUNT_BITS), seen - 1)
                with k.when(k.compare_and_swap(queue, seen, left)):
                    with k.when(taken.value.equals(0)):
                        self.forget_scratch()
                    self.run_task(number, where(is_own, front, end - 1))
                    taken.value += 1
                    stop.value = has_to_stop()
        return taken.value


def _unpacked(queue: Value) -> tuple[Value, Value, Value]:
    return queue >> 2 * _COUNT_BITS, (queue >> _COUNT_BITS) & MOST_TASKS, queue & MOST_TASKS


def _serve(k: _PoolFunction, job: Memory, slot: Value) -> None:
    """A worker's part in a job."""
    worker = _Participant(k, job, slot)

    def is_over() -> Value:
        return k.atomic_load(job.at(JobField.IS_OVER)) > 0

    with k.forever():
        with k.spinning():
            _, front, end = _unpacked(k.atomic_load(_slot(job, slot).at(SlotField.QUEUE)))
            k.leave_if((front < end) | is_over())
        k.leave_if(is_over())
        taken, count = worker.run_tasks(is_over), _slot(job, slot).at(SlotField.FINISHED_TASKS)
        k.atomic_store(count, count.load() + taken)


def _lead(k: _PoolFunction, job: Memory) -> None:
    """The caller's part in a job, until the table ends or it is time to return to Python."""
    caller, clock = _Participant(k, job, 0), job.at(JobField.TIMESPEC)
    now = k.variable(k.now(clock))
    deadline = now.value + _RETURN_AFTER_NS

    def is_late() -> Value:
        return k.now(clock) > deadline

    def is_owed() -> Value:
        finished = k.variable(0)
        with k.loop(1, caller.slot_count) as slot:
            finished.value += k.atomic_load(_slot(job, slot).at(SlotField.FINISHED_TASKS))
        return finished.value < job.load(JobField.OWED_TASKS)

    with k.forever():
        number = job.load(JobField.LAUNCH)
        k.leave_if((number >= job.load(JobField.LAUNCH_COUNT)) | (now.value > deadline))
        tasks = caller.size(number, LaunchField.TASKS)
        with k.when(job.load(JobField.IS_BEGUN).equals(0)):
            job.store(JobField.IS_BEGUN, 1)
            job.store(JobField.BEGAN, now.value)
            with k.when(tasks > 1):
                _share_out(k, job, number, tasks)
        with k.when(tasks.equals(1)):  # A worker would only drag its data to another core.
            caller.forget_scratch()
            caller.run_units(number, 0, caller.size(number, LaunchField.UNITS))
        with k.when(tasks > 1):
            taken = caller.run_tasks(is_late)
            job.store(JobField.OWED_TASKS, job.load(JobField.OWED_TASKS) - taken)
            with k.spinning():
                k.leave_if(~is_owed())
                k.leave_if(is_late())
        k.leave_if(is_owed())
        now.value = k.now(clock)
        with k.when(tasks > 0):
            _note_time(k, job, number, now.value)
        jump = caller.values.load(JUMP)
        with k.when(jump.differs(0)):
            caller.values.store(JUMP, 0)
        job.store(JobField.LAUNCH, number + jump + 1)
        job.store(JobField.IS_BEGUN, 0)


def _share_out(k: _PoolFunction, job: Memory, number: Value, tasks: Value) -> None:
    slots = job.load(JobField.SLOT_COUNT)
    job.store(JobField.OWED_TASKS, job.load(JobField.OWED_TASKS) + tasks)
    with k.loop(0, slots) as owner:
        first, end = ((tasks * n + slots - 1) // slots for n in (owner, owner + 1))
        with k.when(first < end):
            share = (number << 2 * _COUNT_BITS) + (first << _COUNT_BITS) + end
            k.atomic_store(_slot(job, owner).at(SlotField.QUEUE), share)


def _note_time(k: _PoolFunction, job: Memory, number: Value, now: Value) -> None:
    with k.when(job.load(JobField.TIMES) > 0):
        row = k.memory(job.load(JobField.TIMES)).at(number * len(TimeField))
        began, visits = job.load(JobField.BEGAN), row.load(TimeField.VISITS)
        with k.when(visits.equals(0)):
            row.store(TimeField.FIRST_START, began)
        row.store(TimeField.TOTAL, row.load(TimeField.TOTAL) + now - began)
        row.store(TimeField.VISITS, visits + 1)


def _slot(job: Memory, number: Value) -> Memory:
    return job.at(number * RECORD_WORDS + JobField.FIRST_SLOT)


def caller_function(target: Target) -> NativeFunction:
    """`(job, action)`. Call it again, to resume or abandon, until the job says it is complete."""
    k = _PoolFunction(target)
    job, action = k.pointer_argument(I64), k.integer_argument()
    k.pool = k.memory(job.load(JobField.POOL))
    with k.when(action.equals(JobAction.START)):
        _start(k, job)
    is_abandoned = action.equals(JobAction.ABANDON)
    with k.when(~is_abandoned):
        _lead(k, job)
    has_ended = is_abandoned | (job.load(JobField.LAUNCH) >= job.load(JobField.LAUNCH_COUNT))
    with k.when(has_ended & job.load(JobField.COMPLETE).equals(0)):
        k.atomic_store(job.at(JobField.IS_OVER), 1)
        _release_workers(k, job)
        job.store(JobField.COMPLETE, 1)
    return k


def _start(k: _PoolFunction, job: Memory) -> None:
    """Reset the job, and offer its slots to workers that no other job has."""
    slot_count = job.load(JobField.SLOT_COUNT)
    for name in ("IS_OVER", "COMPLETE", "LAUNCH", "IS_BEGUN", "OWED_TASKS"):
        job.store(JobField[name], 0)
    with k.loop(0, slot_count) as number:
        initial = {SlotField.JOB: k.address(job), SlotField.NUMBER: number}
        for word in SlotField:
            _slot(job, number).store(word, initial.get(word, 0))
    filled = k.variable(1)
    with k.loop(0, k.atomic_load(k.pool.at(PoolField.WORKER_COUNT))) as number:
        k.leave_if(filled.value >= slot_count)
        worker = k.pool.at(number * WORKER_WORDS + PoolField.FIRST_WORKER)
        wake_flag, slot = worker.at(WorkerField.WAKE_FLAG), _slot(job, filled.value)
        with k.forever():  # It tries again if the worker falls asleep just now.
            state = k.atomic_load(wake_flag)
            k.leave_if(state > WakeFlag.ASLEEP)
            offered = k.compare_and_swap(wake_flag, state, k.address(slot))
            with k.when(offered):
                slot.store(SlotField.WORKER, k.address(worker))
                filled.value += 1
                with k.when(state.equals(WakeFlag.ASLEEP)):
                    worker.store(WorkerField.WAKER_CPU, k.current_cpu())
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
                _serve(k, job, slot.load(SlotField.NUMBER))
                k.atomic_store(wake_flag, WakeFlag.IDLE)
                k.atomic_store(slot.at(SlotField.HAS_LEFT), 1)
        with k.otherwise(), k.when(k.compare_and_swap(wake_flag, WakeFlag.IDLE, WakeFlag.ASLEEP)):
            k.call(k.pool.load(PoolField.SLEEP), worker.load(WorkerField.LOCK), 1)
            _leave_the_wakers_cpu(k, worker)
    return k


def _leave_the_wakers_cpu(k: _PoolFunction, worker: Memory) -> None:
    """Linux often wakes a thread beside its waker, and takes tens of milliseconds to part them."""
    cpu, cpus = k.current_cpu(), worker.at(WorkerField.CPU_SET)

    def affinity(function: PoolField) -> Value:
        return k.call_for_int(k.pool.load(function), 0, 8 * RECORD_WORDS, cpus)

    with k.when((cpu >= 0) & cpu.equals(worker.load(WorkerField.WAKER_CPU))):
        with k.when(affinity(PoolField.GET_AFFINITY).equals(0)):  # It fails beyond 1,024 CPUs.
            allowed = cpus.load(cpu >> 6)
            for word in (allowed & ~(k.value(1) << (cpu & 63)), allowed):
                cpus.store(cpu >> 6, word)
                affinity(PoolField.SET_AFFINITY)


def functions(is_x86: bool) -> tuple[NativeFunction, NativeFunction]:
    """The caller's and the workers', for any CPU of the architecture."""
    target = BASELINES["sse" if is_x86 else "neon"]
    return caller_function(target), worker_function(target)
