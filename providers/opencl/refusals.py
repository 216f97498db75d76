"""Kernels that a driver will not build or launch, and the smaller variants that replace them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from mortise.compiler.errors import DeviceFault
from mortise.compiler.sizes.symbolic import Size
from mortise.providers.opencl.driver.devices import DeviceInfo
from mortise.providers.opencl.kernels.configs import Config, TeamConfig
from mortise.providers.opencl.planning.plan import TunableOp
from mortise.providers.opencl.tuning.rules import Rule, possible_rules

_MOST_REFUSALS = 16
"""Each refusal compiles a stage again. A session that meets more gives the device up."""


class Choice(NamedTuple):
    """An op's variant, in terms that hold from one compilation to the next."""

    operation: str
    origins: tuple[str, ...]
    config: Config


class KernelRefused(DeviceFault):
    largest_groups: Mapping[Choice, int]
    """The choices that led to the kernel, each with the largest work-group still worth a try."""


class Refusals:
    """The variants that a session may not use."""

    def __init__(
        self,
        device: DeviceInfo,
        why_barred: Callable[[str, Config], str | None],
        retries: int = _MOST_REFUSALS,
    ) -> None:
        """`why_barred` gives the self-test's reason against an operation's variant, if any."""
        self._device, self.why_barred = device, why_barred
        self._refused: dict[tuple[str, tuple[str, ...]], dict[Config, str]] = {}
        self._largest_groups: dict[tuple[str, tuple[str, ...]], int] = {}
        self._retries = retries

    def note(self, refusal: KernelRefused) -> bool:
        """Bar the refused variants. True if it is worth compiling again."""
        for (operation, origins, config), most in refusal.largest_groups.items():
            op = operation, origins
            self._refused.setdefault(op, {})[config] = str(refusal)
            self._largest_groups[op] = min(most, self._largest_groups.get(op, most))
        self._retries -= 1
        return self._retries >= 0

    def rules_for(
        self, op: TunableOp, rules: Sequence[Rule], problem: Mapping[str, Size] | None = None
    ) -> list[Rule]:
        """The rules that a run could choose. Raises `DeviceFault` if some sizes have none left."""
        device, key = self._device, (op.operation, op.origins)
        # A routine has no rules, and its one variant is the default.
        uses = [rule.use for rule in rules if rule.operation == op.operation] or [TeamConfig()]
        barred = {use: why for use in uses if (why := self.why_barred(op.operation, use))}
        if key in self._refused:
            barred |= self._refused[key]
            device = replace(device, largest_group=self._largest_groups[key])
        allowed = [rule for rule in rules if rule.use not in barred] if barred else rules
        found = possible_rules(allowed, op.operation, problem or op.problem, device)
        last, own = found[-1], (x.use for x in allowed if x.operation == op.operation)
        if barred and (last.when or last.use not in own):
            raise DeviceFault(
                f"no {op.operation} kernel is left for {', '.join(op.origins) or 'a copy'}: "
                + list(barred.values())[-1]
            )
        return found
