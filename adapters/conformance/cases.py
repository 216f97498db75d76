"""The cases of ONNX's test suite, each run and judged by ONNX's own `BackendTest`."""

import os
import re
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from unittest import mock

from onnx.backend.test import BackendTest, runner
from onnx.backend.test.case.test_case import TestCase as Case
from onnx.backend.test.loader import load_model_tests

from mortise.adapters.backend import Backend
from mortise.adapters.options import DISABLE_FALLBACK, SessionOptions
from mortise.compiler.errors import Unsupported
from mortise.runtime.selection import Request

__all__ = ["KINDS", "Case", "Setup", "failure_of", "load_cases", "operators_of", "run_case"]

KINDS = {"node": "node cases", "simple": "simple models", "real": "light models"}

_LONGEST_REASON = 160
_DRAWING = ("Bernoulli", "Multinomial", "Random")
_DRAWS = 8
"""A case that draws a few random bits has to pass so many times, since once can be luck."""


@dataclass(frozen=True)
class Setup:
    providers: Sequence[Request]
    fallback: bool


def load_cases() -> list[Case]:
    """All that need no download, which with today's onnx is all. Takes some ten seconds."""
    with warnings.catch_warnings(action="ignore"):  # Some overflow on purpose.
        kinds = (sorted(load_model_tests(kind=kind), key=lambda case: case.name) for kind in KINDS)
        cases = list(chain.from_iterable(kinds))
    return [case for case in cases if "://" not in (case.url or "")]


def operators_of(cases: Sequence[Case]) -> dict[str, str]:
    """By name, the operator that each node case tests. A case that spells out an operator's
    function body counts for that operator."""
    last = {case.name: case.model.graph.node[-1].op_type for case in cases if case.model}
    return {name: last.get(name.partition("_expanded")[0], own) for name, own in last.items()}


def run_case(case: Case, setup: Setup, backend: type[Backend] = Backend) -> None:
    """Raises unless the case passes, within the suite's own tolerances."""
    options = SessionOptions()
    options.add_session_config_entry(DISABLE_FALLBACK, str(int(not setup.fallback)))
    keywords = {case.name: {"providers": setup.providers, "sess_options": options}}
    # `BackendTest` would generate the whole suite again, in each worker and after each crash.
    with mock.patch.object(runner, "load_model_tests", lambda kind: [case] * (kind == case.kind)):
        tests = BackendTest(backend, test_kwargs=keywords).tests
    # A light model's data is written to ONNX_MODELS, where two workers would race for it.
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, ONNX_MODELS=folder):
        draws = case.model and any(n.op_type.startswith(_DRAWING) for n in case.model.graph.node)
        for _ in range(_DRAWS if draws else 1):
            tests(f"{case.name}_cpu").debug()


def failure_of(case: Case, setup: Setup) -> str | None:
    """Why the case fails, in one line; None if it passes."""
    try:
        with warnings.catch_warnings(action="ignore"):
            run_case(case, setup)
    except Exception as error:
        return _reason(error)[:_LONGEST_REASON].strip()
    return None


def _reason(error: Exception) -> str:
    text = str(error).strip()
    if isinstance(error, Unsupported) and (refusal := re.search(r"\w+Provider: (.*)", text)):
        return refusal[1]
    first_line = text.partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
