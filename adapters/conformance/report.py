"""Counts what a provider passed on its own kernels apart from what a fallback passed for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mortise.adapters.conformance.cases import KINDS, Case


@dataclass(frozen=True)
class Failure:
    """Of a case with fallback disabled."""

    reason: str
    with_fallback: str | None
    """Why it fails with the fallbacks too; None if it then passes."""


Failures = Mapping[str, Failure]
"""One provider's, by case."""

Table = list[list[str]]
"""The first row is the header."""


def totals(cases: Sequence[Case], results: Mapping[str, Failures]) -> Table:
    rows = [["provider", "kind", "cases", "own kernels", "through fallback", "failed"]]
    for provider, failures in results.items():
        for kind, title in KINDS.items():
            if names := [case.name for case in cases if case.kind == kind]:
                rows.append([provider, title, *map(str, (len(names), *_count(names, failures)))])
    return rows


def by_operator(
    cases: Sequence[Case], operators: Mapping[str, str], results: Mapping[str, Failures]
) -> Table:
    groups: dict[str, list[str]] = {}
    for case in cases:
        if case.name in operators:
            groups.setdefault(operators[case.name], []).append(case.name)
    rows = [["operator", "cases", *results]]
    for operator, names in sorted(groups.items()):
        counts = [_count(names, failures) for failures in results.values()]
        cells = [f"{own} (+{helped})" if helped else str(own) for own, helped, _ in counts]
        rows.append([operator, str(len(names)), *cells])
    return rows


def _count(names: Sequence[str], failures: Failures) -> tuple[int, int, int]:
    """How many passed on the provider's own kernels, passed through fallback, and failed."""
    missed = [failures[name] for name in names if name in failures]
    helped = sum(failure.with_fallback is None for failure in missed)
    return len(names) - len(missed), helped, len(missed) - helped
