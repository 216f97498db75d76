"""Writes generated sections into a Markdown page, and keeps the rest of the page."""

from collections.abc import Sequence
from pathlib import Path


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    lines = rows[0], ["---"] * len(rows[0]), *rows[1:]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write_section(page: Path, title: str, paragraphs: Sequence[str]) -> None:
    """Replace the section `## title`, or add it at the end."""
    text = page.read_text("utf-8", "surrogateescape") if page.exists() else ""
    before, _, section = f"\n{text}".partition(f"\n## {title}\n")
    _, next_heading, after = section.partition("\n## ")
    body = "\n\n".join([before.strip(), f"## {title}", *paragraphs])
    page.write_text(f"{body}\n{next_heading}{after}".lstrip(), "utf-8", "surrogateescape")
