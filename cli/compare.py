"""`mortise compare`."""

import math
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import onnx
import typer

from mortise.adapters.session import InferenceSession
from mortise.cli.shared import inputs, options
from mortise.cli.shared.display import printable, say, show_json, show_table
from mortise.cli.shared.values import relative_distance, tensors_in
from mortise.compiler.dtypes import Array
from mortise.compiler.errors import InvalidArgument
from mortise.providers import Node, registry


@dataclass(frozen=True)
class _Difference:
    value: str
    distance: float
    parts: bool
    """Whether the values differ by more than the tolerance. The name is a key of `--json`."""
    detail: str
    """The element that differs most, or else how the shapes differ."""


_Differences = Mapping[str, list[_Difference]]


@dataclass(frozen=True)
class _Divergence:
    node: str
    op_type: str
    number: int
    only_when_fused: bool
    outputs: list[_Difference]
    inputs: list[_Difference]


def compare(
    model: options.Model,
    files: inputs.InputFiles = None,
    dimensions: inputs.Dimensions = None,
    providers: options.Providers = None,
    provider_options: options.ProviderOptions = None,
    threads: options.Threads = 0,
    tolerance: Annotated[
        float, typer.Option(min=0, help="The relative L2 distance allowed between floats.")
    ] = 1e-4,
    as_json: options.Json = False,
) -> None:
    """Compare the results of two providers or precisions, and find where they first differ.

    The reference is the first of two --providers, or else onnxruntime.
    Integers have to be equal. The exit status is 1 if the outputs differ.

    \b
    Examples:
      mortise compare resnet50.onnx -i image.npy
      mortise compare resnet50.onnx -p simd -p opencl
      mortise compare vit.onnx -p simd -p simd,precision=bf16 --tolerance 1e-2
    """
    listed = providers or options.cpu_and_default()
    if len(listed) > 2:
        raise InvalidArgument(f"give --providers at most twice, not {len(listed)} times")
    sides = options.requests_per_session([registry.FALLBACKS[0], *listed][-2:], provider_options)
    sessions = [options.open_session(model, side, threads) for side in sides]
    counts = [session.get_placement().node_counts() for session in sessions]
    feeds = inputs.gather_feeds(sessions[0], files, dimensions)
    outputs = [x for found in _differences(sessions, feeds, tolerance).values() for x in found]
    sessions.clear()
    differ = any(output.parts for output in outputs)

    def measure(path: Path) -> _Differences:
        opened = [options.open_session(path, side, threads) for side in sides]
        return _differences(opened, feeds, tolerance)

    divergence = None
    if differ:
        with tempfile.TemporaryDirectory() as folder:
            divergence = _DivergenceSearch(model, Path(folder), measure).first_divergence()
    if as_json:
        report = {
            "sides": [
                {"providers": options.title_of(side), "nodes": count}
                for side, count in zip(sides, counts, strict=True)
            ],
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
        say(f"\nThe outputs {verdict} the tolerance of {tolerance:g}.")
        if divergence:
            _show_divergence(divergence)
    raise typer.Exit(int(differ))


class _DivergenceSearch:
    """Finds the first node that differs, with copies of the model that output inner values."""

    def __init__(self, model: Path, folder: Path, measure: Callable[[Path], _Differences]) -> None:
        self._measure = measure
        self._path = folder / model.name
        self._proto = onnx.load(model, "protobuf")
        # From here on the weights stay in a file of their own, which every copy shares.
        onnx.save(self._proto, self._path, "protobuf", save_as_external_data=True)
        self._nodes = [Node(node, opset=0) for node in self._proto.graph.node]
        self._last_use = {
            name: number for number, node in enumerate(self._nodes) for name in _read_by(node.proto)
        } | {output.name: len(self._nodes) for output in self._proto.graph.output}

    def first_divergence(self) -> _Divergence | None:
        everything = self._compare_values(self._produced_by(self._nodes))
        for number, node in enumerate(self._nodes):
            if any(x.parts for name in node.outputs for x in everything.get(name, ())):
                return self._divergence(number, everything, fused=False)
        # Exposing every value prevented fusion, and the difference went away. Exposing only the
        # values that cross a cut through the graph keeps the nodes before the cut fused.
        number = bisect_left(range(len(self._nodes)), True, key=self._differs_after)
        if number == len(self._nodes):
            return None
        return self._divergence(number, self._compare_values(self._live_after(number)), fused=True)

    def _differs_after(self, number: int) -> bool:
        found = self._compare_values(self._live_after(number))
        return any(x.parts for differences in found.values() for x in differences)

    def _live_after(self, number: int) -> list[str]:
        made = self._produced_by(self._nodes[: number + 1])
        return [name for name in made if self._last_use[name] > number]

    def _produced_by(self, nodes: Sequence[Node]) -> list[str]:
        return [name for node in nodes for name in node.outputs if name and name in self._last_use]

    def _compare_values(self, names: Sequence[str]) -> _Differences:
        if not names:
            return {}
        graph = self._proto.graph
        del graph.output[:]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        self._path.write_bytes(self._proto.SerializeToString())
        return self._measure(self._path)

    def _divergence(self, number: int, found: _Differences, fused: bool) -> _Divergence:
        node = self._nodes[number]
        outputs = [x for name in dict.fromkeys(node.outputs) for x in found.get(name, ())]
        operands = [x for name in dict.fromkeys(node.inputs) for x in found.get(name, ())]
        return _Divergence(node.name, node.op_type, number, fused, outputs, operands)


def _read_by(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and every value that its subgraphs read."""
    graphs = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    inner = [name for graph in graphs for other in graph.node for name in _read_by(other)]
    return [*node.input, *inner, *(output.name for graph in graphs for output in graph.output)]


def _differences(
    sessions: Sequence[InferenceSession], feeds: inputs.Feeds, tolerance: float
) -> _Differences:
    names = [output.name for output in sessions[0].get_outputs()]
    results = zip(names, *(inputs.first_run(session, feeds) for session in sessions), strict=True)
    return {name: _compare(name, a, b, tolerance) for name, a, b in results}


def _compare(name: str, reference: Any, candidate: Any, tolerance: float) -> list[_Difference]:
    expected, found = dict(tensors_in(name, reference)), dict(tensors_in(name, candidate))
    if expected.keys() != found.keys():
        return [_Difference(name, math.inf, True, f"{len(found)} tensors, not {len(expected)}")]
    differences = []
    for key, wanted in expected.items():
        distance = relative_distance(found[key], wanted)
        if "float" in wanted.dtype.name:
            parts = distance > tolerance
        else:
            parts = distance > 0 or not np.array_equal(found[key], wanted)
        detail = _detail(found[key], wanted) if distance or parts else "equal"
        differences.append(_Difference(key, distance, parts, detail))
    return differences


def _detail(found: Array, expected: Array) -> str:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"{found.dtype} {list(found.shape)}, not {expected.dtype} {list(expected.shape)}"
    gaps = np.asarray((found != expected) & ((found == found) | (expected == expected)))
    if "float" in found.dtype.name:
        with np.errstate(all="ignore"):
            gaps = np.where(gaps, np.abs(found.astype(float) - expected.astype(float)), 0)
    place = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
    return f"at {list(place)}: {found[place]!s}, not {expected[place]!s}"


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Write an infinite distance as null, because JSON has no infinity."""
    return {key: None if value == math.inf else value for key, value in pairs}


def _show(title: str, differences: Sequence[_Difference]) -> None:
    say()
    rows = [(x.value, f"{x.distance:.1e}", x.detail) for x in differences]
    show_table([title, "relative L2 distance", "candidate's worst element"], rows, labels=3)


def _show_divergence(divergence: _Divergence) -> None:
    node = printable(f"{divergence.op_type} {divergence.node!r}")
    fused = ", but only when it is fused with nodes before it" * divergence.only_when_fused
    say(f"The results first differ at {node}, node {divergence.number} of the file{fused}.")
    _show("node's output", divergence.outputs)
    if divergence.inputs:
        _show("node's computed input", divergence.inputs)
