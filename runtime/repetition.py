"""Repeats a bound run without analysing its tensors again.

A decoder binds its KV cache once, and then runs for every token with a few new inputs. Checking a
hundred tensors and their overlaps would take as long as a small model's arithmetic.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mortise.providers import Tensor
from mortise.providers.run_state import current_run, raise_if_cancelled
from mortise.providers.tensors import HOST
from mortise.providers.tensors.bound import extent_of
from mortise.providers.tensors.steady import SteadyTargets
from mortise.runtime.steps import FAILURES

if TYPE_CHECKING:
    from mortise.runtime.pipeline import Pipeline


class Repetition:
    """A run of one partition on the host, which wrote each target where it lay.

    It holds for as long as the same outputs, and the inputs that it has `kept`, stay bound as they
    were. All other inputs may change, and are checked in every run.
    """

    @classmethod
    def of(
        cls,
        pipeline: Pipeline,
        checks: Mapping[str, Callable[[Any], Any]],
        feeds: Mapping[str, Any],
        targets: Mapping[str, Tensor],
        outputs: Sequence[str],
    ) -> Repetition | None:
        """None unless a run with these arguments is just one call of one partition on the host."""
        if not pipeline.is_one_host_step or not SteadyTargets.suits(targets.values()):
            return None
        (step,) = pipeline.steps
        if step.provider is None or not step.provider.capabilities.in_place_updates:
            return None
        if not {*outputs, *targets} <= {*step.outputs} or not {*step.inputs} <= feeds.keys():
            return None
        repetition = cls(pipeline, checks, feeds, targets, outputs)
        given = (check(feeds[name]) for name, check, _ in repetition._changing)
        return repetition if all(map(repetition._is_apart, given)) else None

    def __init__(
        self,
        pipeline: Pipeline,
        checks: Mapping[str, Callable[[Any], Any]],
        feeds: Mapping[str, Any],
        targets: Mapping[str, Tensor],
        outputs: Sequence[str],
    ) -> None:
        (step,), written = pipeline.steps, set(map(id, targets.values()))
        self._pipeline = pipeline
        self._extents = sorted(extent_of(x) for x in targets.values() if x.nbytes)
        self.kept: dict[str, Tensor] = {}
        """The inputs that are updated in place."""
        for name, value in feeds.items():
            if id(value) in written and name in step.inputs:
                written.remove(id(value))  # Any further input with this tensor is then an overlap.
                self.kept[name] = value
        places = {name: number for number, name in enumerate(step.inputs)}
        self._changing = [(x, checks[x], places.get(x)) for x in feeds if x not in self.kept]
        self._inputs: list[Any] = list(map(self.kept.get, step.inputs))
        self._targets = SteadyTargets(map(targets.get, step.outputs), self._inputs)
        self._made = [(x, step.outputs.index(x)) for x in outputs if x not in targets]
        self._run = step.executable._bound_like(self._inputs, self._targets)

    def run(self, pipeline: Pipeline, feed: Callable[[str], Any]) -> dict[str, Any] | None:
        """The outputs that have no target; or None if the run needs the analysis after all."""
        state = current_run.get()
        if pipeline is not self._pipeline or (state and state.is_observed):
            return None
        if (blocks := self._targets.ready_blocks()) is None:
            return None
        inputs = self._inputs.copy()
        for name, check, place in self._changing:
            if not self._is_apart(value := check(feed(name))):
                return None
            if place is not None:
                inputs[place] = value
        raise_if_cancelled()
        try:
            results = self._run(inputs, self._targets)
        except FAILURES:
            return None
        del blocks  # Only now, in case another thread has freed a tensor meanwhile.
        return {name: results[number] for name, number in self._made}

    def _is_apart(self, value: Any) -> bool:
        """Whether it is plain memory of the host's that no target overlaps."""
        is_whole = isinstance(value, Tensor) and value.context is HOST and value.parent is None
        if not is_whole and type(value) is not np.ndarray:
            return False
        space, start, end = extent_of(value)
        before = bisect_left(self._extents, (space, max(end, start + 1)))
        return not before or self._extents[before - 1][2] <= start
