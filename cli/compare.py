"""`mortise compare`."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from mortise.adapters.session import InferenceSession
from mortise.cli.comparison.differences import Difference, Differences, differences_between
from mortise.cli.comparison.divergence import Divergence, DivergenceSearch
from mortise.cli.comparison.tolerance import usual_tolerance
from mortise.cli.shared import inputs, options
from mortise.cli.shared.display import printable, say, show_json, show_table
from mortise.cli.shared.input_files import converted
from mortise.compiler.errors import InvalidArgument
from mortise.providers import registry


def compare(
    model: options.Model,
    second: Annotated[
        Path | None,
        typer.Argument(
            metavar="[CANDIDATE]",
            help="Another model to judge against the first, such as its quantised twin.",
            callback=options.model_file,
        ),
    ] = None,
    files: inputs.InputFiles = None,
    dimensions: inputs.Dimensions = None,
    providers: options.Providers = None,
    provider_options: options.ProviderOptions = None,
    threads: options.Threads = 0,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0, help="The relative L2 distance allowed between floats; by default by precision."
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Compare the results of two providers, precisions or models, and find where they first differ.

    The reference is the first of two --providers, or else onnxruntime.
    Integers have to be equal. The exit status is 1 if the outputs differ.

    \b
    Examples:
      mortise compare resnet50.onnx -i image.npy
      mortise compare resnet50.onnx -p simd -p opencl
      mortise compare vit.onnx -p simd -p simd,precision=bf16
      mortise compare resnet50.onnx resnet50-int8.onnx -i cat.jpg
    """
    listed = providers or options.cpu_and_default()
    if len(listed) > 2:
        raise InvalidArgument(f"give --providers at most twice, not {len(listed)} times")
    sides = options.requests_per_session([registry.FALLBACKS[0], *listed][-2:], provider_options)
    models = [model, second or model]
    sessions = [options.open_session(*pair, threads) for pair in zip(models, sides, strict=True)]
    usual, precision = usual_tolerance(models, sides)
    allowed, why = (
        (usual, f", the default for {precision} values") if tolerance is None else (tolerance, "")
    )
    counts = [session.get_placement().node_counts() for session in sessions]
    feeds = inputs.gather_feeds(sessions[0], files, dimensions)
    outputs = [x for found in _differences(sessions, feeds, allowed).values() for x in found]
    sessions.clear()
    differ = any(output.parts for output in outputs)

    def measure(path: Path) -> Differences:
        opened = [options.open_session(path, side, threads) for side in sides]
        return _differences(opened, feeds, allowed)

    divergence = None
    if differ and second is None:  # Two models have no nodes in common.
        with tempfile.TemporaryDirectory() as folder:
            divergence = DivergenceSearch(model, Path(folder), measure).first_divergence()
    if as_json:
        report = {
            "sides": [
                {"providers": options.title_of(side), "nodes": count}
                for side, count in zip(sides, counts, strict=True)
            ],
            "tolerance": allowed,
            "agree": not differ,
            "outputs": [asdict(output, dict_factory=_json_object) for output in outputs],
            "first_parting": divergence and asdict(divergence, dict_factory=_json_object),
        }
        show_json(report)
    else:
        for role, side, count in zip(("reference", "candidate"), sides, counts, strict=True):
            say(f"{role}: {options.title_of(side)} (nodes: {options.nodes_by_provider(count)})")
        _show("output", outputs)
        verdict = "differ by more than" if differ else "agree within"
        say(f"\nThe outputs {verdict} the tolerance of {allowed:g}{why}.")
        if divergence:
            _show_divergence(divergence)
    raise typer.Exit(int(differ))


def _differences(
    sessions: Sequence[InferenceSession], feeds: inputs.Feeds, tolerance: float
) -> Differences:
    """Outputs are paired by name if both sides have the same names, and else in order."""
    first, second = ([y.name for y in session.get_outputs()] for session in sessions)
    if len(first) != len(second):
        raise InvalidArgument(f"the models have different outputs: {first} and {second}")
    expected = inputs.first_run(sessions[0], feeds)
    found = inputs.first_run(sessions[1], _for_second(sessions, feeds))
    if set(first) == set(second):
        found = [found[second.index(name)] for name in first]
    results = zip(first, expected, found, strict=True)
    return {name: differences_between(name, a, b, tolerance) for name, a, b in results}


def _for_second(sessions: Sequence[InferenceSession], feeds: inputs.Feeds) -> inputs.Feeds:
    """Its inputs may have other names, and another precision."""
    first, second = (session.get_inputs() for session in sessions)
    if first == second:
        return feeds
    names = [x.name for x in first]
    if len(first) != len(second):
        raise InvalidArgument(
            f"the models have different inputs: {names} and {[x.name for x in second]}"
        )
    if set(names) == {x.name for x in second}:
        names = [x.name for x in second]
    else:
        paired = ", ".join(f"{a!r} with {b.name!r}" for a, b in zip(names, second, strict=True))
        say(printable(f"Inputs of other names are paired in order: {paired}."), err=True)
    pairs = zip(names, second, strict=True)
    return inputs.Feeds({x.name: converted(feeds[name], x) for name, x in pairs})


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Write an infinite distance as null, because JSON has no infinity."""
    return {key: None if value == math.inf else value for key, value in pairs}


def _show(title: str, differences: Sequence[Difference]) -> None:
    say()
    rows = [(x.value, f"{x.distance:.1e}", x.detail) for x in differences]
    show_table([title, "relative L2 distance", "candidate's worst element"], rows, labels=3)


def _show_divergence(divergence: Divergence) -> None:
    node = printable(f"{divergence.op_type} {divergence.node!r}")
    fused = ", but only when it is fused with nodes before it" * divergence.only_when_fused
    say(f"The results first differ at {node}, node {divergence.number} of the file{fused}.")
    _show("node's output", divergence.outputs)
    if divergence.inputs:
        _show("node's computed input", divergence.inputs)
