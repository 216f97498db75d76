"""Writes the tables, and a plot of the main one, into a Markdown page."""

import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from models.benchmark.speed import FP32_TITLE
from models.benchmark.tables import Table
from models.benchmark.track import ONNXRUNTIME, OPENVINO, OURS
from mortise.cli.shared import markdown
from mortise.providers.simd.native.target import host_targets
from mortise.system import host

_PACKAGES = ("onnxruntime", "openvino", "llvmlite", "numpy")
_COLOURS = {OURS: "#0b62d6", OPENVINO: "#b4bac2"}
_BLANK = {"color": "white", "pad": 0}
"""Behind a bar's figure, where the line at 1 would cross it."""


def machine() -> str:
    import llvmlite.binding as llvm

    versions = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    return (
        f"{host.usable_cores()} cores of an {platform.machine()} CPU "
        f"({llvm.get_host_cpu_name()}, with "
        f"{next(iter(host_targets()))}); {platform.system()}, Python {platform.python_version()}, "
        f"{versions}."
    )


def write(page: Path, tables: Sequence[Table], *, is_whole: bool = True) -> None:
    """Each table replaces the section with its title. The rest of the page stays.

    Unless the whole benchmark was run, the other tables may be from another machine.
    """
    if is_whole:
        markdown.write_section(page, "Machine", [machine()])
    for table in tables:
        paragraphs = [table.method] if is_whole else [table.method, f"Machine: {machine()}"]
        if table.title == FP32_TITLE:
            _plot(table, page.with_suffix(".svg"))
            paragraphs.append(f"![Speed by workload, with onnxruntime's as 1]({page.stem}.svg)")
        if table.rows:
            paragraphs.append(markdown.table(table.cells()))
        markdown.write_section(page, table.title, paragraphs + table.findings)


def _plot(table: Table, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((7.5, 1 + 0.42 * len(table.rows)), layout="constrained")
    axes = figure.subplots()
    for shift, (name, colour) in zip((-0.2, 0.2), _COLOURS.items(), strict=True):
        speeds = {
            number + shift: base / own
            for number, row in enumerate(table.rows)
            if isinstance(own := row[f"{name} ms"], float)
            and isinstance(base := row[f"{ONNXRUNTIME} ms"], float)
        }
        bars = axes.barh(list(speeds), list(speeds.values()), 0.38, color=colour, label=name)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8, bbox=_BLANK)
    axes.axvline(1, color="#30353b", linewidth=1, zorder=0, label=ONNXRUNTIME)
    axes.set_yticks(range(len(table.rows)), [str(row["workload"]) for row in table.rows])
    axes.set_ylim(len(table.rows) - 0.4, -0.6)
    axes.set_xlabel("speed in fp32, as a multiple of onnxruntime's (more is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    # The same figures then give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mortise"}):
        figure.savefig(path, metadata={"Date": None})
