"""Rules say which variant of a kernel to use for which sizes. The first that applies wins."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mortise.compiler.sizes.symbolic import Size, floor_of
from mortise.providers.opencl.driver.devices import DeviceInfo
from mortise.providers.opencl.driver.features import SUB_GROUPS
from mortise.providers.opencl.kernels import attention
from mortise.providers.opencl.kernels.configs import (
    Config,
    ImageConfig,
    RegisterConfig,
    StripConfig,
    TeamConfig,
    TileConfig,
    TransposeConfig,
)


class Operation(NamedTuple):
    sizes: tuple[str, ...]
    kernels: tuple[type[Config], ...]


OPERATIONS = {
    "map": Operation(("outputs", "strided"), (TeamConfig, TransposeConfig)),
    "reduction": Operation(("outputs", "length", "strided", "passes"), (TeamConfig,)),
    "product": Operation(
        ("rows", "columns", "length", "outputs", "strided"),
        (TileConfig, TeamConfig, RegisterConfig, ImageConfig),
    ),
    "depthwise": Operation(("outputs", "width", "length"), (StripConfig,)),
    "attention": Operation(("heads", "rows", "length", "columns"), (TileConfig,)),
}

Range = tuple[float, float]
"""The least and the greatest value."""


@dataclass(frozen=True)
class Rule:
    operation: str
    use: Config
    when: Mapping[str, Range] = field(default_factory=dict)

    def covers(self, problem: Mapping[str, int]) -> bool:
        return all(low <= problem[name] <= high for name, (low, high) in self.when.items())


def fits(operation: str, config: Config, device: DeviceInfo) -> bool:
    nbytes = config.local_bytes
    if operation == "attention" and isinstance(config, TileConfig):
        if config.slices > 1:
            return False
        nbytes = attention.local_bytes(config, has_shuffles=SUB_GROUPS in device.feature_names)
    return config.group <= device.largest_group and nbytes <= device.local_bytes


def possible_rules(
    rules: Iterable[Rule], operation: str, problem: Mapping[str, Size], device: DeviceInfo
) -> list[Rule]:
    """The rules that some run could choose, with only the conditions that are still open."""
    found = []
    for rule in rules:
        if rule.operation != operation or not fits(operation, rule.use, device):
            continue
        ranges = dict(rule.when)
        for name, most in rule.use.limits.items():
            if name in problem:
                low, high = ranges.get(name, (0, math.inf))
                ranges[name] = low, min(high, most)
        still_open = {}
        for name, (low, high) in ranges.items():
            size = problem[name]
            least, greatest = floor_of(size), size if isinstance(size, int) else math.inf
            if greatest < low or least > high:
                break
            if least < low or greatest > high:
                still_open[name] = low, high
        else:
            found.append(replace(rule, when=still_open))
            if not still_open:
                break
    while len(found) > 1 and found[-2].use == found[-1].use:
        del found[-2]
    return found or [Rule(operation, TeamConfig())]
