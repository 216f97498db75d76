"""Checks many nodes with one model, since building a program costs more than running it."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import mortise
from tests.harness import SIMD, Case, check, oracle, run, together


def floats(values):
    return np.array(values, np.float32)


def check_each(provider, *rows, **tolerances):
    """A row is a case and its expected outputs, or a case alone, which onnxruntime judges."""
    rows = [(row, *oracle(row)) if isinstance(row, Case) else row for row in rows]
    expected = [output for row in rows for output in row[1:]]
    check(provider, together(*(row[0] for row in rows)), *expected, **tolerances)


def by_reference(case):
    """A row that `onnx.reference` judges."""
    return case, *ReferenceEvaluator(case.model).run(None, case.feeds)


def refused(case, message, provider=SIMD):
    with pytest.raises(mortise.InvalidArgument, match=message):
        run(provider, case)
