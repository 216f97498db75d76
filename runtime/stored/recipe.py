"""What a session is made from. A stored one serves only if it was made from the same."""

import os
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from mortise.compiler.errors import MortiseError
from mortise.compiler.release import release
from mortise.providers import Provider
from mortise.providers.storable import (
    Fingerprint,
    NotStorable,
    StorableProvider,
    difference,
    fingerprints_of,
)
from mortise.runtime.loading.locations import Stamp, locate, stamp_of
from mortise.runtime.loading.source import Source
from mortise.runtime.stored.digests import Digester
from mortise.runtime.stored.file import Header, MappedPart, Origin, Part, Unusable


class Recipe:
    """Make it before the model is read. It raises `NotStorable`, or an `OSError` of the model's."""

    def __init__(
        self,
        source: Source,
        data_folder: str,
        options: Fingerprint,
        providers: Sequence[Provider],
        *,
        for_cache: bool,
    ) -> None:
        self.providers, self._options = providers, options
        self._data_folder = data_folder and os.path.abspath(data_folder)
        self.fingerprints = fingerprints_of(providers)
        self._digester = Digester(for_cache, providers[0].settings.threads)
        self._data_files: dict[str, tuple[Path, Stamp]] = {}
        self._data_digests: dict[str, str] = {}
        self._needs_seeds = False
        self.path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
        if self.path is not None:
            self.digest, self._stamp = self._digester.of_file(self.path)
        elif isinstance(source, bytes):
            self.digest = self._digester.of_bytes(source)
        else:
            raise NotStorable("the model is neither a path nor bytes")

    def key(self, *, with_data: bool | None = None) -> str:
        """The name of its entry in the cache. Models that differ only in their external data, as
        fine-tuned ones do, are told apart by their folders."""
        parts = [release(), self.digest, self._options, self.fingerprints]
        if bool(self._data_files) if with_data is None else with_data:
            parts.append(self._data_folder or str(self.path and self.path.parent))
        return f"session-{xxhash.xxh3_128_hexdigest(ascii(parts).encode())}"

    def note_loaded(self, data_files: Mapping[str, Stamp], *, needs_seeds: bool) -> None:
        """The model has been read, with these files."""
        if self.path is not None and stamp_of(self.path) != self._stamp:
            raise NotStorable("the model changed while it was read")
        self._data_files = {name: (self._locate(name), x) for name, x in data_files.items()}
        self._data_digests, self._needs_seeds = {}, needs_seeds

    def origin(self) -> Origin:
        """External data is first hashed here, where no run waits for it."""
        for location, (path, stamp) in self._data_files.items():
            if location not in self._data_digests:
                self._data_digests[location], now = Digester(self._digester.is_secure).of_file(path)
                if now != stamp:
                    del self._data_digests[location]
                    raise NotStorable(f"{location!r} has changed since it was read")
            elif stamp_of(path) != stamp:  # The session's weights may be mapped from it.
                raise NotStorable(f"{location!r} has changed since it was read")
        return Origin(
            release=release(),
            model=self.digest,
            data=dict(self._data_digests),
            options=self._options,
            needs_seeds=self._needs_seeds,
        )

    def is_public(self) -> bool:
        """Whether all users can read the model's weights where they lie."""
        if self.path is None:
            return False
        files = [self.path.resolve(), *(path for path, _ in self._data_files.values())]
        folders = {folder for path in files for folder in path.parents}
        needs = dict.fromkeys(files, stat.S_IROTH) | dict.fromkeys(folders, stat.S_IXOTH)
        return all(x.exists() and x.stat().st_mode & right for x, right in needs.items())

    def restore(self, file: BinaryIO, header: Header, *, seeded: bool) -> Any:
        """What the file holds for this session. Else `Unusable`, which changes no provider."""
        if header["release"] != release():
            raise Unusable(f"it is from the release {header['release']}, and this is {release()}")
        if header["model"] != self.digest:
            raise Unusable("it was compiled from another model, or the model has changed")
        if reason := difference(header["options"], self._options):
            raise Unusable(reason)
        if seeded and header["needs_seeds"]:
            raise Unusable("its random operators could not follow onnxruntime's seed")
        part = self._best(header["parts"])
        data_files = {name: self._unchanged(name, x) for name, x in header["data"].items()}
        mapped = MappedPart(file, part)
        try:
            found = mapped.load(self.providers)
        except Exception as error:  # A library that it needs may have changed.
            raise Unusable(f"it cannot be loaded: {error}") from error
        for provider, stored in zip(self._storable(), part["providers"].values(), strict=False):
            provider.adopt(stored)
        self._data_files, self._data_digests = data_files, header["data"]
        self._needs_seeds = header["needs_seeds"]
        return found

    def _storable(self) -> list[StorableProvider]:
        return [x for x in self.providers if isinstance(x, StorableProvider)]

    def _best(self, parts: list[Part]) -> Part:
        """One for this very machine, or else the first that can run here."""
        reasons = []
        for part in sorted(parts, key=lambda x: not self._is_exact(x["providers"])):
            if (reason := self._mismatch(part["providers"])) is None:
                return part
            reasons.append(reason)
        raise Unusable("; ".join(dict.fromkeys(reasons)))

    def _is_exact(self, stored: dict[str, Fingerprint]) -> bool:
        return all(self.fingerprints.get(name) == x for name, x in stored.items())

    def _mismatch(self, stored: dict[str, Fingerprint]) -> str | None:
        names = list(self.fingerprints)
        if names[: len(stored)] != list(stored):
            return f"it needs the providers {list(stored)}, and the session has {names}"
        reasons = (x.mismatch(stored[x.name]) for x in self._storable()[: len(stored)])
        return next(filter(None, reasons), None)

    def _locate(self, location: str) -> Path:
        return locate(location, location, self.path, self._data_folder)

    def _unchanged(self, location: str, digest: str) -> tuple[Path, Stamp]:
        try:
            path = self._locate(location)
            found, stamp = self._digester.of_file(path)
        except (OSError, MortiseError, NotStorable) as error:
            raise Unusable(f"the model's data in {location!r} cannot be read: {error}") from None
        if found != digest:
            raise Unusable(f"the model's data in {location!r} has changed")
        return path, stamp
