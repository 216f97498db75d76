"""The table of lowerings. A function's signature says which nodes it can lower.

Positional parameters are the node's inputs, and keyword-only ones its attributes. A positional
parameter also takes an attribute of its name, for operators whose `axes`, say, became an input.
One whose type is `None` only keeps the place of an input that is not supported.
A keyword-only `output_count` receives the number of the node's outputs, and an attribute that
is a graph arrives as a `Subgraph`. Attributes that several operators share are the fields of a
dataclass, and a keyword-only parameter of that type receives them together.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from functools import cached_property
from inspect import Parameter, signature
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

from mortise.compiler.dtypes import STORABLE, DType
from mortise.compiler.ir.tensor import Tensor

Attributes = Mapping[str, Any]
Subgraph = Callable[..., Sequence[Tensor]]
Check = Callable[..., None]
Function = TypeVar("Function", bound=Callable[..., Tensor | Sequence[Tensor]])

_OUTPUT_COUNT = "output_count"

_PLAIN_TYPES: dict[object, type] = {int: Integral, float: Real, str: str, NoneType: NoneType}

_FLAGS = dict.fromkeys(
    (
        *("align_corners", "allowzero", "antialias", "ceil_mode", "center_point_box"),
        *("count_include_pad", "detect_negative", "detect_positive", "exclude_outside"),
        *("exclusive", "input_forget", "interleaved", "inverse", "is_causal", "keepdims"),
        *("largest", "linear_before_reset", "new_axis", "noop_with_empty_axes", "onesided"),
        *("periodic", "reverse", "saturate", "select_last_index", "sorted", "upper"),
    ),
    (0, 1),
)
"""ONNX gives other values no meaning, and runtimes read a 2 as yes here and as no there."""


def _is_of_type(value: object, annotation: Any) -> bool:
    """For numbers, text and lists of them. No schema checks the attributes of foreign operators."""
    if get_origin(annotation) is UnionType:
        return any(_is_of_type(value, choice) for choice in get_args(annotation))
    if get_origin(annotation) is Sequence:
        (kind,) = get_args(annotation)
        return isinstance(value, list | tuple) and all(_is_of_type(x, kind) for x in value[:1])
    return isinstance(value, _PLAIN_TYPES.get(annotation, object))


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Tensor | Sequence[Tensor]]
    since: int
    dtypes: Collection[DType]
    most_outputs: int
    choices: Mapping[str, Collection[object]]
    folds: bool
    prepare: Callable[[Attributes], Attributes] | None

    @cached_property
    def _groups(self) -> dict[str, Any]:
        own = signature(self.function).parameters.values()
        return {p.name: p.annotation for p in own if is_dataclass(p.annotation)}

    @cached_property
    def _parameters(self) -> Mapping[str, Parameter]:
        signatures = map(signature, (self.function, *self._groups.values()))
        return {n: p for s in signatures for n, p in s.parameters.items() if n not in self._groups}

    @cached_property
    def _input_names(self) -> list[str]:
        return [name for name, p in self._parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD]

    def refusal(
        self, attributes: Attributes, inputs: Sequence[bool], outputs: Sequence[bool]
    ) -> str | None:
        """Why a node with these attributes, and these inputs and outputs present, is left out."""
        for name, value in attributes.items():
            if name not in self._parameters or name == _OUTPUT_COUNT:
                return f"the attribute {name!r} is not supported"
            if not _is_of_type(value, self._parameters[name].annotation):
                return f"the attribute {name!r} has the wrong type"
            allowed = self.choices.get(name, _FLAGS.get(name))
            if allowed is not None and value not in allowed:
                return f"{name}={value!r} is not supported"
        for name, there in zip(self._input_names, inputs, strict=False):
            if there and self._parameters[name].annotation is None:
                return f"the input {name!r} is not supported"
        variadic = [p for p in self._parameters.values() if p.kind == p.VAR_POSITIONAL]
        if any(inputs[len(self._input_names) :]) and not variadic:
            return f"only the first {len(self._input_names)} inputs are supported"
        listed = inputs[len(self._input_names) :]
        takes_gaps = any("None" in str(p.annotation) for p in variadic)
        if any(listed) and not all(listed) and not takes_gaps:
            return "one of its list of inputs has no name"
        given = {*attributes, _OUTPUT_COUNT}
        given.update(name for name, there in zip(self._input_names, inputs, strict=False) if there)
        for name, p in self._parameters.items():
            if name not in given and p.default is p.empty and p.kind != p.VAR_POSITIONAL:
                return f"it lacks {name!r}"
        if _OUTPUT_COUNT not in self._parameters and any(outputs[self.most_outputs :]):
            return f"only the first {self.most_outputs} of its outputs are supported"
        return None

    def lower(
        self, inputs: Sequence[Tensor | None], attributes: Attributes, output_count: int
    ) -> Sequence[Tensor]:
        keywords = dict(attributes)
        if _OUTPUT_COUNT in self._parameters:
            keywords[_OUTPUT_COUNT] = output_count
        for name, group in self._groups.items():
            given = keywords.keys() & group.__dataclass_fields__
            keywords[name] = group(**{key: keywords.pop(key) for key in given})
        names = self._input_names
        if any(x is not None for x in inputs[len(names) :]):
            results = self.function(*inputs, **keywords)
        else:
            keywords |= {name: x for name, x in zip(names, inputs, strict=False) if x is not None}
            results = self.function(**keywords)
        return [results] if isinstance(results, Tensor) else results


_table: dict[tuple[str, str], list[Lowering]] = defaultdict(list)
_preconditions: dict[str, Check] = {}


def op(
    name: str,
    *,
    since: int = 1,
    domain: str = "",
    dtypes: Collection[DType] = STORABLE,
    outputs: int = 1,
    choices: Mapping[str, Collection[object]] | None = None,
    random: bool = False,
    folds: bool = True,
    prepare: Callable[[Attributes], Attributes] | None = None,
) -> Callable[[Function], Function]:
    """Register a lowering for the opsets from `since` until the operator's next lowering.

    `dtypes` are those that its inputs and outputs may have, and `choices` lists the supported
    values of attributes. It has to work for every shape that the operator allows. A `random`
    operator is never computed ahead of a run, and one without `folds` is not computed when the
    model is loaded: the compiler has better uses for its inputs. `prepare` turns a node's
    attributes, once, into those that the function takes, or raises `Unsupported`.
    """

    def register(function: Function) -> Function:
        may_fold = folds and not random
        lowering = Lowering(function, since, dtypes, outputs, choices or {}, may_fold, prepare)
        _table[domain, name].append(lowering)
        return function

    return register


def precondition(*names: str) -> Callable[[Check], Check]:
    """Register a check of the inputs, for operators whose function bodies would miss an error."""

    def register(check: Check) -> Check:
        _preconditions.update(dict.fromkeys(names, check))
        return check

    return register


def check_inputs(name: str, inputs: Sequence[Tensor | None]) -> None:
    if name in _preconditions:
        _preconditions[name](*inputs)


def find(domain: str, name: str, opset: int) -> Lowering | None:
    applicable = [entry for entry in _table.get((domain, name), ()) if entry.since <= opset]
    return max(applicable, key=lambda entry: entry.since, default=None)
