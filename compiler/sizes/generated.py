"""A function over sizes, which the compiler has written in Python."""

import marshal
import sys
from typing import Any


class GeneratedFunction:
    def __init__(self, source: str, bytecodes: dict[str, bytes] | None = None) -> None:
        """`source` holds only integers and our names. `bytecodes` are by Python's version."""
        known = (bytecodes or {}).get(sys.implementation.cache_tag)
        self._source = source
        self._code = marshal.loads(known) if known else compile(source, "<sizes>", "exec")
        scope: dict[str, Any] = {}
        exec(self._code, scope)
        self._function = scope.pop("sizes")

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        bytecodes = {sys.implementation.cache_tag: marshal.dumps(self._code)}
        return GeneratedFunction, (self._source, bytecodes)
