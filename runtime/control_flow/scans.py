"""`Scan`. Before opset 9 it has a batch axis, and the rows of a batch have lengths of their own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mortise.compiler.dtypes import I64, Array
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.sizes.limits import MOST_AXES
from mortise.providers import ValueType
from mortise.runtime.control_flow.node import ControlFlow, Step, Values

FIRST_WITHOUT_BATCH = 9


class Scan(ControlFlow):
    def validate(self) -> None:
        self._is_batched = self.node.opset < FIRST_WITHOUT_BATCH
        types = self.input_types[self._is_batched :]
        scanned = self.node.attributes.get("num_scan_inputs")
        is_valid = isinstance(scanned, int) and 0 < scanned <= len(types)
        self.require(is_valid, f"num_scan_inputs is {scanned}, and it has {len(types)} inputs")
        self._states = states = len(types) - self.node.attributes["num_scan_inputs"]
        body = self.body("body", inputs=len(types), outputs=max(len(self.node.outputs), states))
        self.require_tensors([*types, *body.output_types], "a state or a scanned value")
        self.require_same(types[:states], body.output_types, "a state")
        if self._is_batched and self.input_types[0]:
            self.require_same(self.input_types, [ValueType.tensor(I64)], "sequence_lens")
        inputs, outputs = len(types) - states, len(body.output_types) - states
        backward = "directions" if self._is_batched else "scan_input_directions"
        self._input_axes = self._per_value("scan_input_axes", inputs)
        self._input_backward = self._per_value(backward, inputs)
        self._output_axes = self._per_value("scan_output_axes", outputs)
        self._output_backward = self._per_value("scan_output_directions", outputs)

    def _per_value(self, name: str, count: int) -> list[int]:
        values: list[int] = self.node.attributes.get(name) or [0] * count
        is_valid = isinstance(values, list) and list(map(type, values)) == [int] * count
        self.require(is_valid, f"{name} should be {count} integers")
        self.require(all(abs(n) <= MOST_AXES for n in values), f"{name}={values} is out of range")
        return values

    def compute(self, values: Values) -> Sequence[Any]:
        step = self.bodies["body"].bound(values)
        arrays = [values[name] for name in self.node.inputs[self._is_batched :]]
        if self._is_batched:
            return self._scan_batch(step, arrays, values.get(self.node.inputs[0]))
        sources = self._along(arrays[self._states :], self._input_axes)
        state, slices = self._scan(step, arrays[: self._states], sources)
        ways = zip(slices, self._output_backward, self._output_axes, strict=True)
        shapes = [x.shape for x in state] + [x.shape[1:] for x in sources]
        return state + [
            self.stacked(number, found[::-1] if backward else found, axis, shapes)
            for number, (found, backward, axis) in enumerate(ways, self._states)
        ]

    def _along(self, arrays: Sequence[Array], axes: Sequence[int]) -> list[Array]:
        """The arrays with these axes, which have to be equally long, in front."""
        try:
            moved = [np.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes, strict=True)]
        except ValueError as error:
            raise InvalidArgument(f"{self.node}: {error}") from None
        if len(lengths := set(map(len, moved))) > 1:
            raise InvalidArgument(f"{self.node}: its inputs have the lengths {sorted(lengths)}")
        return moved

    def _scan(
        self, step: Step, state: Sequence[Array], sources: Sequence[Array]
    ) -> tuple[list[Array], list[list[Array]]]:
        """The last state, and each other output's slices."""
        ways = zip(sources, self._input_backward, strict=True)
        sources = [source[::-1] if backward else source for source, backward in ways]
        slices: list[list[Array]] = [[] for _ in self._output_axes]
        for number in range(len(sources[0])):
            results = step(*state, *(source[number, ...] for source in sources))
            state = results[: self._states]
            for collected, value in zip(slices, results[self._states :], strict=True):
                collected.append(value)
        return list(state), slices

    def _scan_batch(self, step: Step, arrays: list[Array], given: Array | None) -> list[Array]:
        states, sources = arrays[: self._states], arrays[self._states :]
        batch = len(self._along(arrays, [0] * len(arrays))[0])
        longest = len(self._along(sources, [1] * len(sources))[0])
        lengths = np.full(batch, longest) if given is None else given
        if lengths.shape != (batch,) or not all(0 <= length <= longest for length in lengths):
            raise InvalidArgument(
                f"{self.node}: sequence_lens is {lengths.tolist()}, for {batch} rows of {longest}"
            )
        rows = [
            self._scan(step, [x[row, ...] for x in states], [x[row, :length] for x in sources])
            for row, length in enumerate(lengths)
        ]
        if rows:
            states = [self.stacked(n, [last[n] for last, _ in rows]) for n in range(self._states)]
        padded = []
        for n in range(len(self._output_axes)):
            packed = self.stacked(self._states + n, [x for _, slices in rows for x in slices[n]])
            padded.append(np.zeros((batch, longest, *packed.shape[1:]), packed.dtype))
            padded[-1][np.arange(longest) < lengths[:, None]] = packed
        return states + padded
