"""One onnxruntime session over a partition."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime

from mortise.compiler.deferred import state_of
from mortise.compiler.errors import Fail, InvalidArgument
from mortise.compiler.lazy import LazyModule
from mortise.providers import stock
from mortise.providers.contract import Executable, Provider, Settings
from mortise.providers.graph import Graph, Node
from mortise.providers.value_type import ValueType

if TYPE_CHECKING:
    import onnx
else:
    onnx = LazyModule("onnx")

_INLINE_BYTES = 4096
"""Larger constants are handed over in memory: a serialised model cannot pass 2 GB."""


def probe(node: Node, graph: Graph, settings: Settings) -> list[ValueType] | str:
    """The types of the node's outputs, or why onnxruntime refuses it.

    Opening the node alone is the only sure way to learn whether there is a kernel.
    """
    alone = graph.part([node], list(filter(None, node.outputs)))
    large = [name for name, weight in alone.constants.items() if weight.nbytes > _INLINE_BYTES]
    small = {name: weight for name, weight in alone.constants.items() if name not in large}
    model = replace(alone, inputs=alone.inputs + large, constants=small).to_onnx()
    try:
        session = stock.open_on_cpu(model, _options(replace(settings, threads=1, optimize=False)))
        return [ValueType.parse(output.type) for output in session.get_outputs()]
    except Exception as error:  # onnxruntime's errors have no common base.
        return f"onnxruntime refuses it: {stock.message_of(error)}"


def _options(settings: Settings) -> Any:
    options = stock.quiet_options(settings.threads)
    if not settings.optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Otherwise each finished partition's threads keep spinning on the cores that the next needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for path in settings.custom_op_libraries:
        options.register_custom_ops_library(path)
    return options


class InnerSession(Executable):
    def __init__(self, graph: Graph, provider: Provider) -> None:
        self._provider = provider
        self._inputs, self._outputs = graph.inputs, graph.outputs
        dtypes = [graph.types[name].dtype for name in graph.inputs + graph.outputs]
        self._lacks_numpy_type = [dtype is not None and dtype.isbuiltin != 1 for dtype in dtypes]
        self._takes_arrays = not any(self._lacks_numpy_type) and all(
            graph.types[name].dtype is not None for name in graph.inputs
        )
        large = {
            name: weight.array()
            for name, weight in graph.constants.items()
            if weight.nbytes > _INLINE_BYTES and stock.is_shareable(weight.dtype)
        }
        small = {name: weight for name, weight in graph.constants.items() if name not in large}
        model = replace(graph, constants=small).to_onnx()
        for name, array in large.items():
            tensor = model.graph.initializer.add(name=name, dims=array.shape)
            tensor.data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="in-memory")
        self._model, self._large = model.SerializeToString(), large
        self._open()

    def __getstate__(self) -> dict[str, Any]:
        return state_of(self, without=("_borrowed", "_session", "_run_native", "_run_options"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def _open(self) -> None:
        options = _options(self._provider.settings)
        self._borrowed = [stock.to_value(array) for array in self._large.values()]
        if self._large:
            options.add_external_initializers(list(self._large), self._borrowed)
        try:
            self._session = stock.open_on_cpu(self._model, options)
        except Exception as error:
            raise Fail(
                f"onnxruntime could not open its partition: {stock.message_of(error)}"
            ) from error
        # Its Python class would only check the feeds again, which takes as long as a small run.
        self._run_native = self._session._sess.run
        self._run_options = onnxruntime.RunOptions()  # It is slower to take None for them.

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        try:
            if not self._takes_arrays:
                return self._run_converted(inputs)
            feeds = {}
            for number, name in enumerate(self._inputs):  # Quicker than `zip`, for a few.
                feeds[name] = inputs[number]
            outputs: list[Any] = self._run_native(self._outputs, feeds, self._run_options)
        except Exception as error:
            kind = InvalidArgument if type(error).__name__ == "InvalidArgument" else Fail
            raise kind(f"in onnxruntime's partition: {stock.message_of(error)}") from error
        return outputs

    def _run_converted(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """For types that NumPy lacks, and for inputs that may be absent."""
        by_value = any(self._lacks_numpy_type[len(inputs) :])
        feeds = {
            name: stock.to_value(np.require(value, requirements="C"))
            if foreign or by_value
            else value
            for name, value, foreign in zip(
                self._inputs, inputs, self._lacks_numpy_type, strict=False
            )
            if value is not None
        }
        if by_value:  # `run` cannot return the types that NumPy lacks.
            results = self._session.run_with_ort_values(self._outputs, feeds)
            return list(map(stock.from_value, results))
        outputs: list[Any] = self._session.run(self._outputs, feeds)
        return outputs
