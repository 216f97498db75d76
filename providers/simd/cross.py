"""Compiles a session for a CPU that is not at hand.

A stage's sizes may depend on what earlier stages have computed, so compiling takes a run. A session
for this CPU records each program's results, and the other session is given those in its turn.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mortise.compiler.errors import Fail
from mortise.providers.compiled.program import Program, StageGraph
from mortise.providers.contract import Provider
from mortise.providers.simd.image import ProgramImage
from mortise.providers.simd.native.target import NAMED_TARGETS, Target
from mortise.providers.simd.program import SimdProgram
from mortise.providers.simd.provider import SimdProvider


class Result(NamedTuple):
    names: Sequence[str]
    outcome: list[Any] | Exception


def _options_of(provider: Provider) -> dict[str, Any]:
    return {name: value for name, value in provider.options.items() if value is not None}


class RecordingProvider(SimdProvider):
    def __init__(self, like: Provider, results: list[Result]) -> None:
        super().__init__(_options_of(like), like.settings)
        self.results = results

    def build(self, graph: StageGraph) -> Program:
        return _RecordedProgram(self.image_of(graph), self)


class _RecordedProgram(SimdProgram):
    _host: RecordingProvider

    def run(self, *arguments: Any, **keywords: Any) -> list[Any]:
        names, results = self.image.output_names, self._host.results
        try:
            outputs = super().run(*arguments, **keywords)
        except Exception as error:
            results.append(Result(names, error))
            raise
        results.append(Result(names, list(outputs)))
        return outputs


class CrossProvider(SimdProvider):
    def __init__(self, like: Provider, target: str, results: Sequence[Result]) -> None:
        self._target_name = target
        super().__init__(_options_of(like), like.settings)
        self.options["isa"] = target  # Sessions with equal options would share their weights.
        self.results: Iterator[Result] = iter(results)

    def _chosen_target(self) -> Target:
        return NAMED_TARGETS[self._target_name]

    def build(self, graph: StageGraph) -> Program:
        return _ReplayedProgram(self.image_of(graph), self)


class _ReplayedProgram:
    def __init__(self, image: ProgramImage, host: CrossProvider) -> None:
        self._image, self._host = image, host

    def __reduce__(self) -> tuple[Any, ...]:
        return SimdProgram, (self._image, self._host)

    def run(self, *arguments: Any, **keywords: Any) -> list[Any]:
        result = next(self._host.results, None)
        if result is None or result.names != self._image.output_names:
            raise Fail("the model takes another course on that CPU, so compile it there")
        if isinstance(result.outcome, Exception):
            raise result.outcome
        return list(result.outcome)
