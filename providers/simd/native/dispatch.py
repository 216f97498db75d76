"""The native side of the worker pool: how threads walk a job's launch table together.

A job has one *seat* for each thread that may take part; the caller sits in seat 0. Every thread
walks all launches by itself, so there is no leader to wait for:

    for each launch:
        wait until the job's count of finished tasks covers all earlier launches
        take tasks from the front of this seat's share, then from the backs of the others'
        add the number taken to the count

The same share goes to the same thread launch after launch, which keeps its rows in its cache.
Stealing covers for a thread that is late, slow or never came. Records are arrays of int64.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from mortise.compiler.dtypes import I64
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.target import Target

LINE = 16
"""Words that different threads write stand this far apart: cache lines are fetched in pairs."""

_RETURN_AFTER_NS = 50_000_000
"""Python handles signals only between native calls."""
_SPIN_NS = 1_000_000
"""How long an idle worker stays awake. Waking one takes some 50 microseconds."""
_SPINS_BETWEEN_YIELDS = 256
_TICKET_BITS = 20
MOST_TASKS = (1 << _TICKET_BITS) - 1


class Pool(IntEnum):
    """The C functions that the pool calls, and its workers."""

    CLOCK, CLOCK_ID, YIELD, SLEEP, WAKE, WORKERS = range(6)
    FIRST_MAILBOX = LINE


class Mailbox(IntEnum):
    STATE, LOCK, TIME = 0, 1, 2


class State(IntEnum):
    """Any other state is the address of a seat that the worker has been offered."""

    IDLE, ASLEEP, BUSY = range(3)


class Job(IntEnum):
    POOL, LAUNCHES, LAUNCH_COUNT, VALUES, SEATS, SCRATCH, SCRATCH_STRIDE, CANCELLED = range(8)
    STARTS = 8
    """If not 0, the address of zeros that receive when each launch began, and the last ended."""
    FINISHED_TASKS = LINE
    COMPLETE, TIME = 2 * LINE, 2 * LINE + 1
    FIRST_SEAT = 3 * LINE


class Seat(IntEnum):
    TICKET, JOB, NUMBER, MAILBOX, LEFT = range(5)


class LaunchField(IntEnum):
    """UNITS, GRAIN and TASKS say where in the job's values those numbers stand."""

    FUNCTION, PARAMETERS, UNITS, GRAIN, TASKS, WORDS = range(6)


class Action(IntEnum):
    START, RESUME, ABANDON = range(3)


