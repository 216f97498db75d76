"""The worker pool, on small native functions. Tests wait for events, and never compare times."""

import functools
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mortise.compiler.dtypes import I64
from mortise.providers.simd.native import jit
from mortise.providers.simd.native import pool as pools
from mortise.providers.simd.native.dispatch import MOST_TASKS, functions
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.memory import address_of
from mortise.providers.simd.native.records import (
    JUMP,
    WORKER_WORDS,
    JobAction,
    JobField,
    PoolField,
    TimeField,
    WakeFlag,
    WorkerField,
)
from mortise.providers.simd.native.target import choose_target

PATIENCE_S = 300
"""Only a hang lasts this long."""

RUNS, SLOT, STARTED, FINISHED, HELD, STALE = range(6)
"""The words of a unit: how often it ran and in which slot, its turns on the job's clock, whether
it has to wait until the test clears that word, and what it found in its scratch."""


@functools.cache
def shared_pool():
    return pools.shared_pool(list(map(jit.compiled, functions(choose_target(None).is_x86))))


@functools.cache
def probe():
    """A kernel whose parameters are the records of its units."""
    k = NativeFunction(choose_target(None))
    values, records = k.pointer_argument(I64), k.pointer_argument(I64)
    first, last, scratch = k.integer_argument(), k.integer_argument(), k.pointer_argument(I64)

    def tick():
        return k.compute("atomic_add", I64, 1, values, k.value(1)) + 1

    with k.loop(first, last) as number:
        unit = records.at(number * 6)
        unit.store(SLOT, scratch.load(1))
        unit.store(STALE, scratch.load(0))
        scratch.store(0, k.address(records))
        k.atomic_store(unit.at(STARTED), tick())
        with k.forever():
            k.leave_if(k.atomic_load(unit.at(HELD)).equals(0))
            k.pause()
        k.atomic_add(unit.at(RUNS), 1)
        k.atomic_store(unit.at(FINISHED), tick())
    return jit.load(k)


