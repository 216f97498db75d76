"""Pickles a session in two sections, with its arrays outside them.

The *early* section is what a run needs, and is read when the file is opened. The *late* one has
the attributes that are marked by `deferring`. Reading it imports onnx and the compiler.
"""

from __future__ import annotations

import copyreg
import io
import pickle
from collections.abc import Sequence
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.lib.array_utils import byte_bounds

from mortise.compiler.arrays import U8, Array, DType
from mortise.compiler.deferred import FETCH
from mortise.compiler.memo import memo_scope
from mortise.compiler.process import compiling
from mortise.providers import Provider
from mortise.providers.storable import Fingerprint, fingerprints_of
from mortise.providers.tensors import HOST, Block, Context
from mortise.providers.tensors.host import BorrowedMemory, address_of

ALIGNMENT = 64
"""An array keeps its address modulo this."""

_PROTOCOL = 5
_USER_DEFINED = 2

ArrayEntry = tuple[int, str, tuple[int, ...], tuple[int, ...]]
"""An offset among the stored bytes, an element type, a shape and strides."""


class Pickled(NamedTuple):
    early: bytes
    late: bytes
    arrays: list[ArrayEntry]
    memory: list[memoryview]
    """The bytes that the arrays lie in, to be stored end to end."""
    providers: dict[str, Fingerprint]
    """Those that it uses, and those ahead of them, which have refused its nodes."""


def pickled(root: object, providers: Sequence[Provider]) -> Pickled:
    writer = _Writer(providers)
    with compiling, memo_scope():
        early = writer.section(root, defers=True)
        late = writer.section(writer.deferred, defers=False)
    last = max(map(providers.index, writer.used_providers), default=0)
    return Pickled(early, late, *_laid_out(writer.arrays), fingerprints_of(providers[: last + 1]))


class _Writer(pickle.Pickler):
    def __init__(self, providers: Sequence[Provider]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, _PROTOCOL)
        self.arrays: list[Array] = []
        self.deferred: list[dict[str, Any]] = []
        self.used_providers: list[Provider] = []
        self._providers = providers
        self._known: dict[int, tuple[object, tuple[Any, ...]]] = {}

    def section(self, root: object, *, defers: bool) -> bytes:
        self._defers = defers
        self._file.seek(self._file.truncate(0))
        self.clear_memo()
        self.dump(root)
        return self._file.getvalue()

    def persistent_id(self, value: object) -> Any:
        if value is self._providers:  # The session that loads it may have other fallbacks.
            return "providers", None
        kind: Any = type(value)
        return self._reference(value) if _lies_outside(kind) else None

    def reducer_override(self, value: object) -> Any:
        is_split = self._defers and hasattr(type(value), "_deferred")
        return self._split(value) if is_split else NotImplemented

    def _split(self, value: Any) -> tuple[Any, ...]:
        state = value.__getstate__()
        late = {name: getattr(value, name) for name in value._deferred}
        state = {name: x for name, x in state.items() if name not in late}
        state[FETCH] = _LateState(len(self.deferred))
        self.deferred.append(late)
        return copyreg.__newobj__, (type(value),), state  # type: ignore[attr-defined]

    def _reference(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, np.ndarray) and (value.dtype.hasobject or not value.size):
            return None
        if id(value) not in self._known:
            self._known[id(value)] = value, self._new_reference(value)
        return self._known[id(value)][1]

    def _new_reference(self, value: Any) -> tuple[Any, ...]:
        match value:
            case np.ndarray():
                self.arrays.append(value)
                return "array", len(self.arrays) - 1
            case np.dtype():  # NumPy would give back a copy, and types are compared by identity.
                return "dtype", _name_of(value)
            case Provider():
                self.used_providers.append(value)
                return "provider", value.name
            case Context():
                return "context", self._owner_of(value)
            case Block():
                memory, wait = value.context.read(value)
                wait()
                self.arrays.append(memory if memory.size else np.zeros(1, U8))
                return "block", self._owner_of(value.context), len(self.arrays) - 1, value.nbytes
        return "late", value.number

    def _owner_of(self, context: Context) -> str | None:
        owners = (x.name for x in self._providers if x.context is context)
        return None if context is HOST else next(owners)


