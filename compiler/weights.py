"""Constant arrays, and the rearranged copies of them that kernels read."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

from mortise.compiler.arrays import Array

if TYPE_CHECKING:
    from mortise.compiler.ir.scalar import Expr
    from mortise.compiler.sizes.symbolic import Size

T = TypeVar("T")


class Weight:
    """A constant array that can give up its memory once a packed copy can restore it."""

    def __init__(self, array: Array) -> None:
        self.shape: tuple[int, ...] = array.shape
        self.dtype = array.dtype
        self.size = array.size
        self.nbytes = array.nbytes
        self.token = object()
        """Stands for it in the keys of derived forms, which must not keep it alive."""
        self.packed_element: Callable[[Size], Expr] | None = None
        """How a kernel reads the packed copy, given a row-major offset in the original."""
        self._source: Array | Callable[[], Array] = array
        self._derived: dict[Hashable, Any] = {}

    def array(self) -> Array:
        """The values. Do not write to them."""
        source = self._source
        return source() if callable(source) else source

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """A packed or uploaded form, made once however often the model is compiled."""
        if key not in self._derived:
            self._derived[key] = make()
        form: T = self._derived[key]
        return form

    def release(self, restore: Callable[[], Array]) -> None:
        """Drop the original: from now on `restore` gives the same values."""
        self._source = restore
