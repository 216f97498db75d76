"""The variants that each mode of the tuner tries."""

from collections.abc import Iterator, Mapping
from itertools import product

from mortise.providers.opencl.driver.devices import DeviceInfo
from mortise.providers.opencl.driver.features import IMAGES
from mortise.providers.opencl.kernels.configs import (
    Config,
    ImageConfig,
    RegisterConfig,
    StripConfig,
    TeamConfig,
    TileConfig,
    TransposeConfig,
)
from mortise.providers.opencl.tuning.rules import fits

_GROUPS = {"rapid": (64, 256), "normal": (64, 128, 256), "exhaustive": (32, 64, 128, 256, 512)}
_TEAMS = {
    "rapid": (1, 32, 256),
    "normal": (1, 8, 32, 64, 256),
    "exhaustive": (1, 4, 8, 16, 32, 64, 128, 256, 512),
}
_PIXELS = {"rapid": (1, 4), "normal": (1, 2, 4), "exhaustive": (1, 2, 4, 8)}
_SIDES = {"rapid": [(32, 4), (64, 4), (128, 8)]}
_SIDES["normal"] = sorted([*_SIDES["rapid"], (1, 1), (16, 2), (32, 8), (64, 8)])
_SIDES["exhaustive"] = sorted([*_SIDES["normal"], (16, 1), (32, 2), (128, 4)])
"""A tile's side, and a work-item's part of it."""
_ITEMS = {"rapid": [(4, 4)], "normal": [(2, 4), (4, 4), (4, 8)]}
_ITEMS["exhaustive"] = [*_ITEMS["normal"], (1, 4), (1, 8), (2, 8), (8, 4)]
_DEPTHS = {"rapid": (16,), "normal": (16,), "exhaustive": (8, 16, 32)}
_SPLITS = {"rapid": (1, 4), "normal": (1, 4, 16), "exhaustive": (1, 2, 4, 8, 16)}

_SLICES = {"rapid": (1, 4), "normal": (1, 4, 8), "exhaustive": (1, 2, 4, 8)}
_MOST_HELD = 32
_FEW_ROWS = 8
"""Beyond this many, a product cannot do without tiles."""
_SHORTEST_SPLIT = 64
_TILES_PER_UNIT = 4
"""With this many tiles for each compute unit, splitting only adds work."""


def candidates(
    mode: str, operation: str, problem: Mapping[str, int], device: DeviceInfo
) -> list[Config]:
    fitting = [x for x in _all(mode, operation, problem, device) if fits(operation, x, device)]
    configs = dict.fromkeys(fitting)
    return [x for x in configs if all(problem.get(size, 0) <= n for size, n in x.limits.items())]


def _all(
    mode: str, operation: str, problem: Mapping[str, int], device: DeviceInfo
) -> Iterator[Config]:
    if operation == "map":
        yield from map(TeamConfig, _GROUPS[mode])
        if problem["strided"]:
            yield from (TransposeConfig(*numbers) for numbers in product(_GROUPS[mode], (16, 32)))
    elif operation == "depthwise":
        yield from (StripConfig(*numbers) for numbers in product(_GROUPS[mode], _PIXELS[mode]))
    elif operation == "reduction":
        yield from _teams(mode, problem)
    elif operation == "attention":
        yield from _tiles(mode, problem["rows"], problem["length"])
    else:
        if min(problem["rows"], problem["columns"]) <= _FEW_ROWS:
            yield from _teams(mode, problem)
        yield from _without_local_memory(mode, device)
        for splits, slices in product(_SPLITS[mode], _SLICES[mode]):
            for tile in _tiles(mode, problem["rows"], problem["columns"], splits, slices):
                enough = _TILES_PER_UNIT * device.compute_units * tile.rows * tile.columns
                long = problem["length"] >= splits * slices * _SHORTEST_SPLIT
                if splits * slices == 1 or (long and problem["outputs"] < enough):
                    yield tile


def _without_local_memory(mode: str, device: DeviceInfo) -> Iterator[RegisterConfig]:
    kinds = [RegisterConfig, *[ImageConfig] * (IMAGES in device.feature_names)]
    for kind, (rows, columns) in product(kinds, _ITEMS[mode]):
        for group in _GROUPS[mode]:
            yield kind(rows * group // 8, columns * 8, rows, columns)


def _teams(mode: str, problem: Mapping[str, int]) -> Iterator[TeamConfig]:
    length, holding = problem["length"], problem.get("passes", 1) > 1
    for group, team in product(_GROUPS[mode], _TEAMS[mode]):
        if team > min(group, length):
            continue
        held = max(2, 1 << ((length - 1) // team).bit_length())
        yield TeamConfig(group, team, held if holding and held <= _MOST_HELD else 1)


def _tiles(
    mode: str, rows: int, columns: int, splits: int = 1, slices: int = 1
) -> Iterator[TileConfig]:
    """Those that the problem fills at least half way, and whose groups are of a sensible size."""
    groups = _GROUPS[mode]
    for down, along, depth in product(_SIDES[mode], _SIDES[mode], _DEPTHS[mode]):
        tile = TileConfig(down[0], along[0], depth, down[1], along[1], splits, slices)
        filled = tile.rows <= max(2 * rows, 32) and tile.columns <= max(2 * columns, 32)
        square = mode != "rapid" or down == along
        single = tile.columns == 1 or (tile.rows == 1 and rows > _FEW_ROWS)
        if filled and square and not single and min(groups) <= tile.group <= max(groups):
            yield tile
