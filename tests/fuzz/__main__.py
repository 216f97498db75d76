"""Runs seeded mutants of small models, and prints those that are not handled as they should be."""

import argparse
import random
import sys

import onnxruntime

from tests.fuzz import judging
from tests.fuzz.mutations import mutate
from tests.fuzz.seeds import seed_cases
from tests.harness import OUR_PROVIDERS, trials

_SECONDS = 20


def mutant(cases, number):
    return mutate(cases[number // judging.RELATIVES % len(cases)], random.Random(number))


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    trials.add_range_options(parser, count=50_000)
    parser.add_argument("--provider", choices=OUR_PROVIDERS, default=OUR_PROVIDERS[0])
    parser.add_argument("--show", nargs="+", default=[], help="verdicts to print besides faults")
    arguments, cases = parser.parse_args(), seed_cases()
    onnxruntime.set_default_logger_severity(4)

    def trial(number, if_killed):
        case = mutant(cases, number)
        return judging.trial(arguments.provider, case, if_killed, at_end=number % 3 > 0)

    return trials.report(trial, arguments, _SECONDS, [trials.FAULT, *arguments.show])


if __name__ == "__main__":
    sys.exit(main())