class Job:
    """Launches of `probe`, each given as (units, the most units in a task)."""

    def __init__(self, slots, *launches):
        self.pool = shared_pool()
        # One more record than there are units shows an overrun.
        self._records = [np.zeros((units + 1, 6), np.int64) for units, _ in launches]
        self.units = [records[:-1] for records in self._records]
        numbers = [n for units, most in launches for n in (units, -(-units // most))]
        self._values = np.array([0, 0, *numbers], np.int64)
        rows = [
            [probe().addresses[0], address_of(records), 2 * n + 2, 2 * n + 3]
            for n, records in enumerate(self._records)
        ]
        self._table = np.array(rows, np.int64)
        self._scratch = np.array([[0, slot] for slot in range(slots)], np.int64)
        self.record = self.pool.new_job(self._table, self._values, slots)
        self.record[JobField.SLOT_COUNT] = slots
        self.record[JobField.SCRATCH] = address_of(self._scratch)
        self.record[JobField.SCRATCH_STRIDE] = self._scratch.strides[0]

    def call(self, action):
        """Gives whether the job is complete."""
        self.pool.run(address_of(self.record), action)
        return bool(self.record[JobField.COMPLETE])

    def run(self, action=JobAction.START):
        while not self.call(action):
            action = JobAction.RESUME
        return self

    def check(self, runs=1):
        for records in self._records:
            assert_array_equal(records[:, RUNS], [runs] * (len(records) - 1) + [0])
        filled = [units for units in self.units if len(units)]
        for earlier, later in pairwise(filled):
            assert earlier[:, FINISHED].max() < later[:, STARTED].min()


def forked(test):
    """Runs a test in a child, which begins without workers and can be ended if it hangs."""

    @functools.wraps(test)
    def parent(**arguments):
        if not hasattr(os, "fork"):  # A new pool has no workers either.
            shared_pool.cache_clear()
            with mock.patch.dict(pools._pools, clear=True):
                return test(**arguments)
        shared_pool(), probe()
        child = multiprocessing.get_context("fork").Process(target=test, kwargs=arguments)
        child.start()
        child.join(PATIENCE_S)
        child.kill()
        child.join()
        assert child.exitcode == 0
        return None

    return parent


def wait_until(condition):
    while not condition():
        time.sleep(0.001)


def in_background(function, *arguments):
    return ThreadPoolExecutor(1).submit(function, *arguments)


def wake_flags():
    pool = shared_pool()
    first = PoolField.FIRST_WORKER + WorkerField.WAKE_FLAG
    return pool._record[first::WORKER_WORDS][: pool.workers].tolist()


def assert_all_slots_take_part(slots):
    """Every unit is held until all have begun, which takes a thread for each."""
    job = Job(slots, (slots, 1))
    (units,) = job.units
    units[:, HELD] = 1
    running = in_background(job.run)
    wait_until(units[:, STARTED].all)
    units[:, HELD] = 0
    running.result().check()
    assert_array_equal(units[:, SLOT], range(slots))


def start_with_a_worker_held(*later):
    """Gives a job whose caller has come back to Python, while a worker is inside unit 1."""
    shared_pool().grow(1)
    job = Job(2, (2, 1), *later)
    units = job.units[0]
    units[:, HELD] = 1
    starting = in_background(job.call, JobAction.START)
    wait_until(units[:, STARTED].all)
    units[0, HELD] = 0
    assert not starting.result()
    return job


@pytest.mark.parametrize(("slots", "workers"), [(1, 0), (1, 2), (2, 1), (3, 1), (4, 3), (8, 9)])
@forked
def test_every_unit_runs_exactly_once(slots, workers):
    shared_pool().grow(workers)
    for launch in product([0, 1, 2, 3, 7, 8, 9, 64, 1000, 4099], [1, 2, 3, 16, 5000]):
        Job(slots, launch).run().check()


@pytest.mark.parametrize("slots", [1, 2])
@forked
def test_a_launch_can_have_the_most_tasks(slots):
    shared_pool().grow(1)
    Job(slots, (MOST_TASKS, 1), (3, 1)).run().check()


@forked
def test_launches_run_in_order_each_time_that_a_job_is_started():
    shared_pool().grow(3)
    job = Job(4, *[(500, 1), (1, 1), (0, 1), (3, 1), (90, 7), (9, 9)] * 5)
    for runs in range(1, 101):
        job.run().check(runs)


@forked
def test_a_job_without_launches_completes():
    shared_pool().grow(1)
    assert Job(2).call(JobAction.START)


@forked
def test_a_lone_task_stays_with_the_caller():
    shared_pool().grow(3)
    job = Job(4, *[(64, 1), (5, 5)] * 50).run()
    assert not np.array(job.units[1::2])[..., SLOT].any()


@forked
def test_scratch_is_marked_as_empty_for_each_launch():
    for units in Job(1, (3, 3), (3, 3)).run().units:
        assert_array_equal(units[:, STALE], [-1, address_of(units), address_of(units)])


@forked
def test_the_caller_steals_the_shares_of_absent_workers_from_the_back():
    (units,) = Job(3, (9, 1)).run().units
    assert_array_equal(units[:, STARTED].argsort(), [0, 1, 2, 5, 4, 3, 8, 7, 6])


@forked
def test_units_that_do_not_divide_are_spread_over_the_tasks():
    (units,) = Job(2, (10, 3)).run().units  # Each share has a task of 2 units and one of 3.
    assert_array_equal(units[:, STARTED].argsort(), [0, 1, 2, 3, 4, 7, 8, 9, 5, 6])


@forked
def test_a_worker_steals_from_a_caller_that_is_held_up():
    shared_pool().grow(1)
    job = Job(2, (8, 1))
    (units,) = job.units
    units[[0, 4], HELD] = 1
    running = in_background(job.run)
    wait_until(lambda: units[[0, 4], STARTED].all())
    units[4, HELD] = 0
    wait_until(units[1:, FINISHED].all)
    units[0, HELD] = 0
    running.result().check()
    assert_array_equal(units[:, SLOT], [0, 1, 1, 1, 1, 1, 1, 1])
    assert_array_equal(units[:, FINISHED].argsort(), [4, 5, 6, 7, 3, 2, 1, 0])


@forked
def test_idle_workers_fall_asleep_and_the_next_job_wakes_them():
    shared_pool().grow(2)
    for _ in range(3):
        wait_until(lambda: wake_flags() == [WakeFlag.ASLEEP] * 2)
        assert_all_slots_take_part(3)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="the system has no affinities")
@pytest.mark.parametrize("most_cpus", [1, 2])
@forked
def test_waking_leaves_a_worker_the_cpus_that_it_had(most_cpus):
    cpus = set(sorted(os.sched_getaffinity(0))[:most_cpus])
    os.sched_setaffinity(0, cpus)
    shared_pool().grow(1)
    (worker,) = (x for x in threading.enumerate() if x.name.startswith("mortise-worker"))
    for _ in range(20):
        wait_until(lambda: wake_flags() == [WakeFlag.ASLEEP])
        assert_all_slots_take_part(2)
        assert os.sched_getaffinity(worker.native_id) == cpus


@forked
def test_workers_stay_usable_after_jobs_that_ended_before_they_woke():
    shared_pool().grow(2)
    job = Job(3, (3, 1))
    for runs in range(1, 51):
        wait_until(lambda: wake_flags() == [WakeFlag.ASLEEP] * 2)
        job.run().check(runs)
    assert_all_slots_take_part(3)


@forked
def test_the_pool_grows_to_the_largest_request():
    pool, earlier = shared_pool(), set(threading.enumerate())
    for request, expected in [(1, 1), (0, 1), (3, 3), (2, 3)]:
        for growing in [in_background(pool.grow, request) for _ in range(4)]:
            growing.result()
        new = set(threading.enumerate()) - earlier
        names = [thread.name for thread in new if thread.name.startswith("mortise-worker")]
        assert pool.workers == len(names) == len(set(names)) == expected
        assert_all_slots_take_part(expected + 1)


@forked
def test_concurrent_callers_share_the_workers_while_the_pool_grows():
    def keep_running(number):
        job = Job(4, (200 + number, 3), (1, 1), (17, 1))
        for runs in range(1, 101):
            shared_pool().grow(runs // 30)
            job.run().check(runs)

    for running in [in_background(keep_running, number) for number in range(4)]:
        running.result()


@forked
def test_a_job_does_not_wait_for_a_worker_that_another_job_has():
    held = start_with_a_worker_held()
    other = Job(2, (10, 1)).run()
    other.check()
    assert not other.units[0][:, SLOT].any()
    held.units[0][:, HELD] = 0
    held.run(JobAction.RESUME).check()


@forked
def test_a_long_job_returns_to_python_and_resumes_where_it_was():
    job = start_with_a_worker_held((20, 3))
    assert not job.call(JobAction.RESUME)
    assert not job.units[1][:, STARTED].any()
    job.units[0][:, HELD] = 0
    job.run(JobAction.RESUME).check()


@forked
def test_a_launch_that_is_resumed_counts_as_one_visit():
    shared_pool().grow(1)
    job, times = Job(2, (2, 1), (4, 1)), np.zeros((2, len(TimeField)), np.int64)
    job.record[JobField.TIMES] = address_of(times)
    job.units[0][:, HELD] = 1
    starting = in_background(job.call, JobAction.START)
    wait_until(job.units[0][:, STARTED].all)
    job.units[0][0, HELD] = 0
    assert not starting.result()
    between = time.perf_counter_ns()
    job.units[0][1, HELD] = 0
    job.run(JobAction.RESUME)
    starts, totals, visits = times.T
    assert starts[0] < between < starts[0] + totals[0] <= starts[1]
    assert_array_equal(visits, 1)


@forked
def test_a_launch_may_skip_others():
    shared_pool().grow(1)
    job = Job(2, (1, 1), (9, 1), (9, 1), (9, 1))
    job._values[JUMP] = 2
    job.run()
    assert [units[:, RUNS].sum() for units in job.units] == [1, 0, 0, 9]


@forked
def test_abandoning_waits_for_the_running_task_and_skips_the_rest():
    job = start_with_a_worker_held((20, 3))
    abandoning = in_background(job.call, JobAction.ABANDON)
    wait_until(lambda: job.record[JobField.IS_OVER])
    assert not job.record[JobField.COMPLETE]
    job.units[0][1, HELD] = 0
    assert abandoning.result()
    assert_array_equal(job.units[0][:, RUNS], 1)
    assert not job.units[1][:, STARTED].any()
    job.units[0][:, RUNS] = 0
    job.run().check()
    assert_all_slots_take_part(2)


@forked
def test_abandoning_a_job_that_is_not_running_does_nothing():
    shared_pool().grow(1)
    job = Job(2, (5, 1))
    assert job.call(JobAction.ABANDON)
    assert job.run().call(JobAction.ABANDON)
    job.check()


@pytest.mark.posix
@forked
def test_a_child_that_is_forked_during_a_job_starts_workers_of_its_own():
    @forked
    def child():
        assert shared_pool().workers == 0
        Job(2, (10, 1)).run().check()
        shared_pool().grow(2)
        assert_all_slots_take_part(3)

    job = start_with_a_worker_held()
    child()
    job.units[0][:, HELD] = 0
    job.run(JobAction.RESUME).check()
