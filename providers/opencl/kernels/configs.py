"""The numbers that tell one variant of a kernel from another. Tuning files hold them by name."""

from dataclasses import astuple, dataclass
from typing import ClassVar

MOST_PARTIAL_SUMS = 1 << 22
"""The room for a split product's partial results. With more outputs, splitting gains nothing."""

_MOST_REGISTERS = 256


@dataclass(frozen=True)
class _Numbers:
    def __post_init__(self) -> None:
        for number in astuple(self):
            if type(number) is not int or not 0 < number <= 4096 or number & (number - 1):
                raise ValueError(f"{number!r} is not a power of two up to 4096")

    @property
    def local_bytes(self) -> int:
        return 0

    @property
    def limits(self) -> dict[str, int]:
        """The largest problem that it can take."""
        return {}


@dataclass(frozen=True)
class TeamConfig(_Numbers):
    """A loop nest: each work-group falls into teams, and a team computes one row."""

    kernel: ClassVar[str] = "teams"

    group: int = 256
    team: int = 1
    held: int = 1
    """If above 1: how many of a row's elements each member keeps in registers between passes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.team > self.group or self.held > _MOST_REGISTERS:
            raise ValueError(
                f"a team cannot outgrow its group, or hold over {_MOST_REGISTERS} each"
            )

    @property
    def local_bytes(self) -> int:
        return 0 if self.team == 1 else 2 * 4 * 8 * self.group

    @property
    def limits(self) -> dict[str, int]:
        return {"length": self.team * self.held} if self.held > 1 else {}


def panel_size(depth: int, width: int) -> int:
    """The elements of a matrix in local memory, with its gaps."""
    return depth * width + 8 * -(-depth // 4)


@dataclass(frozen=True)
class TileConfig(_Numbers):
    """A product: a work-group sums `rows` by `columns`, from `depth` terms at a time."""

    kernel: ClassVar[str] = "tile"
    rows: int
    columns: int
    depth: int
    item_rows: int
    item_columns: int
    """What one work-item holds in registers."""
    splits: int = 1
    """How many work-groups share each sum. A second launch adds their parts."""
    slices: int = 1
    """How many parts of one work-group share each sum."""
    stages: int = 1
    """With 2, the panels alternate between two places in local memory, which spares a barrier."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_fitting_items(self)
        if self.stages > 2 or (self.stages > 1 and self.slices > 1):
            raise ValueError("there can be two stages at most, and only one with slices")

    @property
    def group(self) -> int:
        return self.rows // self.item_rows * (self.columns // self.item_columns) * self.slices

    @property
    def local_bytes(self) -> int:
        panels = panel_size(self.depth, self.rows) + panel_size(self.depth, self.columns)
        parts = self.rows * self.columns if self.slices > 1 else 0
        return 4 * self.slices * max(self.stages * panels, parts)

    @property
    def limits(self) -> dict[str, int]:
        return {"outputs": MOST_PARTIAL_SUMS // self.splits} if self.splits > 1 else {}


@dataclass(frozen=True)
class RegisterConfig(_Numbers):
    """A product without local memory: a work-group sums `rows` by `columns`."""

    kernel: ClassVar[str] = "registers"
    rows: int
    columns: int
    item_rows: int
    item_columns: int

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_fitting_items(self)

    @property
    def group(self) -> int:
        return self.rows // self.item_rows * (self.columns // self.item_columns)


@dataclass(frozen=True)
class ImageConfig(RegisterConfig):
    """The same, with float weights read as an image, if the device has room for one."""

    kernel: ClassVar[str] = "image"


Tile = TileConfig | RegisterConfig


def _require_fitting_items(tile: Tile) -> None:
    too_wide = tile.item_rows > tile.rows or tile.item_columns > tile.columns
    if too_wide or tile.item_rows * tile.item_columns > _MOST_REGISTERS:
        raise ValueError(f"a work-item's part cannot outgrow the tile, or {_MOST_REGISTERS}")


@dataclass(frozen=True)
class StripConfig(_Numbers):
    """A depthwise convolution: a work-item computes neighbouring pixels from shared loads."""

    kernel: ClassVar[str] = "strip"

    group: int = 256
    pixels: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pixels > _MOST_REGISTERS // 4:
            raise ValueError(f"a strip has at most {_MOST_REGISTERS // 4} pixels")


@dataclass(frozen=True)
class TransposeConfig(_Numbers):
    """A map that transposes: a work-group turns `side` by `side` elements in local memory."""

    kernel: ClassVar[str] = "square"

    group: int = 256
    side: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.side**2 > self.group * _MOST_REGISTERS:
            raise ValueError(f"a work-item cannot turn more than {_MOST_REGISTERS} elements")

    @property
    def local_bytes(self) -> int:
        return 8 * panel_size(self.side, self.side)


Config = TeamConfig | TileConfig | RegisterConfig | StripConfig | TransposeConfig
