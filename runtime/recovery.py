"""Hands nodes on to the next provider when their own fails to compile them, or its device fails.

The run goes on from the step that failed, so nothing that it has done is done twice. The nodes
move for good only once the next provider has given an answer: inputs that are simply wrong fail
there too, and then nothing changes.
"""

from __future__ import annotations

import copy
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakMethod

from mortise.compiler.errors import Declined, DeviceFault, MortiseError, ProviderWarning
from mortise.compiler.lazy import LazyModule
from mortise.providers import Executable, Node, Provider, Tensor, raise_if_cancelled
from mortise.runtime.edges import settle
from mortise.runtime.steps import PipelineStep
from mortise.system import host

if TYPE_CHECKING:
    from mortise.runtime import execution
    from mortise.runtime.partitioning import reassignment
    from mortise.runtime.partitioning.partitioner import PartitionPlan, Piece
else:
    execution = LazyModule("mortise.runtime.execution")
    reassignment = LazyModule("mortise.runtime.partitioning.reassignment")

_MOST_SUCCESSORS = 8
"""For each step. They are kept so that a stream of bad inputs compiles nothing."""

_moving = threading.RLock()
host.hold_over_forks(_moving, waits=False)


class Recovery:
    def __init__(self, providers: Sequence[Provider]) -> None:
        self.is_enabled = True
        self.moves, self.has_met_a_fault = 0, False
        """A fault is a failure that neither the model nor its inputs account for."""
        self._providers = providers

    def on_move(self, method: Callable[[], None]) -> None:
        """Name the method that compiles a changed plan."""
        self._on_move = WeakMethod(method)  # A session is freed with its last user.

    def __reduce__(self) -> tuple[Any, ...]:
        return Recovery, (self._providers,)

    def replace(self, plan: PartitionPlan, piece: Piece, failure: Declined) -> list[Piece]:
        """Move nodes of a piece that failed while the plan was being compiled."""
        with _moving:
            successor = self._reassigned(plan, piece, failure)
            plan.replace(piece, successor.pieces, successor.claims)
        self._note_move([failure])
        return successor.pieces

    def abandon(self, step: PipelineStep, fault: DeviceFault) -> None:
        """Move a step's nodes for later runs. The run that met the fault cannot go on."""
        if self.is_enabled:
            failure = Declined(fault)
            self._move(step, self._successors(step, failure), [(step, failure)])

    def finish(
        self,
        step: PipelineStep,
        failure: Declined,
        values: Mapping[str, Any],
        places: Mapping[str, Tensor],
    ) -> list[Any]:
        """The results of a step that has failed, from the providers that take over."""
        fault = failure.error
        targets = {name: places[name] for name in step.outputs if name in places}
        is_in_place = any(values[n] is target for n in step.inputs for target in targets.values())
        if is_in_place and isinstance(fault, DeviceFault) and not fault.inputs_intact:
            self.abandon(step, fault)
            raise DeviceFault(
                f"{fault}; an output that shares an input's memory may be partly written, so "
                "restore that input before running again"
            ) from fault
        results = self._run_successors(step, failure, values)
        for name, target in targets.items():  # Last of all, since they may overwrite inputs.
            settle(results[name], target, name, "its nodes went to another provider in this run")
        return [targets.get(name, results[name]) for name in step.outputs]

    def _run_successors(
        self, step: PipelineStep, failure: Declined, values: Mapping[str, Any]
    ) -> dict[str, Any]:
        """A successor may fail in its turn. Its own then take its place in the queue."""
        known = {name: values[name] for name in step.inputs}
        pending = self._successors(step, failure)[::-1]
        done: list[PipelineStep] = []
        failures = [(step, failure)]
        unanswered = _Unanswered()
        unanswered.note(step, failure)
        while pending:
            successor = pending.pop()
            try:
                try:
                    results = successor.run_instead_of(step, known)
                except Declined as again:
                    unanswered.note(successor, again)
                    failures.append((successor, again))
                    pending += reversed(self._successors(successor, again))
                    continue
            except (MortiseError, MemoryError) as error:
                raise_if_cancelled()
                unanswered.explain(error, successor)
                raise
            unanswered.answered_by(successor)
            done.append(successor)
            known.update(zip(successor.outputs, results, strict=True))
            needed = {*step.outputs, *(name for later in pending for name in later.inputs)}
            known = {name: value for name, value in known.items() if name in needed}
        self._move(step, done, failures)
        return known

    def _reassigned(self, plan: PartitionPlan, piece: Piece, failure: Declined) -> PartitionPlan:
        may_move = self.is_enabled or reassignment.is_left_to_the_runtime(piece, failure)
        successor = (
            reassignment.reassign(plan, piece, failure, self._providers) if may_move else None
        )
        if successor is None:
            raise failure.error from failure.error.__cause__
        return successor

    def _successors(self, step: PipelineStep, failure: Declined) -> list[PipelineStep]:
        key = failure.value, type(failure.error)
        with _moving:
            if not self.is_enabled or key not in step.successors:
                plan = self._reassigned(step.plan, step.piece, failure)
                steps = execution.compile_steps(plan, step.defaults, step.outputs, self)
                kept = list(step.successors.items())[1 - _MOST_SUCCESSORS :]
                step.successors = dict([*kept, (key, steps)])
            return step.successors[key]

    def _move(
        self,
        step: PipelineStep,
        successors: Sequence[PipelineStep],
        failures: Sequence[tuple[PipelineStep, Declined]],
    ) -> None:
        with _moving:
            # A loop may go on with the old step, which should not try its provider each time.
            step.executable = _Failed(failures[0][1])
            if step.piece not in step.plan.pieces:
                return
            claims = {
                n: c for s in successors for n, c in reassignment.claims_in(s.plan, [s.piece])
            }
            by_outputs = {node.outputs: claim for node, claim in claims.items()}
            for failed, failure in failures:  # The successors may date from other inputs' failure.
                assert failed.provider is not None
                for node in reassignment.blamed_nodes(failed.piece, failure):
                    if claim := by_outputs.get(node.outputs):
                        claim.reasons[failed.provider.name] = reassignment.reason_for(failure.error)
            pieces = reassignment.joined([successor.piece for successor in successors], step.piece)
            step.plan.replace(step.piece, pieces, claims)
            if on_move := self._on_move():
                on_move()
        self._note_move([failure for _, failure in failures])

    def _note_move(self, failures: Sequence[Declined]) -> None:
        self.moves += 1
        for error in (failure.error for failure in failures):
            if isinstance(error, DeviceFault) or not isinstance(error, MortiseError):
                self.has_met_a_fault = True
        _warn_of(failures)


