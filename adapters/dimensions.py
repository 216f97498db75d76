"""The lengths of a model's named dimensions, some of which are formulas of others."""

import ast
import operator
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

_OPERATIONS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}
_LONGEST_FORMULA = 200
_CONVENTIONS = {"total_sequence_length": "past_sequence_length + sequence_length"}
"""onnxruntime's operators for attention use these names, and so do the exporters for them."""


@lru_cache
def _formula(name: str) -> ast.BinOp | None:
    """Exporters name a dimension such as `past_length + length` after how it is computed."""
    try:
        tree = ast.parse(name.strip(), mode="eval").body if len(name) <= _LONGEST_FORMULA else None
    except (SyntaxError, ValueError):
        return None
    # A name such as `batch-size` is a name, so a formula has spaces, a number or another sign.
    is_word = name.replace("-", "_").replace("/", "_").isidentifier()
    return tree if isinstance(tree, ast.BinOp) and _is_plain(tree) and not is_word else None


def _is_plain(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return type(node.op) in _OPERATIONS and _is_plain(node.left) and _is_plain(node.right)
    return isinstance(node, ast.Name) or type(getattr(node, "value", None)) is int


def names_in(dimension: str) -> list[str]:
    """Those that its length follows from: the formula's, or else its own."""
    formula = _formula(dimension)
    nodes = [x for x in ast.walk(formula) if isinstance(x, ast.Name)] if formula else []
    return [x.id for x in sorted(nodes, key=lambda x: x.col_offset)] or [dimension]


def spelled_out(dimension: str, declared: Collection[str]) -> str:
    """The formula that a name stands for by convention, in a model that has the formula's names."""
    formula = _CONVENTIONS.get(dimension, dimension)
    return formula if all(name in declared for name in names_in(formula)) else dimension


def length_from(dimension: str, length_of: Callable[[str], int]) -> int:
    def value(node: Any) -> int:
        if isinstance(node, ast.BinOp):
            left, right = value(node.left), value(node.right)
            operation = _OPERATIONS[type(node.op)]
            return 0 if operation is operator.floordiv and not right else operation(left, right)
        return length_of(node.id) if isinstance(node, ast.Name) else int(node.value)

    formula = _formula(dimension)
    return max(value(formula), 0) if formula else length_of(dimension)


def solved(dimension: str, length: int, known: dict[Any, int]) -> dict[str, int]:
    """The length of a formula's one unknown name, if the formula is linear in it."""
    unknown = set(names_in(dimension)) - known.keys()
    if len(unknown) != 1:
        return {}
    (name,) = unknown
    far = 1 << 20  # Differences are no longer clamped to 0 there.
    a, b = (length_from(dimension, (known | {name: n}).__getitem__) for n in (far, far + 1))
    guess = far + (length - a) // (b - a or 1)
    fits = guess >= 0 and length_from(dimension, (known | {name: guess}).__getitem__) == length
    return {name: guess} if fits else {}
