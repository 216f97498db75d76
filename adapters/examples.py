"""Made-up inputs for a model, from the shapes that it declares."""

import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from mortise.adapters import dimensions
from mortise.adapters.metadata import NodeArg
from mortise.compiler.dtypes import Array
from mortise.compiler.errors import InvalidArgument
from mortise.providers.value_type import ValueType

Example = Mapping[str, Any]
"""For an input, an array or a shape. For the name of a free dimension, its length."""

_BATCH, _FIRST_LENGTH, _LENGTH_STEP = 2, 64, 32
"""Code that is compiled for lengths of 1, or for equal ones, may not serve others. Multiples of 32
suit the strides of most networks."""

_USUAL_TYPES = {
    f"tensor({name})": np.dtype(name) for name in ("bool", "float16", "int32", "int64", "uint8")
} | {"tensor(float)": np.dtype(np.float32)}
"""For others, even a stored session has to import onnx."""


def run_examples(
    run: Callable[[dict[str, Any]], object],
    declared: Sequence[NodeArg],
    examples: Sequence[Example],
    overridable: Collection[str],
) -> None:
    """Without any example, it makes one up."""
    for example in examples or [{}]:
        if not isinstance(example, Mapping):
            raise InvalidArgument(f"an example is a dict by name, not {reprlib.repr(example)}")
        overrides = {name: x for name, x in example.items() if name in overridable}
        feeds = feeds_like({n: x for n, x in example.items() if n not in overrides}, declared)
        try:
            run(feeds | overrides)
        except InvalidArgument as error:
            made = {name: list(x.shape) for name, x in feeds.items() if x is not example.get(name)}
            if not made:
                raise
            advice = f"{made} was made up, so give arrays or sizes that suit the model"
            raise InvalidArgument(f"{error}; {advice}") from None


def feeds_like(
    example: Example, declared: Sequence[NodeArg], free_length: int | None = None
) -> dict[str, Any]:
    """The example's arrays, and made-up ones for the other inputs.

    A dimension that the example leaves open gets `free_length`, or else one that compiles well.
    """
    names = dimension_names(declared)
    shapes, lengths = _sizes_in(example, declared, names)
    leading = {_keys(x).get(0) for x in declared if len(x.shape) > 1}

    def free(key: str | int) -> int:
        usual = _FIRST_LENGTH + _LENGTH_STEP * len(lengths.keys() - leading)
        return lengths.setdefault(key, free_length or (_BATCH if key in leading else usual))

    def length_of(key: str | int) -> int:
        if key in lengths or isinstance(key, int):
            return free(key)
        return dimensions.length_from(dimensions.spelled_out(key, names), free)

    feeds, random = {}, np.random.default_rng(0)
    for argument in declared:
        shape, given = shapes.get(argument.name), example.get(argument.name)
        if shape is None:
            keys, axes = _keys(argument), enumerate(argument.shape)
            shape = [n if isinstance(n, int) else length_of(keys[axis]) for axis, n in axes]
        is_given = argument.name in example and _is_value(given, argument)
        feeds[argument.name] = given if is_given else made_up(argument, shape, random)
    return feeds


def dimension_names(declared: Sequence[NodeArg]) -> list[str]:
    named = [n for x in declared for n in x.shape if isinstance(n, str)]
    return list(dict.fromkeys([*named, *(part for n in named for part in dimensions.names_in(n))]))


def _keys(argument: NodeArg) -> dict[int, str | int]:
    """For each free axis, its name or else its place among the free axes.

    Axes with the same key get the same length. So the batch of `[?, ?]` is that of `[2, ?, 128]`.
    """
    free = [(axis, n) for axis, n in enumerate(argument.shape) if not isinstance(n, int)]
    return {axis: name or place for place, (axis, name) in enumerate(free)}


def _sizes_in(
    example: Example, declared: Sequence[NodeArg], names: Sequence[str]
) -> tuple[dict[str, Sequence[int]], dict[Any, int]]:
    """The shapes of the inputs that the example gives, and the lengths of dimensions."""
    inputs = {argument.name: argument for argument in declared}
    shapes: dict[str, Sequence[int]] = {}
    lengths: dict[Any, int] = {}
    for name, value in example.items():
        if name in names and _is_length(value):
            lengths[name] = int(value)
        elif name in inputs and _is_value(value, inputs[name]):
            shapes[name] = getattr(value, "shape", ())
        elif name in inputs and isinstance(value, list | tuple) and all(map(_is_length, value)):
            shapes[name] = value
        else:
            raise InvalidArgument(
                f"the example cannot have {name!r}: {reprlib.repr(value)}; give an array or a "
                f"shape for any of {list(inputs)}, or a length for any of {names}"
            )
    for name, shape in shapes.items():
        for axis, key in _keys(inputs[name]).items():
            if axis < len(shape):
                lengths.setdefault(key, shape[axis])
    for name, length in list(lengths.items()):
        lengths |= dimensions.solved(name, length, lengths) if isinstance(name, str) else {}
    return shapes, lengths


def _is_value(given: object, argument: NodeArg) -> bool:
    """For a tensor, a list of numbers is a shape."""
    return isinstance(given, np.ndarray | np.generic) or (
        not argument.type.startswith("tensor") and not isinstance(given, tuple)
    )


def _is_length(value: object) -> bool:
    return isinstance(value, int | np.integer) and int(value) >= 0


def made_up(argument: NodeArg, shape: Sequence[int], random: np.random.Generator) -> Array:
    dtype = (
        _USUAL_TYPES[argument.type]
        if argument.type in _USUAL_TYPES
        else ValueType.parse(argument.type).dtype
    )
    if dtype is None or dtype.hasobject:
        raise InvalidArgument(
            f"input {argument.name!r} is a {argument.type}, and only numbers can be generated"
        )
    try:
        if "float" in dtype.name:
            return np.asarray(random.standard_normal(shape, np.float32)).astype(dtype, copy=False)
        # Integer inputs are indices, masks or lengths, and 1 is valid as nearly any of them.
        return np.ones(shape, dtype)
    except ValueError as error:
        raise InvalidArgument(f"input {argument.name!r} cannot be {list(shape)}: {error}") from None
