"""Runs numbered trials in a process that may crash or hang, under caps on memory and time."""

import faulthandler
import multiprocessing
import resource
import signal
import sys
import time
import traceback
from collections import Counter

MOST_BYTES = 6 << 30
"""Of address space. Arenas and PoCL reserve far more than they touch."""
_TRIALS_PER_PROCESS = 2000
_WAITS_PER_SECOND_OF_WORK = 20
"""A trial that sleeps this much longer than it may compute is stuck, not just on a busy machine."""

FAULT = "fault"


def _work(trial, numbers, seconds, pipe):
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    for number in numbers:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Unhandled, so it ends native code too.
        signal.alarm(seconds * _WAITS_PER_SECOND_OF_WORK)
        try:
            outcome = trial(number, lambda *outcome: pipe.send((False, outcome)))
        except Exception:
            outcome = FAULT, traceback.format_exc(limit=-3)
        pipe.send((True, outcome))


def outcomes(trial, numbers, seconds):
    """Each number, with the `(verdict, detail)` that `trial(number, if_killed)` returns.

    A trial that ends its process is a fault, unless it has called `if_killed(verdict, detail)`.
    """
    context = multiprocessing.get_context("fork")
    while numbers:
        ours, theirs = context.Pipe(duplex=False)
        share = numbers[:_TRIALS_PER_PROCESS]
        worker = context.Process(target=_work, args=(trial, share, seconds, theirs), daemon=True)
        worker.start()
        theirs.close()
        try:
            for number in share:
                numbers, outcome, is_final = numbers[1:], (FAULT, ""), False
                while not is_final:
                    is_final, outcome = ours.recv()
                yield number, *outcome
        except EOFError:
            worker.join()
            timed_out = -worker.exitcode in (signal.SIGPROF, signal.SIGALRM)
            end = "ran out of time" if timed_out else f"ended with status {worker.exitcode}"
            yield number, outcome[0], f"{outcome[1]} (the process {end})"
        finally:
            worker.kill()
            worker.join()


def add_range_options(parser, count):
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=count, help="how many seeds to try")
    parser.add_argument("--step", type=int, default=1, help="from one seed to the next")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="stop after this long")


def report(trial, arguments, seconds, shown=(FAULT,)):
    """Print the trials whose verdicts are `shown`, then the totals. Gives the exit status."""
    totals, deadline = Counter(), time.monotonic() + 60 * arguments.minutes
    numbers = range(arguments.first, sys.maxsize, arguments.step)[: arguments.count]
    for number, verdict, detail in outcomes(trial, numbers, seconds):
        totals[verdict] += 1
        if verdict in shown:
            print(f"seed {number}: {verdict}: {detail}", flush=True)
        if time.monotonic() > deadline:
            break
    print(f"{totals.total()} tried:", ", ".join(f"{n} {name}" for name, n in totals.most_common()))
    return int(FAULT in totals)
