"""Runs a mutant, and judges the result by onnxruntime's and `onnx.reference`'s.

| verdict | meaning |
|---|---|
| refused | one of our errors, or a `MemoryError` |
| right | the answer of either judge |
| unjudged | an answer, where neither judge has one |
| disputed | another answer, where the judges do not share one or an input is not finite |
| fault | a crash, a foreign error, or an answer other than the one that the judges share |
"""

import warnings
from collections import deque

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import mortise
from tests.harness import open_session, oracle
from tests.harness.guard_pages import guarded
from tests.harness.trials import FAULT

_TOLERANCES = {"float16": 5e-3, "bfloat16": 4e-2}
_MOST_JUDGED_ELEMENTS = 1 << 20

RELATIVES = 100
"""So many seeds in a row mutate one model. Their sessions are kept, and so share kernels."""
_sessions = deque(maxlen=RELATIVES)


def describe(case):
    def array(x):
        telling = x.ravel() if x.size <= 4 else x[~(abs(x.astype(float)) < 100)][:4]
        return f"{x.dtype}{list(x.shape)}" + (f" with {telling}" if telling.size else "")

    def node(n):
        given = [f"{a.name}={helper.get_attribute_value(a)}" for a in n.attribute if not a.g.node]
        return f"{','.join(n.output)} = {n.op_type}({', '.join([*n.input, *given])})"

    graph = case.model.graph
    values = [f"{name}: {array(x)}" for name, x in case.feeds.items()]
    values += [f"{x.name}: constant {array(numpy_helper.to_array(x))}" for x in graph.initializer]
    return "; ".join(
        [f"opset {case.model.opset_import[0].version}", *map(node, graph.node), *values]
    )


def _agree(found, wanted):
    if isinstance(found, list) or isinstance(wanted, list):
        return (
            type(found) is type(wanted)
            and len(found) == len(wanted)
            and all(map(_agree, found, wanted))
        )
    found, wanted = np.asarray(found), np.asarray(wanted)
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return False
    if "float" not in found.dtype.name:
        return np.array_equal(found, wanted)
    tolerance = _TOLERANCES.get(found.dtype.name, 1e-4)
    found, wanted = found.astype(float), wanted.astype(float)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
    return np.allclose(found, wanted, tolerance, tolerance * min(scale, 100), equal_nan=True)


def _is_finite(case):
    """Both judges lose a NaN here and there, as in MaxPool, where NumPy would keep it."""
    arrays = *case.feeds.values(), *map(numpy_helper.to_array, case.model.graph.initializer)
    return all(np.isfinite(x.astype(float)).all() for x in arrays)


def _reference(case):
    return ReferenceEvaluator(case.model).run(None, case.feeds)


def _opinion(judge, case):
    try:
        with warnings.catch_warnings(action="ignore"):
            return judge(case)
    except Exception:
        return None


def trial(provider, case, if_killed, *, at_end):
    name = describe(case)
    if_killed(FAULT, name)
    feeds = {key: guarded(x, at_end=at_end) for key, x in case.feeds.items()}
    try:
        session = open_session(provider, case.model, threads=1)
        found = session.run(None, feeds)
    except (mortise.MortiseError, MemoryError) as error:
        return "refused", f"{name}\n    {error}"
    except Exception as error:
        error.add_note(name)
        raise
    if_killed("unjudged", name)  # The judges have crashes of their own.
    if any(getattr(x, "size", 0) > _MOST_JUDGED_ELEMENTS for x in found):
        return "unjudged", name
    _sessions.append(session)
    opinions = []
    for judge in (oracle, _reference):
        if (opinion := _opinion(judge, case)) is not None:
            if _agree(found, opinion):
                return "right", name
            opinions.append(opinion)
    if not opinions:
        return "unjudged", name
    is_settled = len(opinions) == 2 and _agree(*opinions) and _is_finite(case)
    return FAULT if is_settled else "disputed", name
