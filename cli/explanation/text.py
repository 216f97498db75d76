"""Prints the report in a terminal."""

from collections import Counter
from collections.abc import Sequence

from rich.filesize import decimal as byte_count

from mortise.cli.explanation.report import PartitionReport, PlacementReport
from mortise.cli.shared.display import count_by_kind, milliseconds, printable, say, show_table
from mortise.cli.shared.options import nodes_by_provider, short_name

_MOST_ROWS = 30
_MOST_NAMES = 3


def show(report: PlacementReport, *, everything: bool) -> None:
    rows, names = (None, None) if everything else (_MOST_ROWS, _MOST_NAMES)
    say(f"Nodes of {printable(report.model)}: {nodes_by_provider(report.node_counts)}")
    if report.folded:
        say(printable(f"Folded into constants: {count_by_kind(x.op_type for x in report.folded)}"))
    say("A partition is a group of nodes that one provider runs. They run in this order:\n")
    header = ["partition", "provider", "operators", "nodes", "ms"]
    _table(header, list(map(_partition_row, report.partitions)), rows, labels=3)
    if (outside := report.seconds_outside_kernels) is not None:
        say(f"A run spends another {milliseconds(outside)} ms outside kernels.")
    if report.edges:
        say(f"\nValues passed between partitions: {count_by_kind(x.kind for x in report.edges)}.")
    _show_reasons(report, rows, names)
    _show_copies(report, rows)


def _partition_row(partition: PartitionReport) -> Sequence[object]:
    inside = f" (in {partition.parent}'s {partition.body})" if partition.body else ""
    time = "-" if partition.seconds is None else milliseconds(partition.seconds)
    operators = count_by_kind((node.op_type for node in partition.nodes), 5)
    provider = short_name(partition.provider)
    return f"{partition.number}{inside}", provider, operators, len(partition.nodes), time


def _show_reasons(report: PlacementReport, rows: int | None, names: int | None) -> None:
    if not report.reasons:
        say("\nNo provider declined a node.")
    for x in report.reasons[:rows]:
        nodes = f"{len(x.nodes)} of the nodes that {short_name(x.run_by)} runs"
        say(f"\n{short_name(x.left_out_by)} did not take {nodes}: {printable(x.reason)}")
        for node in x.nodes[:names]:
            say(printable(f"  {node.op_type} {node.name!r}"))
        _say_rest(len(x.nodes), names)
    _say_rest(len(report.reasons), rows)


def _show_copies(report: PlacementReport, rows: int | None) -> None:
    if report.input_shapes is None:
        edges = [(x.value, x.reason, x.target) for x in report.edges if x.kind == "copied"]
        say(f"\nCopies between partitions: {len(edges)}. Their sizes are known only in a run.")
        _table(["value", "why it is copied", "partition"], edges, rows, labels=2)
        return
    total = sum(copy.nbytes for copy in report.copies)
    say(f"\nCopies made in one run: {len(report.copies)}, totalling {byte_count(total)}.")
    largest_first = sorted(Counter(report.copies).items(), key=lambda x: -x[0].nbytes * x[1])
    copies = [
        (x.value, x.reason, "-" if x.partition is None else x.partition, byte_count(x.nbytes), n)
        for x, n in largest_first
    ]
    _table(["value", "why it is copied", "partition", "size", "times"], copies, rows, labels=2)


def _table(
    header: Sequence[str], rows: Sequence[Sequence[object]], most: int | None, labels: int
) -> None:
    if rows:
        show_table(header, rows[:most], labels)
        _say_rest(len(rows), most)


def _say_rest(count: int, most: int | None) -> None:
    if most is not None and count > most:
        say(f"  ... and {count - most} more; --all shows them")
