"""Tables of tile functions, which are compiled once for all layers of all models."""

from collections.abc import Callable, Hashable
from functools import cache

import numpy as np

from mortise.compiler.schedule.layout import Buffer, PreparedBuffer
from mortise.providers.simd.native import jit
from mortise.providers.simd.native.function import NativeFunction


def by_height(function: Callable[..., NativeFunction], rows: int, *settings: Hashable) -> Buffer:
    """The addresses of `function(*settings, height)`, for the heights from 1 to `rows`."""
    return _table(function, rows, settings)[0]


@cache
def _table(
    function: Callable[..., NativeFunction], rows: int, settings: tuple[Hashable, ...]
) -> tuple[Buffer, list[jit.Code]]:
    codes = [jit.load(function(*settings, height)) for height in range(1, rows + 1)]
    return PreparedBuffer(np.array([code.address for code in codes], np.int64)), codes
