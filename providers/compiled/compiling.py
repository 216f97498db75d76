"""Compiles a variant of a stage for one run's inputs."""

import warnings
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from mortise.compiler import progress
from mortise.compiler.compilation import NESTING_LIMIT
from mortise.compiler.dump import DumpFolder
from mortise.compiler.errors import InvalidArgument, ProviderWarning, Unsupported
from mortise.compiler.memo import memo_scope
from mortise.compiler.pseudo_inputs import RUN_NUMBER
from mortise.compiler.sizes.bounds import IndexOverflow
from mortise.providers.compiled.exactness import exact_nodes
from mortise.providers.compiled.in_place import update_in_place
from mortise.providers.compiled.program import StageGraph, UnsupportedNode
from mortise.providers.compiled.recompiling import GuardHistory
from mortise.providers.compiled.stage import Stage
from mortise.providers.compiled.trace import Trace, Tracer
from mortise.providers.compiled.variant import ComputedShape, RunInputs, Variant
from mortise.providers.failures import decline, declining

MOST_STAGES = 200
"""Each stage lowers all remaining nodes again, and calls the next one recursively."""

_SUSPICIOUS_VARIANTS = 12
"""Ordinary models stay well below this many variants of one stage."""


def new_variant(stage: Stage, given: RunInputs) -> Variant:
    with progress.shown(), memo_scope(), declining():
        with suppress(IndexOverflow):
            return _trace_and_build(stage, given, NESTING_LIMIT)
        # If every view that divides is stored, indices stay within the sizes of the tensors.
        return _trace_and_build(stage, given, nesting_limit=0)


def warn_if_recompiling(stage: Stage, given: RunInputs) -> None:
    counts = stage.builder.counts
    if len(stage.variants) < _SUSPICIOUS_VARIANTS or counts.has_warned:
        return
    counts.has_warned, previous = True, stage.variants[1]
    guard, shapes = "other ranks of the inputs", [value.shape for value in given.values]
    with suppress(IndexError):
        hints = [*chain(*shapes), *(given.element(*place) for place in previous.elements)]
        is_alike = previous.ranks == list(map(len, shapes))
        guard = (is_alike and previous.guards.failed_guard(hints)) or guard
    warnings.warn(
        f"{stage.nodes[0]} and the nodes after it have been compiled {len(stage.variants)} "
        f"times; the last compilation did not serve this run, because it assumed {guard}",
        ProviderWarning,
        stacklevel=2,
    )


def _trace_and_build(stage: Stage, given: RunInputs, nesting_limit: int) -> Variant:
    tracer = Tracer(
        stage.graph, stage.nodes, stage.inputs, given, stage.parent_shapes, nesting_limit
    )
    traced = tracer.usual()
    stage.history = stage.history or GuardHistory()
    if relaxation := stage.history.relaxation_for(traced):
        traced = tracer.relaxed(relaxation) or traced
    with traced.compilation.active():
        return _built(stage, traced)


def _built(stage: Stage, traced: Trace) -> Variant:
    variant, values = Variant(), traced.values
    variant.rest = _next_stage(stage, traced) if traced.waiting else None
    results = list(stage.outputs)
    if variant.rest:
        wanted = dict.fromkeys([*filter(values.__contains__, results), *variant.rest.inputs])
        results = [key for key in wanted if key not in stage.inputs]
    outputs = [values[key] for key in results]
    for key, output in zip(results, outputs, strict=True):
        if key in stage.parent_shapes and len(stage.parent_shapes[key]) != output.rank:
            raise InvalidArgument(f"output {key!r} has {output.rank} axes, unlike its target")
    read_later = variant.rest.inputs if variant.rest else ()
    pairs = {o: (values[o], values[i]) for o, i in stage.aliases.items() if o in results}
    safe = {o: pair for o, pair in pairs.items() if stage.aliases[o] not in read_later}
    # If a later stage fails or a loop gives up, the whole partition runs again, and an update
    # in place must then hit the same elements. Random indices would not.
    may_repeat = bool(variant.rest or traced.compilation.guards.loop_guards)
    if may_repeat and (RUN_NUMBER, ()) in traced.elements:
        safe = {}
    final_outputs, in_place = update_in_place(safe, outputs, repeatable=may_repeat)
    variant.copied_outputs = set(pairs) - in_place
    if variant.rest:
        places = {key: n for n, key in enumerate((*stage.inputs, *results, *variant.rest.outputs))}
        variant.handed_on = [places[key] for key in variant.rest.inputs]
        variant.returned = [places[key] for key in stage.outputs]
        variant.no_targets = [None] * len(results)
    variant.results = {key: values[key].dtype for key in results}
    makers: dict[Hashable, str] = {y: str(node) for node in stage.nodes for y in node.outputs}
    graph = StageGraph(
        symbols=traced.compilation.guards.symbols,
        inputs=traced.inputs,
        outputs=final_outputs,
        input_names=list(map(str, stage.inputs)),
        output_names=list(map(str, results)),
        output_origins=[makers.get(key, "") for key in results],
        output_parent_shapes=[stage.parent_shapes.get(key) for key in results],
        exact_nodes=exact_nodes(stage.graph),
        dump=DumpFolder.from_environment().new_subfolder("stage"),
    )
    try:
        variant.program = stage.builder.build(graph)
    except UnsupportedNode as error:
        decline(error, next((node for node in stage.nodes if str(node) == error.origin), None))
        raise
    variant.ranks = [tensor.rank for tensor in traced.inputs]
    variant.elements = list(traced.elements)
    variant.guards = traced.compilation.guards
    variant.match = variant.guards.matcher()
    return variant


def _next_stage(stage: Stage, traced: Trace) -> Stage:
    """The stage for the nodes that had to wait for data."""
    if stage.depth >= MOST_STAGES:
        problem = (
            f"{traced.waiting[0]} follows more than {MOST_STAGES} sizes in a row that "
            "depend on data; put the repeated part in a Loop"
        )
        decline(Unsupported(problem), traced.waiting[0])
    values, waiting = traced.values, {node.identity for node in traced.waiting}
    needs: list[Hashable] = [name for node in traced.waiting for name in node.needs]
    needs += [key for key in values if isinstance(key, ComputedShape) and key.node in waiting]
    inputs = [k for k in dict.fromkeys(needs) if k in values and k not in stage.graph.constants]
    outputs = [name for name in stage.outputs if name not in values]
    return replace(
        stage,
        nodes=traced.waiting,
        inputs=inputs,
        outputs=outputs,
        aliases={o: i for o, i in stage.aliases.items() if o in outputs and i in inputs},
        depth=stage.depth + 1,
    )
