"""The variants that run where nothing has been measured: by vendor, then by the problem's shape.

A rule that the device's limits rule out is passed over, so each list ends in ever smaller groups.
"""

import math
from dataclasses import replace

from mortise.providers.opencl.driver.devices import DeviceInfo
from mortise.providers.opencl.kernels.configs import (
    StripConfig,
    TeamConfig,
    TileConfig,
    TransposeConfig,
)
from mortise.providers.opencl.tuning.rules import Range, Rule

LARGE = TileConfig(128, 128, 16, 8, 8)
"""64 sums for each 16 values read from local memory: this is what nears a large GPU's peak."""
MEDIUM = TileConfig(64, 64, 16, 4, 4)
NARROW = TileConfig(128, 32, 16, 4, 4)
FLAT = TileConfig(16, 64, 16, 2, 4)
SMALL = TileConfig(32, 32, 8, 4, 4)

_MANY_REGISTERS = ("nvidia", "advanced micro devices", "amd")
"""These give a work-item over a hundred. Elsewhere 64 sums would spill."""
_MOBILE = ("arm", "qualcomm", "imagination", "broadcom")


def _up_to(most: int) -> Range:
    return 0, most


def _from(least: int) -> Range:
    return least, math.inf


_YES, _NO = (1, 1), (0, 0)


def default_rules(device: DeviceInfo) -> list[Rule]:
    if device.is_cpu:
        return _CPU + _LAST_RESORTS
    vendor = device.vendor.lower()
    is_mobile = vendor.startswith(_MOBILE)
    group = 64 if is_mobile else 256
    tile = SMALL if is_mobile else MEDIUM
    return [
        Rule("map", TransposeConfig(group, 32 if group > 64 else 16), {"strided": _YES}),
        Rule("map", TeamConfig(group)),
        *_reductions(group, device.compute_units),
        *_products(group, tile, device.compute_units, large=vendor.startswith(_MANY_REGISTERS)),
        Rule(
            "depthwise",
            StripConfig(group, 4),
            {"outputs": _from(16 * group * device.compute_units)},
        ),
        Rule("depthwise", StripConfig(group, 1)),
        Rule("attention", TileConfig(1, 64, 16, 1, 1), {"rows": _up_to(2)}),
        Rule("attention", tile, {"rows": _from(256)}),
        Rule("attention", TileConfig(32, 64, 16, 2, 4) if group > 64 else SMALL),
        *_LAST_RESORTS,
    ]


def _reductions(group: int, units: int) -> list[Rule]:
    several = {"passes": _from(2)}
    return [
        Rule("reduction", TeamConfig(group), {"length": _up_to(16)}),
        Rule(
            "reduction", TeamConfig(group), {"strided": _YES, "outputs": _from(4 * group * units)}
        ),
        Rule("reduction", TeamConfig(group, group // 16), {"strided": _YES}),
        Rule("reduction", TeamConfig(group, 32, 8), several),
        Rule("reduction", TeamConfig(group, 64, 16), several),
        Rule("reduction", TeamConfig(group, group, 32), several),
        Rule("reduction", TeamConfig(group, 32), {"length": _up_to(1024)}),
        Rule("reduction", TeamConfig(group, group)),
    ]


def _products(group: int, tile: TileConfig, units: int, *, large: bool) -> list[Rule]:
    """A tile is chosen once there is one for each compute unit; short of that, sums are split."""
    full = tile.rows * tile.columns * units
    lines = {"rows": _up_to(2), "strided": _YES}
    few = {"outputs": _up_to(16 * units), "length": _from(256)}
    long = {"length": _from(512)}
    wide = {"rows": _from(96), "columns": _from(96), "outputs": _from(128 * 128 * units)}
    return [
        Rule("product", TeamConfig(group), {"length": _up_to(4)}),
        Rule("product", TeamConfig(group), {"columns": _up_to(3), "length": _up_to(64)}),
        Rule("product", TeamConfig(group, 32), {"columns": _up_to(3)}),
        Rule("product", TeamConfig(group, group // 4), {**lines, **few}),
        Rule("product", TeamConfig(group, group // 8), lines),
        Rule("product", TeamConfig(group, 32), {"rows": _up_to(2), "strided": _NO}),
        *[Rule("product", LARGE, wide)] * large,
        *[Rule("product", NARROW, {"columns": _up_to(32), "outputs": _from(full)})] * large,
        Rule("product", tile, {"rows": _from(33), "outputs": _from(full)}),
        Rule(
            "product",
            replace(tile, splits=4),
            {"rows": _from(33), **long, "outputs": _from(full // 4)},
        ),
        Rule("product", replace(FLAT, splits=8), {**long, "outputs": _up_to(full // 4)}),
        Rule("product", FLAT),
    ]


# On a CPU, work-items share only long rows. Rules are few, since its driver compiles slowly.
_CPU = [
    Rule("map", TeamConfig(64)),
    Rule("reduction", TeamConfig(64), {"length": _up_to(1024)}),
    Rule("reduction", TeamConfig(64, 64)),
    Rule("product", TeamConfig(64), {"rows": _up_to(3), "length": _up_to(4096)}),
    Rule("product", TeamConfig(64), {"columns": _up_to(3), "length": _up_to(4096)}),
    Rule("product", TeamConfig(64), {"outputs": _up_to(1024), "length": _up_to(256)}),
    Rule("product", TileConfig(64, 64, 16, 4, 16)),
    Rule("depthwise", StripConfig(64, 4)),
    Rule("attention", TileConfig(16, 32, 8, 1, 8)),
]

_LAST_RESORTS = [
    *(Rule(name, TeamConfig(group)) for name in ("map", "reduction") for group in (64, 16, 1)),
    Rule("product", SMALL),
    *(Rule("product", TeamConfig(group)) for group in (16, 1)),
    *(Rule("depthwise", StripConfig(group, 1)) for group in (64, 16, 1)),
    *(Rule("attention", TileConfig(side, side, side, 1, 1)) for side in (8, 4, 1)),
]
