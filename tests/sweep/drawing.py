"""Draws a case from an operator's schema and its recipe."""

import random

import ml_dtypes
import numpy as np
from onnx import AttributeProto

from tests.sweep import schemas
from tests.sweep.cases import NodeCase
from tests.sweep.registry import declarations
from tests.sweep.spoiling import spoil

_SPOILED_SHARE = 1 / 7
_LENGTHS = 1, 1, 2, 2, 3, 3, 4, 5, 7
_LONG_LENGTHS = 16, 17, 35
"""Whole vectors and their tails."""


def is_float(dtype):
    return "float" in dtype.name


def _limits(dtype):
    return (0, 1) if dtype.kind == "b" else (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)


def _edge_values(dtype):
    if not is_float(dtype):
        least, most = _limits(dtype)
        return [least, least + 1, max(least, -1), 0, 1, most - 1, most]
    info = ml_dtypes.finfo(dtype)
    sizes = 0.0, 0.5, 1.0, 1.5, 2.5, 20.0, 100.0, 1e4, 1e-6, float(info.max), np.inf, np.inf, np.nan
    return [*sizes, *(-size for size in sizes)]


class Draw:
    """What a recipe works with. An input is given by its name in the schema, or by its number.

    Whatever the recipe leaves unsaid is drawn after it: required inputs that broadcast together,
    optional outputs, float attributes, and integer attributes whose default is 0 or 1.
    """

    def __init__(self, operator, seed):
        self.random = random.Random(f"{operator} {seed}")
        self.generator = np.random.default_rng(self.random.getrandbits(64))
        self.schema, opsets = self.pick(schemas.versions(operator))
        self.op_type, self.opset = self.schema.op_type, self.pick([opsets[0], self.pick(opsets)])
        self.case = NodeCase(self.schema, self.opset, static=self.chance(0.4))
        self._has_edges, self._has_empties = self.chance(0.4), self.chance(0.12)
        self._dtypes, self._present, self._settled = {}, {}, set()

    def pick(self, choices):
        return self.random.choice(list(choices))

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def between(self, low, high):
        """Both ends are included."""
        return self.random.randint(low, high)

    def length(self, *, empty=True):
        if empty and self._has_empties and self.chance(0.4):
            return 0
        return self.pick(_LONG_LENGTHS if self.chance(0.06) else _LENGTHS)

    def shape(self, least_rank=0, most_rank=4, *, empty=True):
        return tuple(self.length(empty=empty) for _ in range(self.between(least_rank, most_rank)))

    def broadcastable(self, shape):
        """A shape that broadcasts to `shape`."""
        if self.chance(0.3):
            return tuple(shape)
        kept = shape[self.between(0, len(shape)) :]
        return tuple(1 if self.chance(0.3) else length for length in kept)

    def axis(self, rank):
        """Draw the attribute `axis`, which is left out only if its default suits the rank."""
        default = self.case.attribute("axis") or 0
        return self.attribute(
            "axis", range(-rank, rank), present=not -rank <= default < rank or None
        )

    def axes(self, rank, count=None):
        """Different axes in any order, some of them counted from the end."""
        chosen = self.random.sample(range(rank), self.between(0, rank) if count is None else count)
        return [axis - rank * self.chance(0.3) for axis in chosen]

    def dtype(self, parameter, among=None):
        """The element type of an input, an output or a type such as "T".

        The first call for a type settles it, and only that one heeds `among`. If the schema allows
        none of `among`, it is ignored.
        """
        kind = parameter if parameter in self.schema.dtypes else self._formal(parameter).type
        if kind not in self._dtypes:
            allowed = self.schema.dtypes[kind]
            allowed = [x for x in allowed if among is None or x in among] or allowed
            judged = [x for x in allowed if x in schemas.kernel_dtypes(self.schema, kind)]
            if np.float32 in allowed and self.chance(0.3):
                allowed = [np.dtype(np.float32)]
            elif judged and self.chance(0.8):
                allowed = judged
            self._dtypes[kind] = self.pick(allowed)
        return self._dtypes[kind]

    def has(self, parameter, present=None):
        """Whether the node has this input. The first call settles it, as `present` if given."""
        formal = self._formal(parameter, self.schema.inputs)
        if formal is None:
            return False
        wanted = self.chance(0.6) if present is None else present
        return self._present.setdefault(formal.name, wanted or not formal.optional)

    def values(self, shape, dtype, *, low=None, high=None, edges=False):
        """Uniform from `low` to `high`, both included; or else normal floats, or small integers.

        With `edges`, some cases get NaN, infinities, ties and the ends of the type's range.
        """
        dtype = np.dtype(dtype)
        if not is_float(dtype):
            least, most = _limits(dtype)
            low = max(least, -9 if low is None else low)
            high = max(low, min(most, 9 if high is None else high))
            found = self.generator.integers(low, high, shape, endpoint=True)
        elif low is None and high is None:
            found = self.generator.standard_normal(shape)
        else:
            found = self.generator.uniform(low, high, shape)
        with np.errstate(all="ignore"):
            found = np.asarray(found).astype(dtype)
            if edges and self._has_edges:
                wide = float if is_float(dtype) else np.uint64 if dtype.kind == "u" else np.int64
                special = np.array(_edge_values(dtype), wide).astype(dtype)
                if (
                    is_float(dtype) and self.generator.random() < 0.7
                ):  # They hide all else in a sum.
                    special = special[~np.isfinite(special) | (abs(special.astype(float)) <= 100)]
                chosen = self.generator.random(shape) < self.pick([0.1, 0.4, 0.9])
                found[chosen] = self.generator.choice(special, shape)[chosen]
        return found

    def input(self, parameter, shape=None, *, value=None, present=None, **settings):
        """Give an input a `value`, or else `values(shape, **settings)`, in the type that was drawn.

        Returns it, or None if it is left out. A variadic input grows with each call. If this
        version has an attribute of that name in its place, that is set.
        """
        formal = self._formal(parameter, self.schema.inputs)
        if formal is None and parameter in self.schema.attributes:
            value = self.values(shape, np.float32, **settings) if value is None else value
            self.attribute(parameter, [np.asarray(value).tolist()], present=present)
            return np.asarray(value) if parameter in self.case.attributes else None
        if not self.has(parameter, present):
            return None
        dtype = self.dtype(formal.type)
        if value is None:
            value = self.values(shape, dtype, **settings)
        count = sum(name.partition(".")[0] == formal.name for name in self.case.inputs)
        name = f"{formal.name}.{count}" if count and formal.variadic else formal.name
        self.case.inputs[name] = np.array(np.asarray(value).astype(dtype), order="C")
        return self.case.inputs[name]

    def attribute(self, name, choices=(), *, default=None, present=None):
        """Set an attribute to one of `choices`, or leave it out. Returns the value that holds.

        That is `default` where the schema has no such attribute, or no default for it.
        """
        self._settled.add(name)
        formal, choices = self.schema.attributes.get(name), list(choices)
        wanted = self.chance(0.75) if present is None else present
        if formal is not None and choices and (wanted or formal.required):
            value = self.pick(choices)
            self.case.attributes[name] = value.item() if isinstance(value, np.generic) else value
        return self.case.attribute(name, default)

    def outputs(self, present):
        """The number of the node's outputs, or a flag for each that says whether it is named."""
        flags = [True] * present if isinstance(present, int) else list(present)
        while not flags[-1]:
            flags.pop()
        formals = self.schema.outputs
        names = [x.name for x in formals]
        names += [f"{names[-1]}.{n}" for n in range(1, len(flags)) if formals[-1].variadic]
        self.case.outputs = [name if flag else "" for name, flag in zip(names, flags, strict=False)]

    def _formal(self, parameter, formals=None):
        formals = formals if formals is not None else self.schema.inputs + self.schema.outputs
        if isinstance(parameter, int):
            return formals[parameter] if parameter < len(formals) else None
        return next((formal for formal in formals if formal.name == parameter), None)

    def finish(self):
        case, shape = self.case, self.shape()
        for formal in self.schema.inputs:
            if not formal.optional and formal.name not in case.inputs:
                for _ in range(self.between(1, 4) if formal.variadic else 1):
                    is_whole = len(self.schema.inputs) == 1 and not formal.variadic
                    part = shape if is_whole else self.broadcastable(shape)
                    self.input(formal.name, part, edges=True)
        for name, formal in self.schema.attributes.items():
            if name in self._settled:
                continue
            if formal.type == AttributeProto.FLOAT:
                self.attribute(name, [1e-5, 1e-2] if "eps" in name else [0.25, 0.5, 1.0, 1.75])
            elif formal.type == AttributeProto.INT and formal.default in (0, 1):
                self.attribute(name, [0, 1])
        if not case.outputs:
            formals = enumerate(self.schema.outputs)
            self.outputs(not n or not formal.optional or self.chance() for n, formal in formals)
        style = self.pick(["fed", "fed", "weights", "weights", "mixed", "constant"])
        for number, name in enumerate(filter(None, case.input_names)):
            if {"weights": number, "mixed": self.chance(), "constant": True}.get(style):
                case.constants.add(name)
        if self.chance(_SPOILED_SHARE):
            spoil(case, self.random)
        return case


def draw_case(operator, seed):
    draw = Draw(operator, seed)
    declarations().recipes[operator](draw)
    return draw.finish()