class _Thread(NativeFunction):
    pool: Memory

    def now(self, timespec: Memory) -> Value:
        self.call(self.pool.load(Pool.CLOCK), self.pool.load(Pool.CLOCK_ID), timespec)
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
                self.call(self.pool.load(Pool.YIELD))

    def walk(self, job: Memory, seat: Int, deadline: Value | None) -> Value:
        """Take part in every launch. True if that ended early: cancelled, or out of time."""
        values = self.memory(job.load(Job.VALUES))
        seats = job.load(Job.SEATS)
        scratch = job.load(Job.SCRATCH) + job.load(Job.SCRATCH_STRIDE) * seat
        finished = job.at(Job.FINISHED_TASKS)
        earlier, stop = self.variable(0), self.variable(0)

        def check_stop() -> None:
            stop.value = self.atomic_load(job.at(Job.CANCELLED))
            if deadline is not None:
                stop.value |= (self.now(job.at(Job.TIME)) > deadline).cast(I64)

        def wait_for_earlier_tasks() -> None:
            with self.spinning():
                self.leave_if(self.atomic_load(finished) >= earlier.value)
                check_stop()
                self.leave_if(stop.value > 0)

        def note_time(number: Value) -> None:
            starts = job.load(Job.STARTS)
            with self.when((starts > 0) & stop.value.equals(0)):
                with self.when(self.memory(starts).load(number).equals(0)):  # Else it is resumed.
                    self.memory(starts).store(number, self.now(job.at(Job.TIME)))

        with self.loop(0, job.load(Job.LAUNCH_COUNT)) as number:
            launch = self.memory(job.load(Job.LAUNCHES)).at(number * LaunchField.WORDS)
            units, grain, tasks = (
                values.load(launch.load(field))
                for field in (LaunchField.UNITS, LaunchField.GRAIN, LaunchField.TASKS)
            )
            # A lone task is the caller's: it would only drag its data to another core.
            with self.when((tasks > 1) | self.value(seat).equals(0)):
                wait_for_earlier_tasks()
                if deadline is not None:
                    note_time(number)
                self.memory(scratch).store(0, -1)  # What scratch holds is another launch's.
                taken = self.variable(0)
                with self.loop(0, seats) as distance:
                    owner = (distance + seat) % seats
                    with self.forever():
                        self.leave_if(stop.value > 0)
                        task = self._take(job, owner, distance.equals(0), number + 1, tasks)
                        self.leave_if(task < 0)
                        first = task * grain
                        parameters = launch.load(LaunchField.PARAMETERS)
                        last = (first + grain).minimum(units)
                        function = launch.load(LaunchField.FUNCTION)
                        self.call(function, values, parameters, first, last, scratch)
                        taken.value += 1
                        check_stop()
                with self.when(taken.value > 0):
                    self.atomic_add(finished, taken.value)
            earlier.value += tasks
            self.leave_if(stop.value > 0)
        if deadline is not None:
            with self.when(stop.value.equals(0)):
                wait_for_earlier_tasks()
                note_time(job.load(Job.LAUNCH_COUNT))
        return stop.value > 0

    def _take(self, job: Memory, owner: Value, own: Value, epoch: Value, tasks: Value) -> Value:
        """A task from a seat's share, or -1.

        A ticket holds a launch's number and how many tasks are gone from each end of the share.
        One with an older number counts as full, so nobody has to reset it.
        """
        seats = job.load(Job.SEATS)
        first, end = (((tasks * n + seats - 1) // seats) for n in (owner, owner + 1))
        word = job.at(owner * LINE + (Job.FIRST_SEAT + Seat.TICKET))
        task = self.variable(-1)
        with self.forever():
            self.leave_if(first.equals(end))
            seen = self.atomic_load(word)
            ticket = seen.maximum(epoch << 2 * _TICKET_BITS)
            front, back = (ticket >> _TICKET_BITS) & MOST_TASKS, ticket & MOST_TASKS
            self.leave_if(((seen >> 2 * _TICKET_BITS) > epoch) | (first + front + back >= end))
            step = own.cast(I64) * MOST_TASKS + 1
            with self.when(self.compare_and_swap(word, seen, ticket + step)):
                task.value = where(own, first + front, end - 1 - back)
            self.leave_if(task.value >= 0)
        return task.value


def caller_function(target: Target) -> NativeFunction:
    """`(job, action)`. Call it again, to resume or abandon, until the job says it is complete."""
    k = _Thread(target)
    job, action = k.pointer_argument(I64), k.integer_argument()
    k.pool = k.memory(job.load(Job.POOL))
    with k.when(action.equals(Action.START)):
        _start(k, job)
    unfinished = k.variable(k.value(0) > 0)
    with k.when(action.equals(Action.ABANDON)):
        k.atomic_store(job.at(Job.CANCELLED), 1)
    with k.otherwise():
        unfinished.value = k.walk(job, 0, k.now(job.at(Job.TIME)) + _RETURN_AFTER_NS)
    with k.when(~unfinished.value & job.load(Job.COMPLETE).equals(0)):
        _dismiss_workers(k, job)
        job.store(Job.COMPLETE, 1)
    return k


def _start(k: _Thread, job: Memory) -> None:
    seats = job.load(Job.SEATS)
    for field in (Job.CANCELLED, Job.FINISHED_TASKS, Job.COMPLETE):
        job.store(field, 0)
    with k.loop(0, seats) as number:
        seat = job.at(number * LINE + Job.FIRST_SEAT)
        values: list[Int] = [0, k.address(job), number, 0, 0]
        for column, value in zip(Seat, values, strict=True):
            seat.store(column, value)
    filled = k.variable(1)
    with k.loop(0, k.atomic_load(k.pool.at(Pool.WORKERS))) as worker:
        k.leave_if(filled.value >= seats)
        mailbox = k.pool.at(worker * LINE + Pool.FIRST_MAILBOX)
        seat = job.at(filled.value * LINE + Job.FIRST_SEAT)
        with k.forever():  # Tries again if the worker falls asleep just now.
            state = k.atomic_load(mailbox)
            k.leave_if(state > State.ASLEEP)
            offered = k.compare_and_swap(mailbox, state, k.address(seat))
            with k.when(offered):
                seat.store(Seat.MAILBOX, k.address(mailbox))
                filled.value += 1
                with k.when(state.equals(State.ASLEEP)):
                    k.call(k.pool.load(Pool.WAKE), mailbox.load(Mailbox.LOCK))
            k.leave_if(offered)


def _dismiss_workers(k: _Thread, job: Memory) -> None:
    with k.loop(1, job.load(Job.SEATS)) as number:
        seat = job.at(number * LINE + Job.FIRST_SEAT)
        mailbox = seat.load(Seat.MAILBOX)
        k.leave_if(mailbox.equals(0))
        # An offer not yet accepted is withdrawn, so a short job never waits for a worker to wake.
        withdrawn = k.compare_and_swap(k.memory(mailbox), k.address(seat), State.IDLE)
        with k.when(~withdrawn), k.spinning():
            k.leave_if(k.atomic_load(seat.at(Seat.LEFT)) > 0)


def worker_function(target: Target) -> NativeFunction:
    """`(pool, mailbox)`. It never returns."""
    k = _Thread(target)
    k.pool, mailbox = k.pointer_argument(I64), k.pointer_argument(I64)
    with k.forever():
        bedtime = k.now(mailbox.at(Mailbox.TIME)) + _SPIN_NS
        with k.spinning():
            k.leave_if(k.atomic_load(mailbox) > State.BUSY)
            k.leave_if(k.now(mailbox.at(Mailbox.TIME)) > bedtime)
        offer = k.atomic_load(mailbox)
        with k.when(offer > State.BUSY), k.when(k.compare_and_swap(mailbox, offer, State.BUSY)):
            seat = k.memory(offer)
            k.walk(k.memory(seat.load(Seat.JOB)), seat.load(Seat.NUMBER), None)
            k.atomic_store(mailbox, State.IDLE)
            k.atomic_store(seat.at(Seat.LEFT), 1)
        with k.otherwise(), k.when(k.compare_and_swap(mailbox, State.IDLE, State.ASLEEP)):
            k.call(k.pool.load(Pool.SLEEP), mailbox.load(Mailbox.LOCK), 1)
    return k
