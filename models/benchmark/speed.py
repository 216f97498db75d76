"""The time of one run, at fixed sizes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from models import catalog, inputs
from models.benchmark import synthetic
from models.benchmark.runtimes import Contender, Runner
from models.benchmark.tables import Cell, Table, least, ratio, scaled
from models.benchmark.track import OPENVINO, OURS, Subject, Track
from models.benchmark.worker import calls
from mortise.providers import registry

FP32_TITLE = "Speed in fp32"

_CORE_MODELS = ("resnet50", "mobilenetv2", "vit", "minilm", "distilbert")
_BF16_WORKLOADS = "resnet50", "vit", "distilbert"
_BF16_TOLERANCE = 2e-2
_DISTANCE = "The distance is relative L2, from onnxruntime's outputs."


def fp32(track: Track) -> Table:
    table = Table(FP32_TITLE, f"The median run, on {track.ours.threads} threads. {_DISTANCE}")
    names = track.workloads("fp32", "other") if track.names else track.workloads("fp32")
    return _race(track, table, track.ours, track.peers(), map(Subject.of_workload, names))


def one_thread(track: Track) -> Table:
    table = Table("One thread", "The median run in fp32.")
    names = [n for n in track.workloads("fp32") if catalog.WORKLOADS[n].model in _CORE_MODELS]
    ours, peers = replace(track.ours, threads=1), track.peers(threads=1)[:1]
    return _race(track, table, ours, peers, map(Subject.of_workload, names), track.turns // 2)


def trees(track: Track) -> Table:
    table = Table(
        "Tree ensembles",
        f"The median run, on {track.ours.threads} threads. The number in a name is the batch size. "
        "The forest has 100 trees of 500 leaves, and the boosted ensemble 300 trees of 64. "
        "OpenVINO cannot open these models.",
    )
    subjects = map(Subject.of_workload, track.workloads("trees"))
    return _race(track, table, track.ours, track.peers()[:1], subjects)


def int8(track: Track) -> Table:
    table = Table(
        "Speed in int8",
        f"The median run, on {track.ours.threads} threads. The distance is relative L2 from the "
        "fp32 model, and may be 10% more than onnxruntime's.",
    )
    subjects = map(Subject.of_workload, track.workloads("int8"))
    return _race(track, table, track.ours, track.peers(), subjects)


def bf16(track: Track) -> Table:
    table = Table(
        "Speed in bf16",
        f"Mortise (`precision=bf16`) and OpenVINO in bf16, onnxruntime in fp32. {_DISTANCE}",
    )
    onnxruntime, openvino = track.peers()
    peers = [onnxruntime, replace(openvino, options={"precision": "bf16"})]
    subjects = (
        replace(subject, expected=replace(subject.expected, limit=_BF16_TOLERANCE))
        for subject in map(Subject.of_workload, filter(track.wants, _BF16_WORKLOADS))
    )
    return _race(track, table, track.ours_with(precision="bf16"), peers, subjects, track.turns // 2)


def gpu(track: Track) -> Table:
    table = Table(
        "On a GPU",
        "OpenCL beside eager PyTorch, in fp32 with TF32 off, from and to the host's memory.",
    )
    if registry.OPENCL not in registry.defaults():
        table.findings.append("This machine has no GPU.")
        return table
    ours = replace(track.ours, provider=registry.OPENCL, options={})
    peers = [Contender("PyTorch", "pytorch", ours.threads, options={"device": "cuda"})]
    subjects = [Subject.of_file(*synthetic.square_product(track.folder, 4096))] + [
        replace(Subject.of_file(catalog.fetch(name), inputs.images(n)), name=f"{name}, batch {n}")
        for name in filter(track.wants, ("resnet50", "vit"))
        for n in (1, 32)
    ]
    return _race(track, table, ours, peers, subjects)


def plugin(track: Track) -> Table:
    table = Table(
        "Inside onnxruntime",
        "The same provider as a plugin of stock onnxruntime, beside Mortise's own session.",
    )
    contenders = [track.ours, replace(track.ours, name="plugin", runtime="plugin")]
    for subject in map(Subject.of_workload, track.workloads("fp32")):
        with track.line_up(contenders, subject) as entrants:
            times = track.race(entrants, subject.feeds, track.turns // 2)
            inside = entrants.get("plugin")
            partitions = inside.worker.start(_partitions).result() if inside else None
        own, hosted = times.get(OURS), times.get("plugin")
        table.rows.append(
            {
                "workload": subject.name,
                "session ms": scaled(own, 1e3),
                "plugin ms": scaled(hosted, 1e3),
                "partitions": partitions,
                "vs session": ratio(own, hosted),
            }
        )
    table.summarise("vs session")
    return table


def _partitions(_: Runner) -> int:
    return calls["compile"]


def _race(
    track: Track,
    table: Table,
    ours: Contender,
    peers: Sequence[Contender],
    subjects: Iterable[Subject],
    turns: int = 0,
) -> Table:
    for subject in subjects:
        with track.line_up([ours, *peers], subject) as entrants:
            times = track.race(entrants, subject.feeds, turns)
        distance = entrants[OURS].distance if OURS in entrants else None
        table.rows.append(
            {"workload": subject.name, **comparison(times, peers), "distance": distance}
        )
    table.summarise(f"vs {peers[0].name}")
    table.summarise("vs faster peer")
    return table


def comparison(times: dict[str, float], peers: Sequence[Contender]) -> dict[str, Cell]:
    """Everyone's milliseconds, and our speed as a multiple of the peers'."""
    names = [peer.name for peer in peers]
    row: dict[str, Cell] = {f"{n} ms": scaled(times.get(n), 1e3) for n in (OURS, *names)}
    row[f"vs {names[0]}"] = ratio(times.get(names[0]), times.get(OURS))
    if OPENVINO in names:
        row["vs faster peer"] = ratio(least(map(times.get, names)), times.get(OURS))
    return row
