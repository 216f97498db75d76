"""Keeps a session's rules, and if asked to, measures better ones for the sizes that runs bring."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mortise.compiler.compilation import current
from mortise.compiler.errors import DeviceFault
from mortise.compiler.process import compiling
from mortise.compiler.sizes.evaluation import evaluator
from mortise.providers.compiled.program import Program, StageGraph
from mortise.providers.opencl.kernels.configs import Config
from mortise.providers.opencl.planning.plan import TunableOp
from mortise.providers.opencl.planning.weights import Uploads
from mortise.providers.opencl.refusals import KernelRefused, Refusals
from mortise.providers.opencl.tuning.candidates import candidates
from mortise.providers.opencl.tuning.files import MODES, TuningFile, TuningResult
from mortise.providers.opencl.tuning.heuristics import default_rules
from mortise.providers.opencl.tuning.rules import OPERATIONS, Range, Rule
from mortise.providers.opencl.tuning.trials import Trials, WrongResult
from mortise.providers.run_state import raise_if_cancelled
from mortise.providers.tensors import Tensor

_WORTH_SWITCHING = 1.03
"""A smaller gain over the heuristics may be noise."""


class Tuner:
    def __init__(
        self,
        uploads: Uploads,
        mode: str,
        tuning_file: Path | None,
        own: Sequence[Rule],
        refusals: Refusals,
    ) -> None:
        """`own` has the rules of the caller's heuristics file."""
        self.mode, self._refusals = mode, refusals
        self._uploads, self._device = uploads, uploads.context.info
        self._heuristics = [*own, *default_rules(self._device)]
        self._results: list[TuningResult] = []
        self._file = None
        if tuning_file is not None:
            self._file = TuningFile(tuning_file, self._device, uploads.precision)
            if mode == "off" or tuning_file.exists():
                self._results = self._file.read()

    @property
    def rules(self) -> list[Rule]:
        return [*(result.rule for result in self._results), *self._heuristics]

    def rules_for(self, op: TunableOp) -> list[Rule]:
        return self._refusals.rules_for(op, self.rules)

    def tune(self, ops: Sequence[TunableOp], graph: StageGraph, symbols: Sequence[int]) -> None:
        """Measure each problem that has no result yet from a search as thorough as ours."""
        tunable = [op for op in ops if op.operation in OPERATIONS]
        problems = evaluator(graph.symbols, [list(s.problem.values()) for s in tunable])(*symbols)
        pending: dict[object, tuple[TunableOp, dict[str, int]]] = {}
        for op, values in zip(tunable, problems, strict=True):
            problem = dict(zip(op.problem, values, strict=True))
            if not self._is_tuned(op.operation, problem):
                pending.setdefault((op.operation, values), (op, problem))
        for number, (op, problem) in enumerate(pending.values(), 1):
            sizes = " ".join(f"{name}={size}" for name, size in problem.items())
            _show(f"tuning {number}/{len(pending)}: {op.operation} {sizes}: ")
            _show(self._tune_op(op, problem, Trials(op, graph, symbols, self._uploads)) + "\n")

    def _is_tuned(self, operation: str, problem: Mapping[str, int]) -> bool:
        rules = [rule for rule, mode in self._results if mode in MODES[MODES.index(self.mode) :]]
        return any(rule.operation == operation and rule.covers(problem) for rule in rules)

    def _tune_op(self, op: TunableOp, problem: Mapping[str, int], trials: Trials) -> str:
        usual = self._refusals.rules_for(op, self._heuristics, problem)[0].use
        if any(launch.looks_up for launch in op.launches(usual)):
            return "skipped, because its indices come from data"
        try:
            before = trials.time(usual)
        except KernelRefused as refusal:
            if not self._refusals.note(refusal):
                raise
            return self._tune_op(op, problem, trials)
        times: dict[Config, float] = {usual: before / _WORTH_SWITCHING}
        refused = wrong = 0
        for config in candidates(self.mode, op.operation, problem, self._device):
            raise_if_cancelled()
            if self._refusals.why_barred(op.operation, config):
                continue
            try:
                times[config] = times.get(config) or trials.time(config)
            except DeviceFault:
                refused += 1
            except WrongResult:
                wrong += 1
        best = min(times, key=times.__getitem__)
        when = {
            name: (size, size) if isinstance(op.problem[name], int) else _bucket(size)
            for name, size in problem.items()
        }
        result = TuningResult(Rule(op.operation, best, when), self.mode)
        self._results = [result, *self._results]
        if self._file is not None:
            self._file.add(result)
        after = before if best == usual else times[best]
        notes = f", {refused} refused" * bool(refused) + f", {wrong} wrong" * bool(wrong)
        return f"from {before / 1e3:.1f} to {after / 1e3:.1f} us, best of {len(times)} tried{notes}"


def _bucket(size: int) -> Range:
    """A size that changes from run to run shares its result with those up to a power of two."""
    top = 1 << (size - 1).bit_length()
    return top // 2 + 1, top


def _show(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)


class TuningProgram:
    """Tunes before each run with new sizes, and builds the stage again if that changed a choice."""

    def __init__(
        self,
        tuner: Tuner,
        ops: Sequence[TunableOp],
        graph: StageGraph,
        build: Callable[[StageGraph], Program],
    ) -> None:
        self._tuner, self._ops, self._graph, self._build = tuner, ops, graph, build
        self._symbols: tuple[int, ...] | None = None
        # Building records guards, so the first build has to be part of the stage's compilation.
        self._compilation = current()
        self._built = list(map(tuner.rules_for, ops)), build(graph)

    def run(
        self, symbols: tuple[int, ...], inputs: Sequence[Any], targets: Sequence[Tensor | None]
    ) -> list[Any]:
        with compiling, self._compilation.active():
            if symbols != self._symbols:
                self._tuner.tune(self._ops, self._graph, symbols)
                rules = list(map(self._tuner.rules_for, self._ops))
                if rules != self._built[0]:
                    dump = self._graph.dump.new_subfolder("tuned")
                    self._built = rules, self._build(replace(self._graph, dump=dump))
                self._symbols = symbols
            program = self._built[1]
        return program.run(symbols, inputs, targets)
