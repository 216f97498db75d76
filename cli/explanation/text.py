"""The account, for a terminal."""

from collections import Counter
from collections.abc import Sequence

from rich.filesize import decimal as byte_count

from mortise.cli.explanation.account import Account, Part
from mortise.cli.shared.display import census, milliseconds, printable, say, show_table
from mortise.cli.shared.options import nodes_by_provider, short_name

_MOST_ROWS = 30
_MOST_NAMES = 3


def show(account: Account, *, everything: bool) -> None:
    rows, names = (None, None) if everything else (_MOST_ROWS, _MOST_NAMES)
    say(f"Nodes of {printable(account.model)}: {nodes_by_provider(account.node_counts)}")
    if account.folded:
        say(printable(f"Folded into constants: {census(x.op_type for x in account.folded)}"))
    say("A partition is a group of nodes that one provider runs. They run in this order:\n")
    header = ["partition", "provider", "operators", "nodes", "ms"]
    _table(header, list(map(_partition_row, account.partitions)), rows, labels=3)
    if account.edges:
        say(f"\nValues that pass between partitions: {census(x.kind for x in account.edges)}.")
    _show_reasons(account, rows, names)
    _show_copies(account, rows)


def _partition_row(part: Part) -> Sequence[object]:
    place = f"{part.number} (in {part.parent}'s {part.body})" if part.body else part.number
    time = "-" if part.seconds is None else milliseconds(part.seconds)
    operators = census((node.op_type for node in part.nodes), 5)
    return place, short_name(part.provider), operators, len(part.nodes), time


def _show_reasons(account: Account, rows: int | None, names: int | None) -> None:
    if not account.reasons:
        say("\nNo provider declined a node.")
    for x in account.reasons[:rows]:
        nodes = f"{len(x.nodes)} of the nodes that {short_name(x.run_by)} runs"
        say(f"\n{short_name(x.left_out_by)} did not take {nodes}: {printable(x.reason)}")
        for node in x.nodes[:names]:
            say(printable(f"  {node.op_type} {node.name!r}"))
        _say_rest(len(x.nodes), names)
    _say_rest(len(account.reasons), rows)


def _show_copies(account: Account, rows: int | None) -> None:
    if account.input_shapes is None:
        edges = [(x.value, x.reason, x.target) for x in account.edges if x.kind == "copied"]
        say(f"\nCopies between partitions: {len(edges)}. Their sizes are known only in a run.")
        _table(["value", "why it is copied", "partition"], edges, rows, labels=2)
        return
    total = sum(copy.nbytes for copy in account.copies)
    say(f"\nCopies made in one run: {len(account.copies)}, totalling {byte_count(total)}.")
    largest_first = sorted(Counter(account.copies).items(), key=lambda x: -x[0].nbytes * x[1])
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
