"""Finds the main loop in a GPU's assembly, and counts its multiply-adds."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_MOST = 2 / 3
"""The main loop is the innermost that has this part of all multiply-adds in loops. Neither of
attention's two products has, so its main loop is the one around both, with the softmax."""


class Syntax(NamedTuple):
    """Regular expressions for lines. The group of `label` and of `jump` is the label's name."""

    instruction: str
    label: str
    jump: str
    multiply_add: str


class MainLoop(NamedTuple):
    instructions: int
    multiply_adds: int

    @property
    def share(self) -> float:
        return self.multiply_adds / self.instructions


def main_loop(assembly: str, syntax: Syntax) -> MainLoop:
    """Each instruction counts once, also in a branch or inner loop. Without a loop, all count."""
    instructions: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in assembly.splitlines():
        if label := re.match(syntax.label, line):
            labels[label[1]] = len(instructions)
        elif re.match(syntax.instruction, line):
            instructions.append(line)
            if (jump := re.search(syntax.jump, line)) and jump[1] in labels:
                loops.append(range(labels[jump[1]], len(instructions)))
    found = {n for n, line in enumerate(instructions) if re.search(syntax.multiply_add, line)}
    repeated = {n for loop in loops for n in found.intersection(loop)}
    enough = [x for x in _whole(loops) if len(repeated.intersection(x)) > _MOST * len(repeated)]
    loop = min(enough, key=len, default=range(len(instructions)))
    return MainLoop(len(loop), len(found.intersection(loop)))


def _whole(loops: Sequence[range]) -> list[range]:
    """Jumps whose ranges cross belong to one loop, whose blocks the compiler has reordered."""
    whole: list[range] = []
    for loop in sorted(loops, key=lambda x: x.stop):
        start = loop.start
        while crossed := [x for x in whole if x.start < start < x.stop]:
            whole = [x for x in whole if x not in crossed]
            start = min(x.start for x in crossed)
        whole.append(range(start, loop.stop))
    return whole
