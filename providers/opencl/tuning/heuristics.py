"""The variants that run where nothing has been measured: by vendor, then by the problem's shape.

A rule that the device's limits rule out is passed over, so each list ends in ever smaller groups.
"""

import math
from dataclasses import replace

from mortise.providers.opencl.driver.devices import DeviceInfo
from mortise.providers.opencl.kernels.configs import (
    ImageConfig,
    RegisterConfig,
    StripConfig,
    TeamConfig,
    TileConfig,
    TransposeConfig,
)
from mortise.providers.opencl.tuning.rules import Range, Rule

LARGE = TileConfig(128, 128, 8, 8, 8, stages=2)
"""64 sums for each 16 values read from local memory: this is what nears a large GPU's peak."""
MEDIUM = TileConfig(64, 64, 16, 8, 4, stages=2)
NARROW = TileConfig(128, 32, 16, 8, 4)
SLICED = TileConfig(32, 64, 16, 8, 4, slices=4)
DEEP = TileConfig(32, 32, 16, 8, 4, slices=8)
"""With few outputs, a work-item keeps its 32 sums, and takes only a part of their terms."""
LIGHT = TileConfig(64, 64, 16, 4, 4)
"""On Intel's GPUs, 32 sums and their totals would spill."""
SMALL = TileConfig(32, 32, 8, 4, 4)
MALI = RegisterConfig(32, 32, 4, 4)
ADRENO = ImageConfig(64, 32, 4, 4)
LONG_ATTENTION = TileConfig(64, 64, 32, 8, 4)
ATTENTION = TileConfig(32, 64, 32, 4, 4)

_MANY_REGISTERS = ("nvidia", "advanced micro devices", "amd")
"""These vendors give a work-item over a hundred registers. Elsewhere 64 sums would spill."""
_MOBILE = ("arm", "qualcomm", "imagination", "broadcom")
_INTEL_UNITS = 4
"""Intel counts execution units, of which this many hold the work of one compute unit elsewhere."""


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
    units = device.compute_units
    if vendor.startswith(_MANY_REGISTERS):
        tiles = _for_many_registers(units, ATTENTION.depth if vendor.startswith("nvidia") else 16)
    elif is_mobile:
        tile = ADRENO if vendor.startswith("qualcomm") else MALI
        tiles = [Rule("product", tile), Rule("product", MALI), Rule("attention", SMALL)]
    else:
        tiles = _for_few_registers(units // _INTEL_UNITS if vendor.startswith("intel") else units)
    return [
        Rule("map", TransposeConfig(group, 32 if group > 64 else 16), {"strided": _YES}),
        Rule("map", TeamConfig(group)),
        *_reductions(group, units),
        *_thin_products(group, units),
        Rule("depthwise", StripConfig(group, 4), {"outputs": _from(16 * group * units)}),
        Rule("depthwise", StripConfig(group, 1)),
        Rule("attention", TileConfig(1, 64, 16, 1, 1), {"rows": _up_to(2)}),
        *tiles,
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


def _thin_products(group: int, units: int) -> list[Rule]:
    lines = {"rows": _up_to(2), "strided": _YES}
    few = {"outputs": _up_to(16 * units), "length": _from(256)}
    return [
        Rule("product", TeamConfig(group), {"length": _up_to(4)}),
        Rule("product", TeamConfig(group), {"columns": _up_to(3), "length": _up_to(64)}),
        Rule("product", TeamConfig(group, 32), {"columns": _up_to(3)}),
        Rule("product", TeamConfig(group, group // 4), {**lines, **few}),
        Rule("product", TeamConfig(group, group // 8), lines),
        Rule("product", TeamConfig(group, 32), {"rows": _up_to(2), "strided": _NO}),
    ]


def _fills(tile: TileConfig, count: float) -> dict[str, Range]:
    """The condition that the outputs fill at least `count` tiles."""
    return {"outputs": _from(int(count * tile.rows * tile.columns))}


def _for_many_registers(units: int, depth: int) -> list[Rule]:
    """The largest tile that keeps most units busy. Only the longest of few sums are split.

    `depth` is that of attention's tiles.
    """
    return [
        Rule("product", LARGE, {"rows": _from(96), "columns": _from(96), **_fills(LARGE, units)}),
        Rule("product", NARROW, {"columns": _up_to(32), **_fills(NARROW, units)}),
        Rule("product", MEDIUM, {"rows": _from(33), **_fills(MEDIUM, 2 * units)}),
        Rule(
            "product", MEDIUM, {"rows": _from(33), "length": _up_to(192), **_fills(MEDIUM, units)}
        ),
        Rule("product", SLICED, {"columns": _from(33), **_fills(SLICED, units / 2)}),
        Rule("product", DEEP, _fills(DEEP, units / 3)),
        Rule("product", replace(DEEP, splits=4), {"length": _from(2048)}),
        Rule("product", DEEP),
        Rule("attention", replace(LONG_ATTENTION, depth=depth), {"rows": _from(512)}),
        Rule("attention", replace(ATTENTION, depth=depth)),
        *_for_few_registers(units),
    ]


def _for_few_registers(units: int) -> list[Rule]:
    sliced = TileConfig(32, 32, 16, 4, 4, slices=4)
    return [
        Rule("product", LIGHT, {"rows": _from(33), **_fills(LIGHT, units)}),
        Rule("product", sliced, _fills(sliced, units / 3)),
        Rule("product", replace(sliced, splits=4), {"length": _from(1024)}),
        Rule("product", sliced),
        Rule("attention", TileConfig(32, 32, 16, 2, 4)),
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
