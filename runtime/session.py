"""A model, placed on its providers and ready to run."""

from collections.abc import Mapping, Sequence
from typing import Any

from mortise.compiler.errors import InvalidArgument
from mortise.providers import Executable, Provider
from mortise.runtime.execution import compile_plan
from mortise.runtime.feeds import InputCheck
from mortise.runtime.loading.model import Model
from mortise.runtime.loading.types import TypeInference
from mortise.runtime.partitioning.partitioner import partition
from mortise.runtime.partitioning.placement import Placement, placement_of

_MOST_OVERRIDE_SETS = 8


class Session:
    def __init__(self, model: Model, providers: Sequence[Provider], *, may_fall_back: bool) -> None:
        TypeInference(model.opsets, providers).run(model.graph, model.inputs)
        self.providers = providers
        self.metadata = model.metadata
        self.inputs = {n: t for n, t in model.inputs.items() if n not in model.defaults}
        self.overridable = {n: t for n, t in model.inputs.items() if n in model.defaults}
        self.outputs = {
            name: declared if declared.is_known else model.graph.types[name]
            for name, declared in model.outputs.items()
        }
        self._defaults = model.defaults
        self._plan = partition(model.graph, providers, may_fall_back=may_fall_back)
        self._checks = {name: InputCheck(name, known) for name, known in model.inputs.items()}
        self._required = [(name, self._checks[name]) for name in self.inputs]
        self._numbers = {name: number for number, name in enumerate(model.graph.outputs)}
        self._executable = compile_plan(self._plan, self._defaults)
        self._with_overrides: dict[tuple[str, ...], Executable] = {}

    def placement(self) -> Placement:
        return placement_of(self._plan)

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        numbers = self._output_numbers(output_names) if output_names else None
        if feeds.keys() == self.inputs.keys():
            results = self._executable.run([check(feeds[name]) for name, check in self._required])
        else:
            results = self._run_irregular(feeds)
        return list(results) if numbers is None else [results[number] for number in numbers]

    def _output_numbers(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise InvalidArgument(f"output names come as a list: [{names!r}]")
        try:
            return [self._numbers[name] for name in names]
        except KeyError as error:
            known = list(self.outputs)
            raise InvalidArgument(
                f"the model has no output {error}; its outputs: {known}"
            ) from None

    def _run_irregular(self, feeds: Mapping[str, Any]) -> Sequence[Any]:
        """For feeds that override initializers, leave out optionals, or are wrong."""
        for name in feeds:
            if name not in self._checks:
                raise InvalidArgument(
                    f"input {name!r} was given, but the model wants {list(self.inputs)}"
                )
        for name, known in self.inputs.items():
            if name not in feeds and known.kind != "optional":
                raise InvalidArgument(
                    f"input {name!r} is missing: {list(feeds)} came, but the model wants "
                    f"{list(self.inputs)}"
                )
        names = tuple(name for name in self._checks if name in feeds or name in self.inputs)
        executable = (
            self._with_overrides.get(names) if names != tuple(self.inputs) else self._executable
        )
        if executable is None:
            defaults = {
                name: weight for name, weight in self._defaults.items() if name not in feeds
            }
            executable = compile_plan(self._plan, defaults)
            kept = list(self._with_overrides.items())[1 - _MOST_OVERRIDE_SETS :]
            self._with_overrides = dict([*kept, (names, executable)])
        return executable.run([self._checks[name](feeds.get(name)) for name in names])
