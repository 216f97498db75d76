"""Everything that the commands print. Names come from models, so nothing is read as markup."""

import json
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import typer

from mortise.compiler.errors import MortiseError
from mortise.compiler.progress import hidden

Item = TypeVar("Item")


def printable(text: object) -> str:
    """The text on one line, with escapes for control characters and for those that the output's
    encoding lacks, as a pipe's does on Windows."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def say(text: object = "", *, err: bool = False) -> None:
    typer.echo("\n".join(map(printable, str(text).split("\n"))), err=err)


def show_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2))


@contextmanager
def working(text: str) -> Iterator[None]:
    """Show a spinner on stderr, if that is a terminal, in place of the compiler's progress."""
    from rich.console import Console
    from rich.text import Text

    with hidden(), Console(stderr=True).status(Text(printable(text))):
        yield


def progress(items: Iterable[Item], title: str, count: int) -> Iterable[Item]:
    """Show a bar if stderr is a terminal. It is drawn only between items, which may be timed."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track

    console = Console(stderr=True)
    hidden = not console.is_terminal
    return track(
        items,
        escape(title),
        count,
        auto_refresh=False,
        console=console,
        transient=True,
        disable=hidden,
    )


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> None:
    """The first `labels` columns are aligned left. The rest hold numbers and are aligned right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, title in enumerate(header):
        table.add_column(title, justify="left" if number < labels else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    width = None if sys.stdout.isatty() else 1000  # A file or a pipe gets whole lines.
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{3 if abs(seconds) < 1e-3 else 2 if abs(seconds) < 0.1 else 0}f}"


def count_by_kind(kinds: Iterable[str], most: int = 8) -> str:
    """Count the commonest kinds, as in "3 Conv, 2 Relu"."""
    counts = Counter(kinds).most_common()
    rest = sum(count for _, count in counts[most:])
    return ", ".join([f"{n} {kind}" for kind, n in counts[:most]] + [f"{rest} more"] * bool(rest))


def run_app(app: typer.Typer, name: str) -> None:
    """Run a command line whose errors and warnings come as messages, without a traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}", err=True)
        try:
            app(prog_name=name)
        except (MortiseError, OSError, MemoryError) as error:
            say(f"error: {str(error) or type(error).__name__}", err=True)
            sys.exit(1)
