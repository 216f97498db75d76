"""Runs seeded random graphs, and prints those whose results differ from NumPy's."""

import argparse
import sys
from functools import partial

from onnx import printer

from tests.differential.chains import random_chain
from tests.differential.comparison import compare, random_graph
from tests.harness import trials
from tests.harness.setups import SETUPS

_SECONDS = 120


def main():
    parser = argparse.ArgumentParser("python -m tests.differential", description=__doc__)
    trials.add_range_options(parser, count=2000)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--print", action="store_true", help="only print the first seed's graph")
    parser.add_argument("--chains", action="store_true", help="deep chains of views, on images")
    arguments = parser.parse_args()
    if arguments.print and arguments.chains:
        print(printer.to_text(random_chain(arguments.first).model().graph))
        return 0
    if arguments.print:
        g, outputs = random_graph(arguments.first)
        print(*map(printer.to_text, g.nodes), sep="")
        print("outputs:", *(x.name for x in outputs))
        for value in dict.fromkeys([*g.inputs, *g.constants, *g.values]):
            kind = "constant" if value in g.constants else ""
            print(
                value.name, kind, *(x.tolist() if 0 < x.size < 9 else x.shape for x in value.arrays)
            )
        return 0

    def trial(seed, if_killed):
        check = random_chain(seed).check if arguments.chains else partial(compare, seed)
        for name in arguments.setups:
            if_killed(trials.FAULT, name)
            check(SETUPS[name])
        return "right", ""

    return trials.report(trial, arguments, _SECONDS)


if __name__ == "__main__":
    sys.exit(main())
