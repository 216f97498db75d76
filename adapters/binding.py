"""onnxruntime's `IOBinding`: inputs and outputs that are bound once, for many runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numpy as np

from mortise.adapters.options import RunOptions
from mortise.adapters.routing import RoutedSession
from mortise.adapters.values import ElementType, OrtValue, device_of, is_stock_device, tensor_at
from mortise.compiler.arrays import Array
from mortise.compiler.errors import Fail, InvalidArgument, Unsupported
from mortise.providers import Tensor, registry, stock
from mortise.providers.tensors import HOST
from mortise.providers.tensors.bound import note_user
from mortise.providers.tensors.devices import DeviceLike, context_of
from mortise.runtime.feeds import check_target
from mortise.runtime.repetition import Repetition

Method = TypeVar("Method", bound=Callable[..., Any])


class _BoundValue:
    """While it lives, `release_if_unused` leaves its tensor alone."""

    def __init__(self, value: Any, device: DeviceLike = None) -> None:
        self.value, self.device = value, device
        if isinstance(value, Tensor):
            note_user(value, self)


def _or_stock(method: Method) -> Method:
    """Once a binding has moved to onnxruntime, or if only that can do this, the call goes there."""
    name = method.__name__
    is_reader = name.startswith(("get_", "copy_"))

    @wraps(method)
    def call(self: IOBinding, *arguments: Any, **keywords: Any) -> Any:
        is_left = self._session._reason is not None and not (is_reader and self._results)
        if is_left or self._stock is not None:
            return self._call_stock(name, arguments, keywords)
        try:
            return method(self, *arguments, **keywords)
        except Exception as error:
            given = (*arguments, *keywords.values())
            result = self._move_after(
                error,
                partial(self._call_stock, name, arguments, keywords),
                needed=any(is_stock_device(x) or stock.is_beyond_us(x) for x in given),
            )
            self._session._delegate.log_failure(error)
            return result

    return cast(Method, call)


class IOBinding:
    """Wherever onnxruntime takes an `OrtValue`, a `Tensor` will do too."""

    def __init__(self, session: RoutedSession) -> None:
        self._session: RoutedSession = getattr(session, "_mortise", None) or session
        """After `install`, onnxruntime's class holds our session."""
        self._session._finish_compiling()
        self._stock: Any = None
        """onnxruntime's binding, which takes over all that was bound when it is needed."""
        self._inputs: dict[str, _BoundValue] = {}
        self._outputs: dict[str, _BoundValue] = {}
        self._results: dict[str, Any] = {}
        self._repetition: Repetition | None = None
        self._wrapped: tuple[list[Any], list[tuple[int, str]]] | None = None
        """The last list of `get_outputs`, without the outputs that each run makes anew."""
        self._runs_since_change = 0
        """Since an output was bound anew, or an input that a repetition had kept."""

    @_or_stock
    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """The array is read afresh by each run."""
        self._bind_input(name, arr_on_cpu)

    @_or_stock
    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._bind_input(name, tensor_at(buffer_ptr, device_type, element_type, shape))

    @_or_stock
    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._bind_input(name, ortvalue)

    @_or_stock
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
            self._bind_output(name, _BoundValue(None, self._device(device_type, device_id)))
        elif element_type is None or shape is None:
            raise InvalidArgument("buffer_ptr needs an element_type and a shape")
        else:
            tensor = tensor_at(buffer_ptr, device_type, element_type, shape)
            self._bind_output(name, _BoundValue(tensor))

    @_or_stock
    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        if isinstance(ortvalue, OrtValue):
            ortvalue = ortvalue.tensor
        elif stock.is_value(ortvalue):
            array = stock.from_value(ortvalue)
            if not stock.is_shareable(array.dtype):
                raise Unsupported(f"output {name!r} is bound to packed {array.dtype}")
            ortvalue = Tensor.from_numpy(array)
        elif not isinstance(ortvalue, Tensor):
            ortvalue = Tensor.from_numpy(np.asarray(ortvalue, copy=False))
        self._bind_output(name, _BoundValue(ortvalue))

    @_or_stock
    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        wrap = self._session._value_type
        if self._wrapped is None:
            bound = [(name, x.value) for name, x in self._outputs.items()]
            made = [(number, name) for number, (name, x) in enumerate(bound) if x is None]
            self._wrapped = [None if x is None else wrap(x) for _, x in bound], made
        values = self._wrapped[0].copy()
        for number, name in self._wrapped[1]:
            values[number] = wrap(self._result(name))
        return values

    @_or_stock
    def get_outputs_as_ortvaluevector(self) -> Any:
        """Copies, in onnxruntime's native list, since that does not keep memory alive."""
        from onnxruntime.capi.onnxruntime_pybind11_state import OrtValueVector

        vector = OrtValueVector()
        for result in self._known_results():
            content = result.numpy(copy=True) if isinstance(result, Tensor) else result
            vector.push_back(stock.to_value(content, copy=True)._ortvalue)
        return vector

    @_or_stock
    def copy_outputs_to_cpu(self) -> list[Any]:
        results = self._known_results()
        return [x.numpy(copy=True) if isinstance(x, Tensor) else x for x in results]

    @_or_stock
    def clear_binding_inputs(self) -> None:
        self._inputs = {}
        self._note_change()

    @_or_stock
    def clear_binding_outputs(self) -> None:
        self._outputs, self._results, self._wrapped = {}, {}, None
        self._note_change()

    @_or_stock
    def synchronize_inputs(self) -> None:
        """Wait for what has been enqueued on the inputs' devices."""
        _finish(self._inputs)

    @_or_stock
    def synchronize_outputs(self) -> None:
        _finish(self._outputs)

    def _device(self, device_type: DeviceLike, device_id: int) -> DeviceLike:
        """None for the host. `opencl` means the session's own device, if it has one."""
        device = device_of(device_type, device_id)
        for provider in self._session._runtime.providers:
            if device == "opencl" and provider.name == registry.OPENCL:
                return provider
        return None if context_of(device) is HOST else device

    def _bind_input(self, name: str, value: Any) -> None:
        runtime = self._session._runtime
        if name not in runtime.inputs and name not in runtime.overridable:
            raise Fail(f"input {name!r} was bound, but the model wants {list(runtime.inputs)}")
        if isinstance(value, OrtValue):
            value = value.content
        elif type(value) is not np.ndarray and stock.is_beyond_us(value):
            raise InvalidArgument(f"input {name!r} is sparse, or on a device of onnxruntime's")
        if self._repetition and (
            name not in self._inputs or self._repetition.kept.get(name, value) is not value
        ):
            self._note_change()
        self._inputs[name] = _BoundValue(value)

    def _bind_output(self, name: str, bound: _BoundValue) -> None:
        types = self._session._runtime.output_types
        if name not in types:
            raise Fail(f"output {name!r} was bound, but the model has {list(types)}")
        if bound.value is not None:
            check_target(name, bound.value, types[name], now=False)
        old = self._outputs.get(name)
        if old is None or old.value is not bound.value or old.device is not bound.device:
            self._wrapped = None
            self._note_change()
        self._outputs[name] = bound
        self._results.pop(name, None)

    def _known_results(self) -> list[Any]:
        return list(map(self._result, self._outputs))

    def _result(self, name: str) -> Any:
        if (target := self._outputs[name].value) is None and name not in self._results:
            raise Fail(f"output {name!r} has no value until run_with_iobinding is called")
        return self._results.get(name, target)

    @property
    def _iobinding(self) -> Any:
        """onnxruntime's native binding, for programs that reach in."""
        return _NativeBinding(self) if self._stock is None else self._stock._iobinding

    def _moved(self) -> Any:
        if self._stock is None:
            binding = self._session._delegate.session().io_binding()
            for name, bound in self._inputs.items():
                binding.bind_ortvalue_input(name, _stock_value(name, bound.value))
            for name, bound in self._outputs.items():
                if bound.value is None:
                    binding.bind_output(name)
                else:
                    binding.bind_ortvalue_output(name, _stock_value(name, bound.value))
            self._stock = binding
        return self._stock

    def _call_stock(self, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if name in ("bind_ortvalue_input", "bind_ortvalue_output"):
            bound, value = _name_and_value(*arguments, **keywords)
            arguments, keywords = (bound, _stock_value(bound, value)), {}
        return getattr(self._moved(), name)(*arguments, **keywords)

    def _move_after(self, error: Exception, attempt: Callable[[], Any], *, needed: bool) -> Any:
        try:
            return self._session._try_stock(error, attempt, needed=needed)
        except Exception:
            self._stock = None
            raise

    def _run(self, options: RunOptions | None) -> None:
        session = self._session
        if reason := session._reason_for_run(options):
            session._stock_session(reason)
        if reason or self._stock is not None:
            return self._run_stock(options)
        try:
            return session._call(options, self._run_ours)
        except Exception as error:
            if (options is not None and options.terminate) or self._updates_in_place():
                raise
            if session._runtime.inputs.keys() - self._inputs.keys():
                # Unlike in `run`, onnxruntime does without an input that no output depends on.
                error = InvalidArgument(str(error))
            self._move_after(error, partial(self._run_stock, options), needed=False)
            session._note_failure(error, needed=False)

    def _updates_in_place(self) -> bool:
        """If so, a failed run may have made some of its updates, and must not be repeated."""
        inputs = [_memory_of(bound.value) for bound in self._inputs.values()]
        outputs = [_memory_of(bound.value) for bound in self._outputs.values()]
        return any(np.may_share_memory(x, y) for x in inputs for y in outputs)

    def _run_stock(self, options: RunOptions | None) -> None:
        self._session._delegate.session().run_with_iobinding(self._moved(), options)

    def _run_ours(self) -> None:
        runtime, targets = self._session._runtime, {}
        if not self._outputs:
            raise InvalidArgument("no output has been bound")
        if self._repetition is not None:
            made = runtime.repeat(self._repetition, lambda name: self._inputs[name].value)
            if made is not None:
                self._results.update(made)
                return
            self._note_change()
        for name, bound in self._outputs.items():
            if bound.value is not None:
                targets[name] = bound.value
            elif bound.device is not None:
                dtype = runtime.output_types[name].dtype or object
                targets[name] = Tensor(dtype, None, bound.device)
        feeds = {name: bound.value for name, bound in self._inputs.items()}
        results = runtime.run_bound(list(self._outputs), feeds, targets)
        self._results = dict(zip(self._outputs, results, strict=True))
        # A caller who binds other outputs for every run would never gain from the analysis.
        self._runs_since_change += 1
        if self._runs_since_change == 2:
            self._repetition = runtime.repetition_of(list(self._outputs), feeds, targets)

    def _note_change(self) -> None:
        self._repetition, self._runs_since_change = None, 0


class _NativeBinding:
    """It has the outputs of our runs. Any other use moves the binding to onnxruntime."""

    def __init__(self, binding: IOBinding) -> None:
        self._binding = binding
        self.get_outputs = binding.get_outputs_as_ortvaluevector
        self.copy_outputs_to_cpu = binding.copy_outputs_to_cpu

    def __getattr__(self, name: str) -> Any:
        self._binding._session._stock_session("the program uses onnxruntime's native IOBinding")
        return getattr(self._binding._moved()._iobinding, name)


def _name_and_value(name: str, ortvalue: Any) -> tuple[str, Any]:
    return name, ortvalue


def _memory_of(value: Any) -> Array:
    """Empty for what is no tensor on the host."""
    if stock.is_value(value):
        value = stock.from_value(value)
    if isinstance(value, Tensor) and value.is_allocated and value.context is HOST:
        return value.numpy()
    return value if isinstance(value, np.ndarray) else np.empty(0)


def _stock_value(name: str, value: Any) -> Any:
    """Our `OrtValue` will do, if onnxruntime can read and write its memory in place."""
    if stock.is_value(value):
        return value
    ours = value if isinstance(value, OrtValue) else OrtValue(value)
    held = ours.content
    if isinstance(held, Tensor) and not (held.context is HOST and held.is_contiguous):
        raise Unsupported(f"onnxruntime cannot bind {name!r} to {held}")
    return ours


def _finish(values: dict[str, _BoundValue]) -> None:
    for context in {b.value.context for b in values.values() if isinstance(b.value, Tensor)}:
        context.finish()
