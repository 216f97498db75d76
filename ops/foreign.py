"""Registers operators that ONNX has no schema for, so that their outputs' types are known."""

from collections.abc import Callable, Sequence
from typing import Any

from mortise.compiler.dtypes import DType
from mortise.ops.table import Function, op

OutputType = DType | int | tuple[int, DType]
"""A type, the number of the input that has it, or an optional input and the type without it."""

_types: dict[tuple[str, str], Sequence[OutputType]] = {}


def foreign_op(
    name: str, types: Sequence[OutputType] = (0,), *, domain: str = "com.microsoft", **settings: Any
) -> Callable[[Function], Function]:
    """Like `op`, with one of `types` for each output that is supported."""
    _types[domain, name] = types
    return op(name, domain=domain, outputs=len(types), **settings)


def output_types(domain: str, name: str, inputs: Sequence[DType | None]) -> list[DType | None]:
    given = dict(enumerate(inputs))

    def resolve(wanted: OutputType) -> DType | None:
        if isinstance(wanted, tuple):
            return wanted[1] if given.get(wanted[0]) is None else given[wanted[0]]
        return given.get(wanted) if isinstance(wanted, int) else wanted

    return list(map(resolve, _types.get((domain, name), ())))
