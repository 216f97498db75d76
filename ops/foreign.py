"""Registers operators that ONNX has no schema for, so that their outputs' types are known."""

from collections.abc import Callable, Sequence
from typing import Any

from mortise.compiler.dtypes import DType
from mortise.ops.table import Function, op

OutputType = DType | int
"""A type, or the number of the input that has it."""

_types: dict[tuple[str, str], Sequence[OutputType]] = {}


def foreign_op(
    name: str, types: Sequence[OutputType] = (0,), *, domain: str = "com.microsoft", **settings: Any
) -> Callable[[Function], Function]:
    """Like `op`, with one of `types` for each output that is supported."""
    _types[domain, name] = types
    return op(name, domain=domain, outputs=len(types), **settings)


def output_types(domain: str, name: str, inputs: Sequence[DType | None]) -> list[DType | None]:
    given = dict(enumerate(inputs))
    return [given.get(x) if isinstance(x, int) else x for x in _types.get((domain, name), ())]
