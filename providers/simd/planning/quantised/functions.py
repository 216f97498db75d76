"""Tables of tile functions, which are compiled once for all layers of all models."""

import zlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from mortise.compiler.schedule.layout import Buffer
from mortise.providers.simd.fingerprint import fingerprint
from mortise.providers.simd.microkernels.table import MicroKernelTable
from mortise.providers.simd.native.function import NativeFunction


def by_height(function: Callable[..., NativeFunction], rows: int, *settings: Hashable) -> Buffer:
    """The addresses of `function(*settings, height)`, for the heights from 1 to `rows`."""
    return _QuantisedTable(function, rows, settings)


@dataclass(frozen=True)
class _QuantisedTable(MicroKernelTable):
    function: Callable[..., NativeFunction]
    rows: int
    settings: tuple[Hashable, ...]

    @property
    def name(self) -> str:
        return f"quantised-{zlib.crc32(fingerprint(self.settings).encode()):08x}"

    def functions(self) -> list[NativeFunction]:
        return [self.function(*self.settings, height) for height in range(1, self.rows + 1)]