class _Unanswered:
    """The failure whose node no other provider has run yet."""

    def __init__(self) -> None:
        self._error: Exception | None = None
        self._node: Node | None = None

    def note(self, step: PipelineStep, failure: Declined) -> None:
        blamed = reassignment.blamed_nodes(step.piece, failure)
        if reassignment.is_left_to_the_runtime(step.piece, failure):
            return  # Whatever is wrong with the inputs will be found there.
        if blamed and self._error is None and not isinstance(failure.error, DeviceFault):
            self._error, self._node = failure.error, blamed[0]

    def answered_by(self, step: PipelineStep) -> None:
        if self._is_in(step):
            self._error = None

    def _is_in(self, step: PipelineStep) -> bool:
        outputs = self._node and self._node.outputs
        return any(node.outputs == outputs for node in step.piece.graph.all_nodes())

    def explain(self, error: Exception, step: PipelineStep) -> None:
        """Raise what tells the caller more than a successor's error does, if anything."""
        if isinstance(self._error, MortiseError) and not isinstance(error, DeviceFault):
            raise self._error from (None if error is self._error else error)
        if self._error is not None and self._is_in(step) and isinstance(error, MortiseError):
            raise type(error)(f"{self._node}: {error}") from self._error


class _Failed(Executable):
    """Stands in for an executable whose nodes have moved."""

    def __init__(self, failure: Declined) -> None:
        self._error, self._value = failure.error, failure.value

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        error = self._error
        if isinstance(error, DeviceFault):
            error = copy.copy(error)
            error.inputs_intact = True
        raise Declined(error, self._value)

    def run_bound(self, inputs: Sequence[Any], targets: Sequence[Tensor | None]) -> Sequence[Any]:
        return self.run(inputs)


def _warn_of(failures: Sequence[Declined]) -> None:
    for failure in failures:
        if isinstance(failure.error, DeviceFault):
            message = f"a device failed, and its nodes go to the next provider: {failure.error}"
            warnings.warn(message, ProviderWarning, stacklevel=2)
    # Such an error is a bug in a provider. It may leave no other trace, if halves then compile.
    if bug := next((x.error for x in failures if not isinstance(x.error, MortiseError)), None):
        message = f"a provider's compiler failed, so the model may run more slowly: {bug!r}"
        warnings.warn(message, ProviderWarning, stacklevel=2)
