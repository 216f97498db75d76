"""Writes what the compiler makes into the folder that `MORTISE_DUMP` names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Self

from mortise.compiler.errors import InvalidArgument


@dataclass(frozen=True)
class DumpFolder:
    """A folder within the dump. Without a root it is false, and writes nothing."""

    root: Path | None = None
    prefix: str = ""
    """The way from the root to this folder, such as "stage2/". Profiles show it."""

    @classmethod
    def from_environment(cls) -> Self:
        root = os.environ.get("MORTISE_DUMP")
        return cls(Path(root).absolute() if root else None)

    def __bool__(self) -> bool:
        return self.root is not None

    def new_subfolder(self, stem: str) -> Self:
        """Creating a folder is atomic, so no two processes get the same number."""
        if self.root is not None:
            with self._explaining():
                (self.root / self.prefix).mkdir(parents=True, exist_ok=True)
                for number in count(1):
                    with suppress(FileExistsError):
                        prefix = f"{self.prefix}{stem}{number}/"
                        (self.root / prefix).mkdir()
                        return type(self)(self.root, prefix)
        return self

    def write(self, name: str, text: str) -> None:
        """`name` is a path within this folder."""
        if self.root is not None:
            path = self.root / self.prefix / name
            with self._explaining():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InvalidArgument(
                f"MORTISE_DUMP is {str(self.root)!r}, which cannot be written ({error.strerror}); "
                "name another folder, or unset the variable"
            ) from None
