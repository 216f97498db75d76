"""`If`, `Loop` and `SequenceMap`."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mortise.compiler.dtypes import BOOL, I64, Array
from mortise.compiler.errors import InvalidArgument
from mortise.providers import ValueType
from mortise.runtime.control_flow.node import ControlFlow, Values

_FLAG, _COUNT = ValueType.tensor(BOOL), ValueType.tensor(I64)


class If(ControlFlow):
    def validate(self) -> None:
        self.require(len(self.node.inputs) == 1, "it takes exactly one input")
        self.require_same(self.input_types, [_FLAG], "its condition")
        branch = partial(self.body, inputs=0, outputs=len(self.node.outputs))
        then, otherwise = branch("then_branch"), branch("else_branch")
        self.require_same(then.output_types, otherwise.output_types, "an output")

    def compute(self, values: Values) -> Sequence[Any]:
        taken = self.single(values[self.node.inputs[0]], "the condition")
        return self.bodies["then_branch" if taken else "else_branch"].bound(values)()


class Loop(ControlFlow):
    """As in onnxruntime, the body's condition ends the loop even if the node is given none."""

    def validate(self) -> None:
        carried = self.input_types[2:]
        outputs = 1 + max(len(self.node.outputs), len(carried))
        results = self.body("body", inputs=2 + len(carried), outputs=outputs).output_types
        for known, wanted in zip(self.input_types, (_COUNT, _FLAG), strict=False):
            self.require_same([known or wanted], [wanted], "its trip count or condition")
        self.require_same([_FLAG, *carried], results, "a carried value")
        self.require_tensors(results[1 + len(carried) :], "an output to be stacked")

    def compute(self, values: Values) -> Sequence[Any]:
        body = self.bodies["body"]
        step = body.bound(values)
        trips, condition = (values.get(name) for name in (*self.node.inputs, "", "")[:2])
        carried: Sequence[Any] = [values[name] for name in self.node.inputs[2:]]
        first = 1 + len(carried)
        slices: list[list[Array]] = [[] for _ in self.node.outputs[first - 1 :]]
        # Some exporters declare these two with the shape [1], and their bodies rely on it.
        counter_rank, flag_rank = (len(shape or ()) for shape in body.input_shapes[:2])
        flag = np.ones((1,) * flag_rank, BOOL)
        flag.flags.writeable = False
        going = condition is None or self.single(condition, "the condition")
        most = None if trips is None else self.single(trips, "the trip count")
        for number in itertools.count() if most is None else range(most):
            if not going:
                break
            results = step(np.array(number, I64, ndmin=counter_rank), flag, *carried)
            going, carried = self.single(results[0], "the condition"), results[1:first]
            for collected, value in zip(slices, results[first:], strict=False):
                collected.append(value)
        return [*carried, *(self.stacked(n, found) for n, found in enumerate(slices, first))]


class SequenceMap(ControlFlow):
    def validate(self) -> None:
        body = self.body("body", inputs=len(self.node.inputs), outputs=len(self.node.outputs))
        kinds = [known and known.kind for known in self.input_types]
        is_valid = kinds[:1] == ["sequence"] and {"sequence", "tensor"}.issuperset(kinds)
        self.require(is_valid, "it takes a sequence, and then sequences or tensors")
        self.require_tensors(body.output_types, "an output of its body")

    def compute(self, values: Values) -> Sequence[Any]:
        step = self.bodies["body"].bound(values)
        given = [values[name] for name in self.node.inputs]
        if len(lengths := {len(x) for x in given if isinstance(x, list)}) > 1:
            raise InvalidArgument(f"{self.node}: its sequences have the lengths {sorted(lengths)}")
        columns = (x if isinstance(x, list) else [x] * len(given[0]) for x in given)
        results = list(map(step, *columns))
        return [[found[number] for found in results] for number in range(len(self.node.outputs))]
