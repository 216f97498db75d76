"""The file of a compiled model. It is the same in the cache and when it is shipped.

    | magic | part | part | ... | header | the header's checksum and length |

A *part* is one session, compiled for one kind of machine:

    | arrays | late section | early section | table of arrays |

The header holds only Python's plain types, so that any release can read it and say what is wrong.
"""

import mmap
import os
import pickle
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

import xxhash

from mortise.providers import Provider
from mortise.providers.storable import Fingerprint
from mortise.runtime.stored.pickling import Pickled, Reader
from mortise.system import host

_MAGIC = b"MORTISE\1"
_FOOTER = struct.Struct("<QQ")
_PART_ALIGNMENT = 1 << 16
"""No system has larger pages."""
_STEP = 8 << 20
"""So many bytes are checked at a time."""


class Unusable(Exception):
    """Says why a file does not serve a session."""


class Part(TypedDict):
    providers: dict[str, Fingerprint]
    start: int
    ends: list[int]
    """Those of its four pieces, counted from `start`."""
    checksum: int


class Origin(TypedDict):
    """What the parts were made from."""

    release: str
    model: str
    data: dict[str, str]
    """The digests of the external data files, by the location that the model gives."""
    options: Fingerprint
    needs_seeds: bool
    """Whether it has random operators without a seed."""


class Header(Origin):
    parts: list[Part]


def size_of(session: Pickled) -> int:
    """Roughly that of a file with just this part."""
    return _PART_ALIGNMENT + sum(map(len, session.memory)) + len(session.early) + len(session.late)


def write(file: BinaryIO, origin: Origin, sessions: Iterable[Pickled]) -> None:
    file.write(_MAGIC)
    parts: list[Part] = []
    for session in sessions:
        file.write(bytes(-file.tell() % _PART_ALIGNMENT))
        start, checksum, ends = file.tell(), xxhash.xxh3_64(), []
        table = pickle.dumps(session.arrays)
        for pieces in (session.memory, [session.late], [session.early], [table]):
            for piece in pieces:
                checksum.update(piece)
                file.write(piece)
            ends.append(file.tell() - start)
        own, total = session.providers, checksum.intdigest()
        parts.append(Part(providers=own, start=start, ends=ends, checksum=total))
    header = pickle.dumps({**origin, "parts": parts}, protocol=5)
    file.write(header + _FOOTER.pack(xxhash.xxh3_64_intdigest(header), len(header)))


def is_compiled_model(path: Path) -> bool:
    """An empty file counts as one, since nothing is lost by replacing it."""
    with path.open("rb") as file:
        return _MAGIC.startswith(file.read(len(_MAGIC)))


def read_header(file: BinaryIO) -> Header:
    if file.read(len(_MAGIC)) != _MAGIC:
        raise Unusable("it is no compiled model")
    end = file.seek(0, os.SEEK_END) - _FOOTER.size
    if end > 0:
        file.seek(end)
        checksum, length = _FOOTER.unpack(file.read(_FOOTER.size))
        if length <= min(end, _STEP):
            file.seek(end - length)
            if xxhash.xxh3_64_intdigest(content := file.read(length)) == checksum:
                header: Header = pickle.loads(content)
                return header
    raise Unusable("it is damaged or cut short")


class MappedPart:
    """A part whose checksum is right. Its pages are shared with all who map the file."""

    def __init__(self, file: BinaryIO, part: Part) -> None:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        start, self._ends = part["start"], part["ends"]
        self._memory = memoryview(pages)[start : start + self._ends[-1]]
        checksum = xxhash.xxh3_64()
        for first in range(0, len(self._memory), _STEP):
            checksum.update(self._memory[first : first + _STEP])
            host.drop_pages(pages, start + first, _STEP)  # Only what runs read stays resident.
        if checksum.intdigest() != part["checksum"]:
            raise Unusable("it is damaged")

    def load(self, providers: Sequence[Provider]) -> Any:
        memory, (arrays, late, early, table) = self._memory, self._ends
        reader = Reader(memory, pickle.loads(memory[early:table]), memory[arrays:late], providers)
        return reader.load(memory[late:early])
