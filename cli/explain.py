"""`mortise explain`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import mortise
from mortise.cli.explanation import html, text
from mortise.cli.explanation.report import build_report
from mortise.cli.shared import inputs, options
from mortise.cli.shared.display import say, show_json


def explain(
    model: options.Model,
    files: inputs.InputFiles = None,
    dimensions: inputs.Dimensions = None,
    providers: options.Providers = None,
    provider_options: options.ProviderOptions = None,
    threads: options.Threads = 0,
    no_fallback: options.NoFallback = False,
    no_run: Annotated[
        bool, typer.Option("--no-run", help="Show the placement without running the model.")
    ] = False,
    everything: Annotated[bool, typer.Option("--all", help="Show long lists in full.")] = False,
    page: Annotated[
        Path | None,
        typer.Option("--html", metavar="FILE.html", help="Also write an interactive web page."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show which provider runs each node and why, and which values are copied.

    \b
    Examples:
      mortise explain model.onnx
      mortise explain model.onnx -p opencl,simd -d batch=8 --html model.html
      mortise explain model.onnx --no-run --json
    """
    requests = options.provider_requests(providers, provider_options)
    session = options.open_session(model, requests, threads, no_fallback=no_fallback)
    feeds = None
    if not no_run:
        try:
            feeds = inputs.gather_feeds(session, files, dimensions)
            inputs.first_run(session, feeds)
        except mortise.MortiseError as error:
            if files or dimensions:
                raise
            feeds = None  # Generated inputs do not suit every model, and the placement needs none.
            say(f"warning: times and sizes are missing, because the run failed: {error}", err=True)
    report = build_report(model.name, session, feeds)
    if page is not None:
        page.write_text(html.render(report), "utf-8")
    if as_json:
        show_json(asdict(report))
    else:
        text.show(report, everything=everything)
