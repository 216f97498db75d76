"""A case of the sweep is a few nodes in ONNX's text syntax, with the shapes of their operands."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

from mortise.compiler.dtypes import Array

_IMPORTS = '"com.microsoft" : 1, "ai.onnx.ml" : 3'


@dataclass(frozen=True)
class Operand:
    """Seeded values, which are made only when their case runs."""

    shape: tuple[int, ...]
    dtype: Any = np.float32
    bounds: tuple[float, float] | None = None
    """Those of uniform values. Without them the values are normally distributed."""
    is_constant: bool = False

    def values(self, seed: int) -> Array:
        random = np.random.default_rng(seed)
        if self.bounds is None:
            return np.asarray(random.standard_normal(self.shape, np.float32), self.dtype)
        return np.asarray(random.uniform(*self.bounds, self.shape)).astype(self.dtype)

    def __str__(self) -> str:
        kind = "" if self.dtype == np.float32 else f"{np.dtype(self.dtype)} "
        return "constant " * self.is_constant + kind + ("x".join(map(str, self.shape)) or "scalar")


def normal(*shape: int, dtype: Any = np.float32) -> Operand:
    return Operand(shape, dtype)


def uniform(low: float, high: float, *shape: int, dtype: Any = np.float32) -> Operand:
    return Operand(shape, dtype, (low, high))


def indices(count: int, *shape: int) -> Operand:
    return uniform(0, count, *shape, dtype=np.int64)


def flags(*shape: int) -> Operand:
    """Zeros and ones, for a `Cast` to bool."""
    return uniform(0, 2, *shape, dtype=np.uint8)


def constant(operand: Operand) -> Operand:
    return replace(operand, is_constant=True)


def weights(*shape: int) -> Operand:
    return constant(uniform(-0.1, 0.1, *shape))


@dataclass(frozen=True)
class Case:
    nodes: str
    """The outputs are the values whose names begin with `y`."""
    operands: Mapping[str, Operand | Array]
    """An array is a constant."""
    opset: int
    is_static: bool
    """Whether the model declares its inputs' lengths. Otherwise they are all symbolic."""

    @property
    def name(self) -> str:
        calls = re.findall(r"= (?:[\w.]+\.)?([A-Z]\w*)(<[^=>(]+=[^>(]*>)?", self.nodes)
        operators = " ".join(name + attributes[:60] for name, attributes in calls)
        parts = map(_described, self.operands.values())
        sizes = "static" if self.is_static else "symbolic"
        return f"{operators[:80]}: {', '.join(part for part in parts if len(part) < 40)}; {sizes}"

    def build(self) -> tuple[bytes, dict[str, Array]]:
        """The model and its feeds."""
        outputs = ", ".join(dict.fromkeys(re.findall(r"\by\d?\b", self.nodes)))
        head = f'<ir_version: 10, opset_import: ["" : {self.opset}, {_IMPORTS}]>'
        model, feeds = parser.parse_model(f"{head} case () => ({outputs}) {{ {self.nodes} }}"), {}
        for seed, (name, operand) in enumerate(self.operands.items()):
            array = operand.values(seed) if isinstance(operand, Operand) else operand
            if isinstance(operand, Operand) and not operand.is_constant:
                feeds[name] = array
                model.graph.input.append(self._declared(name, array))
            else:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model.SerializeToString(), feeds

    def _declared(self, name: str, array: Array) -> onnx.ValueInfoProto:
        shape = array.shape if self.is_static else [None] * array.ndim
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, element, shape)


def _described(x: Operand | Array) -> str:
    if isinstance(x, Operand):
        return str(x)
    return f"{x:.3g}" if x.ndim == 0 and x.dtype.kind == "f" else str(x.tolist())


def case(nodes: str, opset: int = 23, /, **operands: Any) -> Iterator[Case]:
    """With symbolic and with static sizes. Python's numbers become int64 or float32 constants."""

    def operand(value: Any) -> Operand | Array:
        if isinstance(value, Operand | np.ndarray):
            return value
        array = np.array(value)
        return array.astype(np.float32) if array.dtype == np.float64 else array

    given = {name: operand(value) for name, value in operands.items()}
    yield from (Case(nodes, given, opset, is_static) for is_static in (False, True))
