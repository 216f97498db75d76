"""The variants that run where nothing has been measured: by vendor, then by kind of device."""

import math

from mortise.providers.opencl.driver.devices import DeviceInfo
from mortise.providers.opencl.kernels.configs import Teams
from mortise.providers.opencl.tuning.rules import Range, Rule


def up_to(most: int) -> Range:
    return 0, most


def at_least(least: int) -> Range:
    return least, math.inf


def default_rules(device: DeviceInfo) -> list[Rule]:
    return [
        Rule("map", Teams(64)),
        Rule("reduction", Teams(64), {"length": up_to(4096)}),
        Rule("reduction", Teams(64, 64)),
    ]
