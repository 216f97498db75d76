"""The records that Python shares with the native scheduler in `dispatch`, and with kernels.

They are arrays of int64, and the `...Field` enumerations name their words.
"""

from enum import IntEnum

RECORD_WORDS = 16
"""Records are two cache lines apart against false sharing, since lines are fetched in pairs."""

ERROR_FLAG = 0
"""The place among a job's values where a failed check leaves its number."""

JUMP = 1
"""The place among a job's values where a lone task may leave how many launches to skip. A negative
number goes back."""

FIRST_FAILURE = 2
"""The place of the first check that failed. Its value and its bound follow."""

FIRST_OPERAND = 5
"""The place of the first input's address."""


class PoolField(IntEnum):
    """The C functions that the pool calls, the number of its workers, and a record for each."""

    CLOCK, CLOCK_ID, CLOCK_SCALE, YIELD, CURRENT_CPU, GET_AFFINITY, SET_AFFINITY = range(7)
    """The system's `Waiting`."""
    SLEEP, WAKE, WORKER_COUNT = range(7, 10)
    FIRST_WORKER = RECORD_WORDS


class WorkerField(IntEnum):
    WAKE_FLAG, LOCK, TIMESPEC = range(3)
    WAKER_CPU = 4
    """The CPU of the thread that woke it last."""
    CPU_SET = RECORD_WORDS


WORKER_WORDS = 2 * RECORD_WORDS


class WakeFlag(IntEnum):
    """Any greater value is the address of a slot that a caller has offered to the worker."""

    IDLE, ASLEEP, BUSY = range(3)


class JobField(IntEnum):
    POOL, LAUNCHES, LAUNCH_COUNT, VALUES, SLOT_COUNT, SCRATCH, SCRATCH_STRIDE, IS_OVER = range(8)
    TIMES = 8
    """If not 0, the address of zeros that receive a row of `TimeField` for each launch."""
    COMPLETE, LAUNCH, IS_BEGUN, BEGAN, OWED_TASKS, TIMESPEC = range(16, 22)
    """Only the caller uses these, which let it resume in the middle of a launch."""
    FIRST_SLOT = 2 * RECORD_WORDS


class TimeField(IntEnum):
    FIRST_START, TOTAL, VISITS = range(3)


class SlotField(IntEnum):
    """QUEUE holds a launch's number, the first task that is left, and the end of the share."""

    QUEUE, JOB, NUMBER, WORKER, HAS_LEFT = range(5)
    FINISHED_TASKS = RECORD_WORDS // 2
    """By its worker, in the whole job. It has a cache line of its own."""


class LaunchField(IntEnum):
    """UNITS and TASKS are the places of those among the job's values."""

    FUNCTION, PARAMETERS, UNITS, TASKS = range(4)


class JobAction(IntEnum):
    START, RESUME, ABANDON = range(3)
