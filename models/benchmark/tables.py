"""What a part of the benchmark found."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

Cell = str | int | float | None
"""None is a figure that could not be had."""


@dataclass
class Table:
    title: str
    method: str
    rows: list[dict[str, Cell]] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)

    def cells(self) -> list[list[str]]:
        """As text; the first row is the header."""
        header = list(dict.fromkeys(column for row in self.rows for column in row))
        return [header, *([_text(row.get(column)) for column in header] for row in self.rows)]

    def summarise(self, column: str) -> None:
        """Note the geometric mean and the lowest of a column of speed-ups."""
        found = {
            str(next(iter(row.values()))): value
            for row in self.rows
            if isinstance(value := row.get(column), float)
        }
        if len(found) > 1:
            lowest = min(found, key=found.__getitem__)
            self.findings.append(
                f"Speed {column}: geometric mean {statistics.geometric_mean(found.values()):.2f} "
                f"over {len(found)} of {len(self.rows)}, lowest {found[lowest]:.2f} ({lowest})."
            )


def ratio(top: float | None, bottom: float | None) -> float | None:
    return None if top is None or not bottom else top / bottom


def scaled(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor


def least(values: Iterable[float | None]) -> float | None:
    return min((value for value in values if value is not None), default=None)


def _text(cell: Cell) -> str:
    if not isinstance(cell, float):
        return "-" if cell is None else str(cell)
    if cell and (abs(cell) < 1e-2 or not math.isfinite(cell)):
        return f"{cell:.1e}"
    return f"{cell:.{0 if abs(cell) >= 100 else 1 if abs(cell) >= 10 else 2 + (abs(cell) < 0.1)}f}"
