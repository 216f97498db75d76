"""Runs seeds of operators in a worker process, which is restarted if a case ends it."""

from tests.harness import trials
from tests.sweep import judging, oracles
from tests.sweep.drawing import draw_case

_SECONDS = 30


def sweep(provider, operators, seeds, *, verbose=False):
    """Each operator and seed, with its verdict and the details."""
    pairs = [(operator, seed) for seed in seeds for operator in operators]

    def trial(number, if_killed):
        case = draw_case(*pairs[number])
        if_killed(trials.FAULT, str(case))

        def show(ours, theirs):
            for name, value in {**case.inputs, "ours": ours, "theirs": theirs}.items():
                print(f"{name} = {value!r}", flush=True)

        try:
            verdict, detail = judging.judge(provider, case, show=show if verbose else None)
        except Exception as error:
            error.add_note(str(case))
            raise
        return verdict, f"{case}\n    {detail}"

    oracles.warm_up()
    for number, verdict, detail in trials.outcomes(trial, range(len(pairs)), _SECONDS):
        yield *pairs[number], verdict, detail
