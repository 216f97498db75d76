"""What an execution provider has to offer. Only `name`, `query` and `compile` are required."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar

from mortise.compiler.errors import Fail, InvalidArgument
from mortise.providers.graph import Graph, Node
from mortise.providers.host import usable_cores
from mortise.providers.value_type import ValueType


@dataclass(frozen=True)
class Device:
    id: str
    description: str


@dataclass(frozen=True)
class Option:
    """An option that a provider accepts."""

    name: str
    description: str
    default: Any = None
    choices: tuple[str, ...] = ()
    parse: Callable[[Any], Any] = str
    """Turns what the caller gave into the option's value, or raises `ValueError`."""


@dataclass(frozen=True)
class Settings:
    """What a session's options ask of all its providers."""

    threads: int = field(default_factory=usable_cores)
    optimize: bool = True
    """Whether nodes may be fused."""


class Executable(ABC):
    """A compiled partition. Several threads may run it at once."""

    @abstractmethod
    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The graph's outputs for its inputs, both in order.

        A tensor is a NumPy array, a sequence is a list, and an empty optional is None. Inputs
        must not be changed, and nothing may write to an output afterwards.
        """


class Provider(ABC):
    """One session's use of a back end."""

    name: ClassVar[str]
    accepted_options: ClassVar[tuple[Option, ...]] = ()
    wants_original_graph: ClassVar[bool] = False
    """If so, and it is listed first, constants are not folded and control flow is offered whole."""

    def __init__(
        self, options: Mapping[str, object] | None = None, settings: Settings | None = None
    ) -> None:
        self.settings = settings or Settings()
        self.options = self._parse(options or {})

    def _parse(self, given: Mapping[str, object]) -> dict[str, Any]:
        accepted = {option.name: option for option in self.accepted_options}
        values = {name: option.default for name, option in accepted.items()}
        for name, value in given.items():
            if name not in accepted:
                known = ", ".join(accepted) or "none"
                raise InvalidArgument(f"{self.name} has no option {name!r}; its options: {known}")
            try:
                values[name] = accepted[name].parse(value)
                if accepted[name].choices and values[name] not in accepted[name].choices:
                    raise ValueError(f"choose from {', '.join(accepted[name].choices)}")
            except ValueError as error:
                raise InvalidArgument(
                    f"{self.name} cannot take {name}={value!r}: {error}"
                ) from None
        return values

    @classmethod
    def unavailable_reason(cls) -> str | None:
        """Why the provider cannot run on this machine, and what would help; None if it can."""
        return None

    @classmethod
    def devices(cls) -> list[Device]:
        return [Device("cpu:0", "the host")]

    @abstractmethod
    def query(self, node: Node, graph: Graph) -> str | None:
        """None to take the node, whatever its shapes; else a reason that a person can act on."""

    @abstractmethod
    def compile(self, graph: Graph) -> Executable:
        """Prepare a graph of nodes that `query` took. Work may wait for the first run's shapes."""

    def output_types(self, node: Node, graph: Graph) -> Mapping[str, ValueType]:
        """For an operator that ONNX does not define: its outputs' types by name, if known."""
        return {}

    def copy_reason(self, value_type: ValueType) -> str | None:
        """Why such a value is copied on its way in or out; None if its memory is used in place."""
        return None


cancellation: ContextVar[Callable[[], bool] | None] = ContextVar("cancellation", default=None)


def raise_if_cancelled() -> None:
    """Call this now and then during a long run, so that `RunOptions.terminate` can end it."""
    cancelled = cancellation.get()
    if cancelled is not None and cancelled():
        raise Fail("the run was ended by RunOptions.terminate")
