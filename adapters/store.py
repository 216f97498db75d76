"""Where a session looks for a compiled model: in the files that the caller names, and the cache.

A compiled model is machine code, so nothing else is ever tried.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mortise.adapters import environment
from mortise.adapters.options import (
    COMPILED_MODEL,
    DATA_FOLDER,
    PROTECTED_CONTENT,
    REQUIRE_COMPILED_MODEL,
    SessionOptions,
)
from mortise.compiler import cache
from mortise.compiler.errors import Fail
from mortise.providers import Provider
from mortise.providers.storable import Fingerprint, NotStorable
from mortise.runtime.loading.locations import Stamp
from mortise.runtime.loading.source import Source
from mortise.runtime.selection import warn_caller
from mortise.runtime.stored.file import Unusable, read_header
from mortise.runtime.stored.recipe import Recipe
from mortise.system import host

SUFFIX = ".mortise"
CACHE_SESSIONS = "MORTISE_CACHE_SESSIONS"


def _fingerprint(options: SessionOptions, *, is_opaque: bool) -> Fingerprint:
    """All in the options that shapes the placement or the code."""
    if os.environ.get("MORTISE_DUMP"):
        raise NotStorable("MORTISE_DUMP asks for a compilation")
    if is_opaque:
        raise NotStorable("its SessionOptions are onnxruntime's, and cannot be read")
    if options._entries.get(PROTECTED_CONTENT) == "1":
        raise NotStorable("its content is protected")
    if options._initializers or options._external_values or options._external_files:
        raise NotStorable("its options supply some of its weights")
    return {
        "graph optimisation": options.graph_optimization_level != 0,
        "the overridden dimensions": _plain(options._lengths_by_name),
        "the overridden denotations": _plain(options._lengths_by_denotation),
    }


def _plain(lengths: Mapping[str, int]) -> dict[str, int]:
    return {name: int(lengths[name]) for name in sorted(lengths)}


class Store:
    def __init__(
        self,
        source: Source,
        options: SessionOptions,
        providers: Sequence[Provider],
        *,
        is_opaque: bool,
    ) -> None:
        self._options = options
        self._named = options._entries.get(COMPILED_MODEL)
        self._folder = os.environ.get("MORTISE_COMPILED_DIR")
        self._is_required = options._entries.get(REQUIRE_COMPILED_MODEL) == "1"
        self.uses_cache = os.environ.get(CACHE_SESSIONS) != "0"
        self.recipe: Recipe | None = None
        """None if the session cannot be stored, for the reason in `obstacle`."""
        self.obstacle = ""
        self.found_in: str | None = None
        self._arguments = source, providers, is_opaque

    def prepare(self, *, for_cache: bool) -> None:
        """Identify the model, before it is read."""
        source, providers, is_opaque = self._arguments
        folder = self._options._entries.get(DATA_FOLDER, "")
        with self._giving_up():
            fingerprint = _fingerprint(self._options, is_opaque=is_opaque)
            self.recipe = Recipe(source, folder, fingerprint, providers, for_cache=for_cache)

    def restore(self, *, seeded: bool) -> Any:
        """What was stored for this session, or None."""
        problems = []
        if candidates := self._candidates():
            self.prepare(for_cache=False)
        for path, is_meant in candidates:
            try:
                if (found := self._from_file(path, is_meant, seeded)) is not None:
                    # The next start would take this file again, whatever the cache held.
                    self.found_in, self.uses_cache = str(path), False
                    return found
            except Unusable as reason:
                problems.append(f"the compiled model {str(path)!r} is not used: {reason}")
        self._report(problems)
        return self._from_cache(seeded) if self.uses_cache else None

    def note_loaded(self, data_files: Mapping[str, Stamp], *, needs_seeds: bool) -> None:
        with self._giving_up():
            if self.recipe is not None:
                self.recipe.note_loaded(data_files, needs_seeds=needs_seeds)

    def give_up(self, reason: str) -> None:
        self.recipe, self.obstacle = None, reason
        if self.uses_cache:
            cache.tell("info", f"a session is not kept in the cache: {reason}")

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except (NotStorable, OSError) as error:  # The loader explains a model that is unreadable.
            self.give_up(str(error))

    def _candidates(self) -> list[tuple[Path, bool]]:
        """Each file, and whether it is plainly meant for this model."""
        if self._named:
            return [(Path(self._named), True)]
        if not self._folder:
            return []
        if not os.path.isdir(self._folder):
            cache.tell("warning", f"MORTISE_COMPILED_DIR is {self._folder!r}, which is no folder")
        source = self._arguments[0]
        stem = Path(source).stem if isinstance(source, str | os.PathLike) else None
        return [(x, x.stem == stem) for x in sorted(Path(self._folder).glob(f"*{SUFFIX}"))]

    def _from_file(self, path: Path, is_meant: bool, seeded: bool) -> Any:
        """None for a file that belongs to another model."""
        try:
            if self.recipe is None:
                raise Unusable(f"the session cannot have one, since {self.obstacle}")
            if not path.is_file():
                raise Unusable("there is no such file")
            with host.open_shared(path) as file:
                header = read_header(file)
                is_meant = is_meant or header["model"] == self.recipe.digest
                return self.recipe.restore(file, header, seeded=seeded)
        except (Unusable, OSError) as error:
            if is_meant:
                raise Unusable(getattr(error, "strerror", None) or error) from None
        return None

    def _report(self, problems: list[str]) -> None:
        if self._is_required:
            absent = f"neither {COMPILED_MODEL} nor MORTISE_COMPILED_DIR has a file for this model"
            raise Fail(f"{'; '.join(problems) or absent} ({REQUIRE_COMPILED_MODEL} is set)")
        for problem in problems:
            if self._named:
                warn_caller(problem)
            else:  # An unchanged program may turn warnings into errors.
                environment.warn(self._options, problem)

    def _from_cache(self, seeded: bool) -> Any:
        self.prepare(for_cache=True)
        if self.recipe is None:
            return None
        for key in (self.recipe.key(with_data=x) for x in (False, True)):
            with cache.reading(key) as file:
                try:
                    if file is not None:
                        found = self.recipe.restore(file, read_header(file), seeded=seeded)
                        self.found_in = str(cache.path_of(key))
                        return found
                except Unusable as reason:
                    cache.tell("info", f"a session in {cache.folder()} is not used: {reason}")
        return None
