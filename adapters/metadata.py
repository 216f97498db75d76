"""What a session tells about its model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from mortise.adapters.shapes import Shape
from mortise.runtime.loading.metadata import Metadata

ModelMetadata = Metadata


@dataclass(frozen=True)
class NodeArg:
    """An input or output of a model."""

    name: str
    type: str
    shape: Shape

    @classmethod
    def _inferred(cls, name: str, type: str, infer: Callable[[], Shape]) -> Self:
        """Inference takes time and most callers want only the name, so it waits for a reader."""
        argument = cls.__new__(cls)
        vars(argument).update(name=name, type=type, _infer=infer)
        return argument

    def __hash__(self) -> int:
        return hash((self.name, self.type))  # The shape is a list, and may need inference.

    def __reduce__(self) -> tuple[object, ...]:
        return NodeArg, (self.name, self.type, self.shape)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name != "shape":
                raise AttributeError(f"'NodeArg' object has no attribute {name!r}")
            return vars(self).setdefault(name, self._infer())
