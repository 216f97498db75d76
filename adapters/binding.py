"""onnxruntime's `IOBinding`: inputs and outputs that are bound once, for many runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mortise.adapters.values import ElementType, OrtValue, device_of, tensor_at
from mortise.compiler.errors import Fail, InvalidArgument
from mortise.providers import Tensor, registry
from mortise.providers.tensors import HOST
from mortise.providers.tensors.bound import note_user
from mortise.providers.tensors.devices import DeviceLike, context_of
from mortise.runtime.feeds import check_target

if TYPE_CHECKING:
    from mortise.adapters.session import InferenceSession


class _Bond:
    """While it lives, `release_if_unused` leaves its tensor alone."""

    def __init__(self, value: Any, device: DeviceLike = None) -> None:
        self.value, self.device = value, device
        if isinstance(value, Tensor):
            note_user(value, self)


class IOBinding:
    """Wherever onnxruntime takes an `OrtValue`, a `Tensor` will do too."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, _Bond] = {}
        self._outputs: dict[str, _Bond] = {}
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """The array is read afresh by each run."""
        self.bind_ortvalue_input(name, arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self.bind_ortvalue_input(name, tensor_at(buffer_ptr, device_type, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        runtime = self._session._runtime
        if name not in runtime.inputs and name not in runtime.overridable:
            raise Fail(f"input {name!r} was bound, but the model wants {list(runtime.inputs)}")
        self._inputs[name] = _Bond(ortvalue.content if type(ortvalue) is OrtValue else ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: DeviceLike = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run leaves the output in new memory on the device."""
        if buffer_ptr is None:
            self._bind_output(name, _Bond(None, self._device(device_type, device_id)))
        elif element_type is None or shape is None:
            raise InvalidArgument("buffer_ptr needs an element_type and a shape")
        else:
            self.bind_ortvalue_output(name, tensor_at(buffer_ptr, device_type, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        if isinstance(ortvalue, OrtValue):
            ortvalue = ortvalue.tensor
        elif not isinstance(ortvalue, Tensor):  # An array, or a value of onnxruntime's own.
            ortvalue = Tensor.from_numpy(np.asarray(ortvalue, copy=False))
        self._bind_output(name, _Bond(ortvalue))

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        return [OrtValue(result) for result in self._known_results()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [
            result.numpy(copy=True) if isinstance(result, Tensor) else result
            for result in self._known_results()
        ]

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        """Wait for what has been enqueued on the inputs' devices."""
        _finish(self._inputs)

    def synchronize_outputs(self) -> None:
        _finish(self._outputs)

    def _device(self, device_type: DeviceLike, device_id: int) -> DeviceLike:
        """None for the host. `opencl` means the session's own device, if it has one."""
        device = device_of(device_type, device_id)
        for provider in self._session._runtime.providers:
            if device == "opencl" and provider.name == registry.OPENCL:
                return provider
        return None if context_of(device) is HOST else device

    def _bind_output(self, name: str, bond: _Bond) -> None:
        types = self._session._runtime.output_types
        if name not in types:
            raise Fail(f"output {name!r} was bound, but the model has {list(types)}")
        if bond.value is not None:
            check_target(name, bond.value, types[name], now=False)
        self._outputs[name] = bond
        self._results.pop(name, None)

    def _known_results(self) -> list[Any]:
        for name, bond in self._outputs.items():
            if bond.value is None and name not in self._results:
                raise Fail(f"output {name!r} has no value until run_with_iobinding is called")
        return [self._results.get(name, bond.value) for name, bond in self._outputs.items()]

    def _run(self) -> None:
        runtime, targets = self._session._runtime, {}
        if not self._outputs:
            raise InvalidArgument("no output has been bound")
        for name, bond in self._outputs.items():
            if bond.value is not None:
                targets[name] = bond.value
            elif bond.device is not None:
                targets[name] = Tensor(
                    runtime.output_types[name].dtype or object, None, bond.device
                )
        feeds = {name: bond.value for name, bond in self._inputs.items()}
        results = runtime.run_bound(list(self._outputs), feeds, targets)
        self._results = dict(zip(self._outputs, results, strict=True))


def _finish(bonds: dict[str, _Bond]) -> None:
    for context in {b.value.context for b in bonds.values() if isinstance(b.value, Tensor)}:
        context.finish()
