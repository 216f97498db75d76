"""Compiles a plan's partitions, and passes values between them."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mortise.providers import Executable, Weight, raise_if_cancelled
from mortise.runtime.control_flow import control_flow
from mortise.runtime.partitioning.partitioner import Piece, Plan


@dataclass(frozen=True, slots=True)
class _Step:
    executable: Executable
    inputs: list[str]
    outputs: list[str]
    finished: list[str]
    """The values that no later step needs."""


def compile_plan(plan: Plan, defaults: Mapping[str, Weight], *, nested: bool = False) -> Executable:
    """An executable for the plan's graph, less those inputs for which `defaults` has values.

    The outputs of a `nested` plan never reach the caller, so they may be its inputs or constants.
    """
    graph = plan.graph.with_constants(defaults)
    returned = [] if nested else graph.outputs
    needed, steps = set(graph.outputs), []
    for piece in reversed(plan.pieces):
        executable, inputs = _compile(piece, defaults, returned)
        steps.append(_Step(executable, inputs, piece.graph.outputs, list(set(inputs) - needed)))
        needed.update(inputs)
    if len(steps) == 1 and (steps[0].inputs, steps[0].outputs) == (graph.inputs, graph.outputs):
        return steps[0].executable
    constants = {name: weight.array() for name, weight in graph.constants.items() if name in needed}
    for array in constants.values():
        array.flags.writeable = False
    return _Sequence(steps[::-1], graph.inputs, graph.outputs, constants, returned)


def _compile(
    piece: Piece, defaults: Mapping[str, Weight], returned: list[str]
) -> tuple[Executable, list[str]]:
    if piece.provider is None:
        bodies = {
            name: (compile_plan(b, {}, nested=True), b.graph) for name, b in piece.bodies.items()
        }
        executable = control_flow(piece.graph, bodies, returned)
        return executable, executable.inputs
    # A default that is not overridden may be packed like any weight, though never folded.
    graph = piece.graph.with_constants({} if piece.provider.wants_original_graph else defaults)
    return piece.provider.compile(graph), graph.inputs


class _Sequence(Executable):
    def __init__(
        self,
        steps: list[_Step],
        inputs: list[str],
        outputs: list[str],
        constants: dict[str, Any],
        returned: list[str],
    ) -> None:
        self._steps, self._inputs, self._outputs = steps, inputs, outputs
        self._constants = constants
        self._passed_through = {*inputs, *constants}.intersection(returned)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))
        for step in self._steps:
            raise_if_cancelled()
            results = step.executable.run([values[name] for name in step.inputs])
            values.update(zip(step.outputs, results, strict=True))
            for name in step.finished:
                del values[name]
        for name in self._passed_through:  # Whoever gets a result may write to it.
            values[name] = copy.deepcopy(values[name])
        return [values[name] for name in self._outputs]
