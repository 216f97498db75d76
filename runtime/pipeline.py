"""Runs compiled partitions in order, and passes values between them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from mortise.compiler.errors import Declined, DeviceFault
from mortise.providers import Executable, Graph, Tensor, raise_if_cancelled
from mortise.providers.run_state import current_run
from mortise.providers.tensors import HOST, NotShareable
from mortise.providers.tensors.bound import coincide, is_elastic, on_host
from mortise.runtime.edges import fits_a_handle, handle_for, settle
from mortise.runtime.overlaps import overlapping_inputs
from mortise.runtime.recovery import Recovery
from mortise.runtime.steps import FAILURES, PipelineStep, as_declined


def _picker(slots: list[int]) -> Callable[[list[Any]], list[Any]]:
    """A function that lists the values in these slots. A slice is the quickest, if one does."""
    first = slots[0] if slots else 0
    if slots == list(range(first, first + len(slots))):
        return itemgetter(slice(first, first + len(slots)))
    return partial(_picked, slots)


def _picked(slots: list[int], values: list[Any]) -> list[Any]:
    return [values[slot] for slot in slots]


class Pipeline(Executable):
    """Unlike a provider's executable, it takes handles of any context, which may overlap."""

    def __init__(
        self, steps: list[PipelineStep], graph: Graph, returned: list[str], recovery: Recovery
    ) -> None:
        self._recovery = recovery
        self.steps, self._inputs, self._outputs = steps, graph.inputs, graph.outputs
        self._makers = {name: step for step in steps for name in step.outputs}
        needed = set(graph.outputs)
        for number, step in reversed(list(enumerate(steps))):
            step.number = number
            step.finished = set(step.inputs) - needed
            needed.update(step.inputs)
            for name in step.inputs:
                maker, known = self._makers.get(name), graph.types[name]
                on_device = maker and not (maker.home is step.home is HOST)
                if maker and on_device and known.dtype is not None and fits_a_handle(known):
                    maker.resident[name] = known.dtype
        # Control flow may hand a value on under another name, without copying it.
        self._forwarded = {name for step in steps if not step.provider for name in step.inputs}
        self._devices = {step.home for step in steps} - {HOST}
        self._has_residents = any(step.resident for step in steps)
        self._constants = {n: w.array() for n, w in graph.constants.items() if n in needed}
        for array in self._constants.values():
            array.flags.writeable = False
        self._passed_through = {*graph.inputs, *self._constants}.intersection(returned)
        self._needs_walk = self._has_residents or bool(self._passed_through)

        self.is_one_host_step = (
            len(steps) == 1
            and steps[0].takes_handles
            and not self._devices
            and not self._needs_walk
        )
        # Most runs keep their values in a list, because `_walk` costs as much as a small step.
        names = [*graph.inputs, *self._constants, *(x for step in steps for x in step.outputs)]
        slots = {name: slot for slot, name in enumerate(names)}
        self._route = [
            (step, _picker([slots[x] for x in step.inputs]), [slots[x] for x in step.finished])
            for step in steps
        ]
        self._pick_outputs = _picker([slots[name] for name in graph.outputs])
        self._constant_values, self._slot_count = list(self._constants.values()), len(names)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        state = current_run.get()
        if self._needs_walk or (state and state.is_observed):
            return self._walk(self._values(inputs), {}, handles=self._has_residents)
        values = [*inputs, *self._constant_values]
        for step, pick_inputs, finished in self._route:
            if state:
                raise_if_cancelled()
            failure = None
            try:
                values += step.executable.run(pick_inputs(values))
            except FAILURES as error:
                if not isinstance(declined := as_declined(error, step.provider), Declined):
                    raise
                failure = declined
            if failure:  # Out here, so that the caller's error does not carry it as its context.
                given = dict(zip(step.inputs, pick_inputs(values), strict=True))
                values += self._recovery.finish(step, failure, given, {})
            for slot in finished:
                values[slot] = None
        if len(values) != self._slot_count:
            raise ValueError("a provider gave another number of results than its graph has outputs")
        return self._pick_outputs(values)

    def run_bound(self, inputs: Sequence[Any], targets: Sequence[Tensor | None]) -> Sequence[Any]:
        values = self._values(inputs)
        bound = {name: x for name, x in zip(self._outputs, targets, strict=True) if x is not None}
        overlaps = overlapping_inputs(dict(zip(self._inputs, inputs, strict=True)), bound)
        places, detours = {}, {}
        for name, target in bound.items():
            try:
                places[name] = self._place(name, target, overlaps.get(name, ()), values)
            except NotShareable as refusal:
                detours[name] = str(refusal)
                if (maker := self._makers.get(name)) and maker.takes_handles:
                    places[name] = Tensor(target.dtype, None, maker.provider)
        results = self._walk(values, places, handles=True)
        for home in self._devices:
            home.finish()
        if detours:  # Last of all, since they may overwrite inputs.
            computed = dict(zip(self._outputs, results, strict=True))
            for name, why in detours.items():
                settle(computed[name], bound[name], name, why)
        return [bound.get(name, x) for name, x in zip(self._outputs, results, strict=True)]

    def _place(
        self, name: str, target: Tensor, overlapped: Sequence[str], values: dict[str, Any]
    ) -> Tensor:
        """The handle through which an output's maker writes to its target, if it can."""
        maker = self._makers.get(name)
        if maker is None or maker.provider is None:
            raise NotShareable("no provider computes it")
        if is_elastic(target) and (overlapped or target.context is not maker.home):
            raise NotShareable(f"it is made on {maker.home.name}, and wanted on {target.device}")
        place = handle_for(target, maker.provider)
        if overlapped:
            given, *others = overlapped
            is_last_reader = given in maker.finished and given not in self._forwarded
            can_update = maker.provider.capabilities.in_place_updates
            if others or not (can_update and is_last_reader and coincide(values[given], target)):
                raise NotShareable(f"its memory overlaps the input {given!r}")
            values[given] = place
        return place

    def _values(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return self._constants | dict(zip(self._inputs, inputs, strict=True))

    def _walk(
        self, values: dict[str, Any], places: Mapping[str, Tensor], *, handles: bool
    ) -> list[Any]:
        try:
            self._run_steps(values, places, handles=handles)
            if handles:
                for name in self._outputs:
                    if name not in places and isinstance(values[name], Tensor):
                        values[name] = on_host(values[name], name, "it is returned as an array")
        except DeviceFault as fault:
            # What earlier steps have left on a device may be lost, so they have to move as well.
            for step in self.steps:
                if step.home is not HOST and any(name in values for name in step.resident):
                    self._recovery.abandon(step, fault)
            raise
        for name in self._passed_through:  # Whoever gets a result may write to it.
            values[name] = copy.deepcopy(values[name])
        return [values[name] for name in self._outputs]

    def _run_steps(
        self, values: dict[str, Any], places: Mapping[str, Tensor], *, handles: bool
    ) -> None:
        state = current_run.get()
        for step in self.steps:
            raise_if_cancelled()
            failure = None
            try:
                if state and state.is_observed:
                    run = partial(step.run, values, places, handles=handles)
                    results = step.observe(state, values, run)
                else:
                    results = step.run(values, places, handles=handles)
            except Declined as declined:
                failure = declined
            if failure:  # Out here, so that the caller's error does not carry it as its context.
                results = self._recovery.finish(step, failure, values, places)
            values.update(zip(step.outputs, results, strict=True))
            for name in step.finished:
                del values[name]
