"""Compares operators with onnxruntime, and prints each case that differs for no known reason."""

import argparse
import os
import sys
import time
from collections import Counter, defaultdict

from tests.harness import OUR_PROVIDERS, trials
from tests.sweep.registry import operators_named


def _counts(totals):
    return f"{totals.total()} tried: " + ", ".join(f"{n} {x}" for x, n in totals.most_common())


def main():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from tests.sweep.running import sweep  # It imports onnxruntime, which reads that variable.

    parser = argparse.ArgumentParser("python -m tests.sweep", description=__doc__)
    parser.add_argument("operators", nargs="*", help="operators or families; all by default")
    trials.add_range_options(parser, count=100)
    parser.add_argument("--provider", choices=OUR_PROVIDERS, default=OUR_PROVIDERS[0])
    parser.add_argument("--show", nargs="+", default=[], help="verdicts to print besides faults")
    parser.add_argument("--most", type=int, default=5, help="cases to print for each operator")
    parser.add_argument("--print", action="store_true", help="print the inputs and both results")
    parser.add_argument("--table", action="store_true", help="print each operator's verdicts")
    arguments = parser.parse_args()
    try:
        operators = operators_named(arguments.operators)
    except ValueError as error:
        parser.error(str(error))
    seeds = range(arguments.first, sys.maxsize, arguments.step)[: arguments.count]
    totals, deadline = defaultdict(Counter), time.monotonic() + 60 * arguments.minutes
    for operator, seed, verdict, detail in sweep(
        arguments.provider, operators, seeds, verbose=arguments.print
    ):
        totals[operator][verdict] += 1
        is_shown = verdict in (trials.FAULT, *arguments.show)
        if is_shown and totals[operator][verdict] <= arguments.most:
            print(f"{operator} seed {seed}: {verdict}: {detail}", flush=True)
        if time.monotonic() > deadline:
            break
    for operator, verdicts in totals.items():
        if arguments.table or trials.FAULT in verdicts:
            print(f"{operator}: {_counts(verdicts)}")
    overall = sum(totals.values(), Counter())
    print(_counts(overall))
    return int(trials.FAULT in overall)


if __name__ == "__main__":
    sys.exit(main())
