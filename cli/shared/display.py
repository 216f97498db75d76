"""Everything that the commands print. Names come from models, so nothing is read as markup."""

import sys
import warnings
from collections.abc import Iterable, Sequence

import typer

from mortise.compiler.errors import MortiseError


def printable(text: object) -> str:
    """One line, with escapes in place of the characters that would steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(text: object = "", *, err: bool = False) -> None:
    typer.echo("\n".join(map(printable, str(text).split("\n"))), err=err)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> None:
    """The first `labels` columns are set left, and the others, which hold numbers, right."""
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


def launch(app: typer.Typer, name: str) -> None:
    """Run a command line whose errors and warnings come as messages, without a traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}", err=True)
        try:
            app(prog_name=name)
        except (MortiseError, OSError, MemoryError) as error:
            say(f"error: {str(error) or type(error).__name__}", err=True)
            sys.exit(1)
