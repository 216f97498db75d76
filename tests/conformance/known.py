"""The cases of ONNX's suite that are known to fail, and the setups that the suite runs in.

`python -m tests.conformance.known` runs the suite, and rewrites the list and the docs' table.
"""

import json
import textwrap
import tomllib
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from mortise.adapters.conformance.cases import Setup, load_cases, operators_of
from mortise.adapters.conformance.report import Failure
from mortise.adapters.conformance.workers import run_cases
from mortise.cli.conformance import write_results
from mortise.cli.shared import options
from mortise.cli.shared.display import progress
from mortise.providers import registry

FILE = Path(__file__).with_name("known_failures.toml")
PAGE = Path(__file__).parents[2] / "docs/conformance.md"
HEADER = """\
# Written by `make conformance`, which keeps the reasons that start with "Note:". A section names
# setups, and holds reason = cases. A case that is listed has to fail, and any other has to pass.
"""
BY_HAND = "Note:"

PROVIDERS = {options.short_name(name): name for name in (registry.SIMD, registry.OPENCL)}
HELPED = "+fallbacks"
SETUPS = {
    short + suffix: Setup([(name, {})], fallback=bool(suffix))
    for short, name in PROVIDERS.items()
    for suffix in ("", HELPED)
}


def names_for(setup, names, known):
    """The fallbacks are tried only on the cases that a provider fails alone."""
    alone = setup.removesuffix(HELPED)
    return [name for name in names if setup == alone or (alone, name) in known]


def parse(text):
    """The reasons, by (setup, case)."""
    return {
        (setup, f"test_{name}"): reason
        for setups, section in tomllib.loads(text).items()
        for reason, names in section.items()
        for name in names.split()
        for setup in setups.split()
    }


def render(reasons):
    sharers = defaultdict(list)
    for (setup, name), reason in reasons.items():
        sharers[reason, name].append(setup)
    sections = defaultdict(lambda: defaultdict(list))
    for (reason, name), setups in sorted(sharers.items()):
        sections[" ".join(sorted(setups))][reason].append(name.removeprefix("test_"))
    text = HEADER
    for setups, section in sorted(sections.items()):
        text += f'\n["{setups}"]\n'
        for reason, names in section.items():
            lines = textwrap.indent(
                textwrap.fill(" ".join(names), 94, break_long_words=False), "  "
            )
            text += f'{json.dumps(reason, ensure_ascii=False)} = """\n{lines}"""\n'
    return text


def record(
    providers: Annotated[list[str] | None, typer.Argument(help="Simd, OpenCL or both.")] = None,
    listed: Annotated[bool, typer.Option("--listed", help="Only the listed cases.")] = False,
    text: Annotated[str, typer.Option("-k", help="Only the names with this text.")] = "",
    jobs: Annotated[int, typer.Option("--jobs", "-j")] = 2,
):
    """Run the suite, or a part of it, and update what is known of that part."""
    options.ignore_preferred_providers()
    cases = {case.name: case for case in load_cases()}
    old = parse(FILE.read_text("utf-8"))
    known = {key: reason for key, reason in old.items() if key[1] in cases}
    for provider in providers or PROVIDERS:
        names = [x for x in cases if text in x and (not listed or (provider, x) in known)]
        for setup in (provider, provider + HELPED):
            for name in names:
                known.pop((setup, name), None)
            chosen = names_for(setup, names, known)
            outcomes = run_cases([cases[name] for name in chosen], SETUPS[setup], jobs)
            for name, why in zip(chosen, progress(outcomes, setup, len(chosen)), strict=True):
                if why:
                    before = old.get((setup, name), "")
                    known[setup, name] = before if before.startswith(BY_HAND) else why
                if bool(why) != ((setup, name) in old):
                    print(f"{setup}: {name} {f'now fails: {why}' if why else 'now passes'}")
        FILE.write_text(render(known), "utf-8")
    suite = list(cases.values())
    write_results(PAGE, suite, operators_of(suite), failures_by_provider(known))


def failures_by_provider(known):
    return {
        provider: {
            name: Failure(reason, known.get((provider + HELPED, name)))
            for (setup, name), reason in known.items()
            if setup == provider
        }
        for provider in PROVIDERS
    }


if __name__ == "__main__":
    typer.run(record)
