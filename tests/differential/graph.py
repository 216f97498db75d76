"""A graph under construction. Each value is known for several runs, whose sizes differ."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.differential.rounding import error_bound
from tests.harness.error_bounds import Bounded

RUNS = 3
LENGTHS = (1, 1, 2, 3, 4, 5, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33, 64, 67)
_MOST_ELEMENTS = 150_000
_LARGEST_VALUE = 200
_FINEST_EXACT_STEP = 1 / 256


class Misfit(Exception):
    """The step that was tried does not suit its operands."""


def require(condition):
    if not condition:
        raise Misfit


@dataclass(eq=False)
class Value:
    name: str
    dtype: type
    arrays: list
    """One for each run. Floats are held as float64, so that they can judge float32."""
    is_exact: bool
    """Whether no rounding has touched it. Only then can all agree about ties and steps."""
    magnitude: float
    """The largest among it and its sources, to which its rounding error is proportional."""
    errors: list
    """For each run, a bound on the rounding error of each element."""

    def bounded(self, run):
        return Bounded(self.arrays[run], self.errors[run])

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def lengths(self):
        """For each axis, its length in each run."""
        return list(zip(*(x.shape for x in self.arrays), strict=True))

    @property
    def is_float(self):
        return np.dtype(self.dtype).kind == "f"


def fixed(length):
    return (length,) * RUNS


def is_fixed(length):
    return len(set(length)) == 1


def number_of(length):
    require(is_fixed(length))
    return length[0]


class Graph:
    def __init__(self, random):
        self.random = random
        self._numbers = np.random.default_rng(random.getrandbits(32))
        self._declares_lengths = random.random() < 0.75
        self._count = 0
        self.nodes, self.inputs, self.constants, self.values = [], [], [], []

    def chance(self, probability):
        return self.random.random() < probability

    def length(self, choices=LENGTHS, *, varies=0.4):
        if not self.chance(varies):
            return fixed(self.random.choice(choices))
        return tuple(0 if self.chance(0.05) else self.random.choice(choices) for _ in range(RUNS))

    def _value(self, dtype, arrays, sources=(), *, rounds=False):
        is_float = np.dtype(dtype).kind == "f"
        require(all(np.size(x) <= _MOST_ELEMENTS for x in arrays))
        arrays = [np.asarray(x, float if is_float else dtype) for x in arrays]
        peaks = [np.abs(x).max(initial=0) for x in arrays if is_float]
        require(all(peak <= _LARGEST_VALUE for peak in peaks))
        on_grid = not is_float or not any((x % _FINEST_EXACT_STEP).any() for x in arrays)
        is_exact = on_grid and not rounds and all(x.is_exact for x in sources)
        magnitude = max([1, *peaks, *(x.magnitude for x in sources)])
        errors = [np.zeros(x.shape) for x in arrays]
        self._count += 1
        return Value(f"v{self._count}", dtype, arrays, is_exact, magnitude, errors)

    def given(self, arrays, dtype=np.int64, *, constant=0.5):
        """An input, or with the given chance an initializer, if all runs agree on it."""
        value = self._value(dtype, arrays)
        is_same = all(np.array_equal(x, value.arrays[0]) for x in value.arrays)
        (self.constants if is_same and self.chance(constant) else self.inputs).append(value)
        return value

    def constant(self, array, dtype=np.int64):
        return self.given([array] * RUNS, dtype, constant=1)

    def steering(self, integers):
        return self.given([integers] * RUNS, constant=0.85)

    def data(self, lengths, dtype=np.float32, *, constant=0.5, terms=1):
        """Random values on a coarse grid, which a sum of `terms` products does not enlarge."""
        shapes = [[length[run] for length in lengths] for run in range(RUNS)]
        require(all(np.prod(shape) <= _MOST_ELEMENTS for shape in shapes))
        step = 2.0 ** -(2 + int(terms).bit_length() // 2) if np.dtype(dtype).kind == "f" else 1
        arrays = [self._numbers.integers(-8, 9, shape) * step for shape in shapes]
        if all(map(is_fixed, lengths)) and self.chance(constant):
            return self.constant(arrays[0], dtype)
        return self.given(arrays, dtype, constant=0)

    def positions(self, lengths, extent):
        """Indices into an axis, some of them negative."""
        require(min(extent) > 0)
        shapes = [[length[run] for length in lengths] for run in range(RUNS)]
        arrays = [self._numbers.integers(-n, n, s) for n, s in zip(extent, shapes, strict=True)]
        return self.given(arrays, self.random.choice([np.int32, np.int64]))

    def apply(self, op_type, function, *operands, dtype=None, rounds=False, **attributes):
        """A node that computes `function`. If that gives a list, the node has several outputs."""
        try:
            with np.errstate(all="ignore"):
                runs = [function(*(x.arrays[run] for x in operands)) for run in range(RUNS)]
        except (ValueError, IndexError) as error:
            raise Misfit from error
        several = isinstance(runs[0], list)
        results = [
            self._value(dtype or operands[0].dtype, arrays, operands, rounds=rounds)
            for arrays in (zip(*runs, strict=True) if several else [runs])
        ]
        for run in range(RUNS if results[0].is_float and not results[0].is_exact else 0):
            errors = error_bound(op_type, function, [x.bounded(run) for x in operands], attributes)
            for result, error in zip(results, errors if several else [errors], strict=True):
                result.errors[run] = np.asarray(error)
        names = ([x.name for x in values] for values in (operands, results))
        self.nodes.append(helper.make_node(op_type, *names, **attributes))
        self.values += results
        return results if several else results[0]

    def attempt(self, step, *operands):
        """What the step gives; or None, and no trace of it, if it does not fit."""
        lists = self.nodes, self.inputs, self.constants, self.values
        counts = list(map(len, lists))
        try:
            return step(self, *operands)
        except Misfit:
            for items, count in zip(lists, counts, strict=True):
                del items[count:]
            return None

    def feeds(self, run):
        return {x.name: x.arrays[run].astype(x.dtype) for x in self.inputs}

    def model(self, outputs):
        def declared(x):
            shape = [n[0] if is_fixed(n) and self._declares_lengths else None for n in x.lengths]
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype))
            return helper.make_tensor_value_info(x.name, kind, shape)

        graph = helper.make_graph(
            self.nodes,
            "random",
            list(map(declared, self.inputs)),
            [onnx.ValueInfoProto(name=x.name) for x in outputs],
            [numpy_helper.from_array(x.arrays[0].astype(x.dtype), x.name) for x in self.constants],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
