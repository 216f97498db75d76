"""`mortise explain`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import mortise
from mortise.cli.explanation import html, text
from mortise.cli.explanation.account import Run, account_of
from mortise.cli.shared import inputs, options
from mortise.cli.shared.display import say, show_json
from mortise.cli.shared.kernels import time_kernels

_TIMED_RUNS = 3


def explain(
    model: options.Model,
    files: inputs.InputFiles = None,
    dimensions: inputs.Dimensions = None,
    providers: options.Providers = None,
    provider_options: options.ProviderOptions = None,
    threads: options.Threads = 0,
    no_fallback: options.NoFallback = False,
    no_run: Annotated[
        bool, typer.Option("--no-run", help="Only place the nodes: no times, and no sizes.")
    ] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Shorten none of the lists in the text.")
    ] = False,
    page: Annotated[
        Path | None,
        typer.Option("--html", metavar="FILE.html", help="Also write a self-contained page."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show the partitions, why each node went where it did, and every copy with its size.

    \b
    Examples:
      mortise explain model.onnx
      mortise explain model.onnx -p opencl,simd -d batch=8 --html model.html
      mortise explain model.onnx --no-run --json
    """
    requests = options.provider_requests(providers, provider_options)
    session = options.open_session(model, requests, threads, no_fallback=no_fallback)
    run = None
    if not no_run:
        try:
            run = _observe(session, inputs.gather_feeds(session, files, dimensions))
        except mortise.MortiseError as error:
            if files or dimensions:
                raise
            # Made-up inputs do not suit every model, and the placement needs none.
            say(f"warning: no times or sizes, as the run failed: {error}", err=True)
            say("Give it inputs with --input, or sizes with --dim.", err=True)
    account = account_of(model.name, session, run)
    if page is not None:
        page.write_text(html.render(account), "utf-8")
    if as_json:
        show_json(asdict(account))
    else:
        text.show(account, everything=everything)


def _observe(session: mortise.InferenceSession, feeds: inputs.Feeds) -> Run:
    inputs.first_run(session, feeds)
    with mortise.record() as recording:
        session.run(None, feeds)
    shapes = {name: list(array.shape) for name, array in feeds.items()}
    return Run(shapes, time_kernels(session, feeds, _TIMED_RUNS), list(recording.copies))
