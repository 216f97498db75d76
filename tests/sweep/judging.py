"""Runs a case on our kernels alone, and compares.

| verdict | meaning |
|---|---|
| agreed | the same types, shapes and values |
| refused | both refuse |
| known | a difference that a family module declares |
| unclaimed | we leave the node to the fallbacks |
| unjudged | onnxruntime lacks the kernel or the feature, or crashes |
| fault | any other difference, a crash of ours, or an error that is not one of ours |
"""

import numpy as np

import mortise
from tests.harness import open_session
from tests.harness.guard_pages import guarded
from tests.harness.trials import FAULT
from tests.sweep import oracles
from tests.sweep.drawing import is_float
from tests.sweep.registry import THEY_REFUSE, VALUES, WE_REFUSE, declarations

_TOLERANCES = {
    "float64": (1e-6, 1e-7),  # Attributes are float32, and so are some of onnxruntime's constants.
    "float32": (1e-4, 1e-5),
    "float16": (4e-3, 2e-3),
    "bfloat16": (3e-2, 2e-2),
}
"""Relative and absolute. All other types have to be equal."""


def _mismatches(found, wanted):
    if not is_float(wanted.dtype):
        return np.asarray(found != wanted)
    relative, absolute = _TOLERANCES.get(wanted.dtype.name, (0, 0))
    close = np.isclose(found.astype(float), wanted.astype(float), relative, absolute, True)
    return np.asarray(~close)


def _differences(case, kind):
    found = declarations().differences
    return [x for x in found if case.operator in x.operators and kind in x.kinds]


def _excused(case, kind, detail):
    for difference in _differences(case, kind):
        if difference.within is None and np.any(difference.applies(case)):
            return "known", difference.name
    return FAULT, f"{kind}: {detail}"


def _compare(case, results, expected):
    verdict = "agreed", ""
    names = list(filter(None, case.outputs))
    for name, found, wanted in zip(names, results, expected, strict=True):
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            shown = [f"{x.dtype}{list(x.shape)}" for x in (found, wanted)]
            return _excused(case, VALUES, f"{name} is {shown[0]}, not {shown[1]}")
        wrong = _mismatches(found, wanted) & (not case.is_random)
        for difference in _differences(case, VALUES) if wrong.any() else ():
            excused = np.asarray(difference.applies(case), bool)
            if excused.ndim and name != names[0]:
                continue
            if difference.within is not None:
                gap = abs(found.astype(float) - wanted.astype(float))
                excused = excused & (gap <= difference.within)
            if (wrong & excused).any():
                wrong, verdict = wrong & ~excused, ("known", difference.name)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            counts = f"{wrong.sum()} of {wrong.size}"
            return FAULT, f"{VALUES}: {counts}; {name}{list(at)} is {found[at]}, not {wanted[at]}"
    return verdict


def _ours(provider, case):
    """Neither results nor a refusal, if we do not claim the node."""
    session = None
    try:
        session = open_session(provider, case.model(), threads=1)
        feeds = {name: guarded(x) for name, x in case.feeds.items()}
        return oracles.Opinion(session.run(None, feeds))
    except (mortise.MortiseError, MemoryError) as error:
        if session is None and isinstance(error, mortise.Unsupported):
            return oracles.Opinion(message=str(error))
        return oracles.Opinion(None, True, str(error))


@np.errstate(all="ignore")
def judge(provider, case, *, show=None):
    """The verdict, and what there is to say about it."""
    ours = _ours(provider, case)
    if ours.results is None and not ours.refuses:
        return "unclaimed", ours.message
    theirs = oracles.opinion(case)
    if show:
        show(ours, theirs)
    if theirs.results is None and not theirs.refuses:
        return "unjudged", theirs.message
    if ours.refuses and theirs.refuses:
        return "refused", ours.message
    if ours.refuses:
        return _excused(case, WE_REFUSE, ours.message)
    if theirs.refuses:
        return _excused(case, THEY_REFUSE, theirs.message[-300:])
    return _compare(case, ours.results, theirs.results)
