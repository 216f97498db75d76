"""Compiles a plan's partitions into a pipeline."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from mortise.compiler.errors import Declined
from mortise.providers import Executable, Weight
from mortise.runtime.accommodation import compile_for
from mortise.runtime.control_flow import control_flow
from mortise.runtime.partitioning.partitioner import PartitionPlan, Piece
from mortise.runtime.pipeline import Pipeline
from mortise.runtime.recovery import Recovery
from mortise.runtime.shared_weights import with_shared_weights
from mortise.runtime.steps import FAILURES, PipelineStep, as_declined


def compile_plan(
    plan: PartitionPlan, defaults: Mapping[str, Weight], recovery: Recovery, *, nested: bool = False
) -> Pipeline:
    """An executable for the plan's graph, less those inputs for which `defaults` has values.

    The outputs of a `nested` plan never reach the caller, so they may be its inputs or constants.
    """
    graph = plan.graph.with_constants(defaults)
    returned = [] if nested else graph.outputs
    return Pipeline(compile_steps(plan, defaults, returned, recovery), graph, returned, recovery)


def compile_steps(
    plan: PartitionPlan, defaults: Mapping[str, Weight], returned: list[str], recovery: Recovery
) -> list[PipelineStep]:
    steps, pending = [], plan.pieces[::-1]
    while pending:
        piece = pending.pop()
        try:
            executable, inputs = _compile(piece, defaults, returned, recovery)
        except FAILURES as error:
            if not isinstance(failure := as_declined(error, piece.provider), Declined):
                raise
            pending += reversed(recovery.replace(plan, piece, failure))
        else:
            steps.append(PipelineStep(plan, piece, executable, inputs, defaults))
    return steps


def _compile(
    piece: Piece, defaults: Mapping[str, Weight], returned: list[str], recovery: Recovery
) -> tuple[Executable, list[str]]:
    provider, graph = piece.provider, piece.graph
    if provider is None:
        compile_body = partial(compile_plan, defaults={}, recovery=recovery, nested=True)
        bodies = {name: (compile_body(body), body.graph) for name, body in piece.bodies.items()}
        kept = control_flow(graph, bodies, returned)
        return kept, kept.inputs
    if not provider.wants_original_graph:
        # A default that is not overridden may be packed like any weight, though never folded.
        graph = graph.with_constants(defaults)
    executable = piece.compiled.get(key := tuple(graph.inputs))
    if executable is None:
        if not provider.wants_original_graph:
            graph = with_shared_weights(graph, provider)
        executable = piece.compiled[key] = compile_for(provider, graph)
    return executable, graph.inputs
