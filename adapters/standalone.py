"""One provider, used without a session."""

from collections.abc import Sequence
from typing import Any

from mortise.compiler.errors import InvalidArgument, Unsupported
from mortise.providers import Provider, Tensor, registry
from mortise.runtime.loading.model import load
from mortise.runtime.loading.source import Source
from mortise.runtime.session import Session


def get_provider(name: str, device: str | None = None, **options: object) -> Provider:
    """The provider of that name, on one of its `devices()`, with any of its other options."""
    kind = registry.find(name)
    if reason := kind.unavailable_reason():
        raise Unsupported(f"{name} cannot run here: {reason}")
    if device is not None:
        if any(option.name == "device" for option in kind.accepted_options):
            options["device"] = device
        elif device not in (known := [found.id for found in kind.devices()]):
            raise InvalidArgument(f"{name} has no device {device!r}; it has {', '.join(known)}")
    return kind(options)


class CompiledModel:
    """A whole model on one provider, to be called like a function. Nothing falls back."""

    def __init__(self, path_or_bytes: Source, provider: Provider) -> None:
        self._runtime = Session(load(path_or_bytes), [provider], may_fall_back=False)
        self.input_names = tuple(self._runtime.inputs)
        self.output_names = tuple(self._runtime.outputs)

    def __call__(self, *inputs: Any, outputs: Sequence[Tensor | None] | None = None) -> list[Any]:
        """Inputs are arrays or tensors. An output is an array, unless a tensor is given for it."""
        for given, names in ((inputs, self.input_names), (outputs, self.output_names)):
            if given is not None and len(given) != len(names):
                raise InvalidArgument(f"{len(given)} values came for {list(names)}")
        targets = {n: x for n, x in zip(self.output_names, outputs or (), strict=False) if x}
        feeds = dict(zip(self.input_names, inputs, strict=True))
        return self._runtime.run_bound(None, feeds, targets)
