"""`mortise conformance`."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mortise.cli.shared import markdown, options
from mortise.cli.shared.display import progress, say, show_table, working
from mortise.compiler.errors import InvalidArgument
from mortise.providers import registry
from mortise.runtime.selection import Request
from mortise.system import host

if TYPE_CHECKING:
    from mortise.adapters.conformance.cases import Case
    from mortise.adapters.conformance.report import Failures


def conformance(
    providers: Annotated[
        list[str] | None,
        typer.Option("--providers", "-p", metavar="NAME,...", help="The providers to test."),
    ] = None,
    provider_options: options.ProviderOptions = None,
    filters: Annotated[
        list[str] | None,
        typer.Option("--filter", "-k", metavar="TEXT", help="Select cases by operator or name."),
    ] = None,
    reasons: Annotated[
        bool, typer.Option("--reasons", help="Say why each case fails or needs a fallback.")
    ] = False,
    table: Annotated[
        Path | None,
        typer.Option(metavar="FILE.md", help="Write the tables to this page's 'Results' section."),
    ] = None,
    jobs: Annotated[
        int, typer.Option("--jobs", "-j", min=0, help="Worker processes; 0 means one per core.")
    ] = 0,
    timeout: Annotated[int, typer.Option(min=1, max=86400, help="Seconds allowed per case.")] = 300,
) -> None:
    """Run ONNX's test suite on each provider, and count the cases that it passes.

    A case that fails on the provider alone is run again with the fallbacks.

    \b
    Examples:
      mortise conformance -p simd,opencl --table results.md
      mortise conformance -p simd -o isa=sse -k Conv -k test_resize --reasons
    """
    from mortise.adapters.conformance import report
    from mortise.adapters.conformance.cases import load_cases, operators_of

    requests = options.provider_requests(providers, provider_options)
    for name, chosen in requests:
        registry.find(name)(chosen)  # Report a wrong option once, instead of in every case.
    if table is not None:
        table.open("a").close()  # Report a wrong path now, instead of after the long run.
    options.ignore_preferred_providers()
    with working("generating the cases"):
        suite = load_cases()
    operators = operators_of(suite)
    cases = _select(suite, operators, filters or [""])
    results = {
        options.short_name(request[0]): _test(request, cases, jobs or host.usable_cores(), timeout)
        for request in requests
    }
    if reasons:
        _show_reasons(results)
    totals = report.totals(cases, results)
    show_table(totals[0], totals[1:], labels=2)
    if table is not None:
        write_results(table, cases, operators, results)


def _select(
    suite: Sequence["Case"], operators: Mapping[str, str], filters: Sequence[str]
) -> list["Case"]:
    chosen = set()
    for text in filters:
        names = [x.name for x in suite if text in x.name or text == operators.get(x.name)]
        if not names:
            raise InvalidArgument(f"{text!r} is neither an operator nor part of a case's name")
        chosen.update(names)
    return [case for case in suite if case.name in chosen]


def _test(request: Request, cases: Sequence["Case"], jobs: int, timeout: int) -> "Failures":
    from mortise.adapters.conformance.cases import Setup
    from mortise.adapters.conformance.report import Failure
    from mortise.adapters.conformance.workers import run_cases

    def failures(chosen: Sequence["Case"], *, fallback: bool) -> dict[str, str]:
        outcomes = run_cases(chosen, Setup([request], fallback), jobs, timeout)
        title = f"{options.short_name(request[0])} {'with the fallbacks' if fallback else 'alone'}"
        shown = progress(outcomes, title, len(chosen))
        return {case.name: why for case, why in zip(chosen, shown, strict=True) if why}

    alone = failures(cases, fallback=False)
    with_fallbacks = failures([case for case in cases if case.name in alone], fallback=True)
    return {name: Failure(reason, with_fallbacks.get(name)) for name, reason in alone.items()}


def _show_reasons(results: Mapping[str, "Failures"]) -> None:
    for provider, failures in results.items():
        for name, failure in failures.items():
            verdict = "fails" if failure.with_fallback else "needs a fallback"
            say(f"{provider}: {name} {verdict}: {failure.reason}")
            if failure.with_fallback not in (None, failure.reason):
                say(f"  with the fallbacks: {failure.with_fallback}")


def write_results(
    page: Path,
    cases: Sequence["Case"],
    operators: Mapping[str, str],
    results: Mapping[str, "Failures"],
) -> None:
    from mortise.adapters.conformance import report

    paragraphs = [
        f"These results are for onnx {version('onnx')} and onnxruntime {version('onnxruntime')}.",
        markdown.table(report.totals(cases, results)),
        "The next table counts, for each operator, the node cases that pass on the provider's own "
        "kernels. A number in brackets counts further cases that pass with the fallbacks.",
        markdown.table(report.by_operator(cases, operators, results)),
    ]
    markdown.write_section(page, "Results", paragraphs)
