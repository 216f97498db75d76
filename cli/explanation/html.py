"""Renders the report as one web page that needs no other file."""

import json
from dataclasses import asdict
from importlib.resources import files
from string import Template

from mortise.cli.explanation.report import PlacementReport


def render(report: PlacementReport) -> str:
    """Names from the model enter the page only as JSON, and its script shows them only as text."""
    sources = (files(__package__) / f"page.{kind}" for kind in ("html", "css", "js"))
    page, style, script = (source.read_text("utf-8") for source in sources)
    # Without a "<", nothing in the data can end its element.
    data = json.dumps(asdict(report), separators=(",", ":")).replace("<", "\\u003c")
    return Template(page).substitute(style=style, script=script, data=data)
