"""Builds small models, and runs them the same way on every provider."""

from tests.harness.building import Case, node_case, seeded, text_model, together
from tests.harness.running import (
    OPENCL,
    OUR_PROVIDERS,
    SIMD,
    check,
    open_session,
    oracle,
    run,
    run_each,
)

__all__ = [
    "OPENCL",
    "OUR_PROVIDERS",
    "SIMD",
    "Case",
    "check",
    "node_case",
    "open_session",
    "oracle",
    "run",
    "run_each",
    "seeded",
    "text_model",
    "together",
]