class _LateState(NamedTuple):
    number: int


@lru_cache
def _lies_outside(kind: Any) -> bool:
    return issubclass(kind, np.ndarray | np.dtype | Provider | Context | Block | _LateState)


def _name_of(dtype: DType) -> str:
    return f"ml_dtypes.{dtype.name}" if dtype.isbuiltin == _USER_DEFINED else dtype.str


def _dtype_named(name: str) -> DType:
    module, _, kind = name.rpartition(".")
    dtype: DType = np.dtype(getattr(import_module(module), kind) if module else kind)
    return dtype


def _laid_out(arrays: list[Array]) -> tuple[list[ArrayEntry], list[memoryview]]:
    """Views of the same memory share their bytes, as a weight does with its packed copy."""
    bounds = list(map(byte_bounds, arrays))
    groups: list[list[int]] = []
    ends: list[int] = []
    for number in sorted(range(len(arrays)), key=bounds.__getitem__):
        start, end = bounds[number]
        if not groups or start >= ends[-1]:
            groups.append([])
            ends.append(end)
        groups[-1].append(number)
        ends[-1] = max(ends[-1], end)

    entries: dict[int, ArrayEntry] = {}
    memory: list[memoryview] = []
    offset = 0
    # In the order of their first use, so that a run reads the file from front to back.
    for group, end in sorted(zip(groups, ends, strict=True), key=lambda pair: min(pair[0])):
        start = bounds[group[0]][0]
        memory.append(memoryview(bytes((start - offset) % ALIGNMENT)))
        offset += len(memory[-1])
        members = [arrays[number] for number in group]
        for number, x in zip(group, members, strict=True):
            entries[number] = offset + address_of(x) - start, _name_of(x.dtype), x.shape, x.strides
        memory.append(np.asarray(BorrowedMemory(start, end - start, members)).data)
        offset += end - start
    return [entries[number] for number in range(len(arrays))], memory


class Reader:
    """What it has loaded keeps it alive, and so the memory that the arrays lie in."""

    def __init__(
        self,
        memory: memoryview,
        arrays: list[ArrayEntry],
        late: memoryview,
        providers: Sequence[Provider],
    ) -> None:
        self._memory, self._arrays, self._late = memory, arrays, late
        self._all_providers, self._providers = providers, {x.name: x for x in providers}
        self._states: list[dict[str, Any]] | None = None
        self._blocks: WeakValueDictionary[int, Block] = WeakValueDictionary()

    def load(self, section: memoryview) -> Any:
        unpickler = _Unpickler(io.BytesIO(section))
        unpickler.reader = self
        return unpickler.load()

    def resolve(self, kind: str, key: Any, *more: int) -> Any:
        match kind:
            case "array":
                offset, dtype, shape, strides = self._arrays[key]
                return np.ndarray(shape, _dtype_named(dtype), self._memory, offset, strides)
            case "dtype":
                return _dtype_named(key)
            case "provider":
                return self._providers[key]
            case "providers":
                return self._all_providers
            case "context":
                return HOST if key is None else self._providers[key].context
            case "block":
                return self._uploaded(self.resolve("context", key), *more)
        return partial(self._late_state, key)

    def _uploaded(self, context: Context, number: int, nbytes: int) -> Block:
        block = self._blocks.get(number)
        if block is None:
            block = self._blocks[number] = context.allocate(nbytes)
            context.write(block, self.resolve("array", number)[:nbytes])
        return block

    def _late_state(self, number: int) -> dict[str, Any]:
        if self._states is None:
            with compiling, memo_scope():
                self._states = self._states or self.load(self._late)
        return self._states[number]


class _Unpickler(pickle.Unpickler):
    reader: Reader

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        return self.reader.resolve(*reference)
