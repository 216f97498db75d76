"""What an execution provider has to offer. Only `name`, `query` and `compile` are required."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from mortise.compiler.errors import InvalidArgument
from mortise.providers.graph import Graph, Node
from mortise.providers.tensors import HOST, Allocator, Context, Tensor
from mortise.providers.value_type import ValueType
from mortise.system import host

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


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

    threads: int = field(default_factory=host.usable_cores)
    optimize: bool = True
    """Whether nodes may be fused."""
    custom_op_libraries: tuple[str, ...] = ()
    """Paths of onnxruntime's custom-operator libraries."""
    keep_host_arenas: bool = True
    """Whether working memory on the CPU is kept from run to run."""


@dataclass(frozen=True)
class Capabilities:
    """What a provider can do. The runtime makes up for whatever it cannot."""

    non_constant_weights: bool = True
    """Otherwise it is not offered convolutions and products whose weights are computed or fed."""
    constants_as_inputs: bool = False
    """If so, its graphs hold no constants: they arrive with the inputs of every run."""
    dynamic_shapes: bool = True
    """If not, it is compiled for each set of input shapes, which its graph then declares."""
    branches: bool = False
    """Whether it is given `If` nodes on shapes and integer inputs, if it took all of both branches.

    `Node.branch` has the nodes for either outcome. If not, the runtime picks the branch.
    """
    async_execution: bool = False
    """Whether several threads may run one executable at once. Otherwise they take turns."""
    preimported_io: bool = False
    """Whether it has `Executable.run_bound`. Otherwise handles are turned into arrays and back."""
    sub_tensors: bool = False
    """Whether `run_bound` takes sub-tensors that lie in one piece. Otherwise it gets arrays."""
    sub_tensor_packing: bool = False
    """Whether it also takes those that are cut along several axes, and so have gaps."""
    in_place_updates: bool = False
    """Whether a target of `run_bound` may be one of its inputs. If not, the output is copied."""
    external_memory: bool = False
    """Whether it works in memory that the caller hands in. Otherwise such memory is refused."""
    protected_content: bool = False
    """Whether the host cannot read its memory. Protected content needs such a provider."""
    control_flow: bool = False
    """Whether it is given any `If`, `Loop` and `Scan` on tensors, if it took all of their bodies.

    If it raises `Unsupported` for one, the runtime runs that node and calls the bodies.
    """


class Executable(ABC):
    """A compiled partition."""

    @abstractmethod
    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The graph's outputs for its inputs, both in order.

        A tensor is a NumPy array, a sequence is a list, and an empty optional is None. Inputs
        must not be changed, and nothing may write to an output afterwards.

        `Unsupported`, raised before any target is written, or `DeviceFault` hands nodes on to the
        next provider.
        """

    def run_bound(self, inputs: Sequence[Any], targets: Sequence[Tensor | None]) -> Sequence[Any]:
        """Like `run`, but inputs may be handles, and an output with a target is written into it.

        All handles are in the provider's own context. `tensors.bound.fit` readies a target for a
        shape, and a target comes back as its own result.
        """
        raise NotImplementedError

    def _bound_like(
        self, inputs: Sequence[Any], targets: Sequence[Tensor | None]
    ) -> Callable[[Sequence[Any], Sequence[Tensor | None]], Sequence[Any]]:
        """`run_bound`, for runs with the same sub-tensors, and the same inputs as targets."""
        return self.run_bound


@dataclass
class CompileCounts:
    """Kept by providers that compile for the sizes of a run. Concurrent runs may lose a count."""

    compilations: int = 0
    runs: int = 0
    """Of a stage. All but the compilations were served by code that the session already had."""
    has_warned: bool = False
    on_compilation: Callable[[], object] | None = None

    def note_compilation(self) -> None:
        self.compilations += 1
        if self.on_compilation:
            self.on_compilation()


class Provider(ABC):
    """One session's use of a back end."""

    name: ClassVar[str]
    accepted_options: ClassVar[tuple[Option, ...]] = ()
    capabilities: ClassVar[Capabilities] = Capabilities()
    context: Context = HOST
    """Where its kernels' memory lies. `context.kinds` is what it can import and export."""
    wants_original_graph: ClassVar[bool] = False
    """If so, and it is listed first, constants are not folded and control flow is offered whole."""

    def __init__(
        self, options: Mapping[str, object] | None = None, settings: Settings | None = None
    ) -> None:
        self.settings = settings or Settings()
        self.options = self._parse(options or {})

    @cached_property
    def counts(self) -> CompileCounts:
        return CompileCounts()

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
    def priority(cls) -> int:
        """Its rank among the available providers: higher is better, and Simd has 50."""
        return 0

    @classmethod
    def devices(cls) -> list[Device]:
        return [Device("cpu:0", "the host")]

    @property
    def allocator(self) -> Allocator | None:
        """The caller's, if the provider has an option `allocator` and it was given."""
        allocator: Allocator | None = self.options.get("allocator")
        return allocator

    def create_tensor(self, dtype: DTypeLike, shape: Iterable[int] | None = None) -> Tensor:
        """A tensor on this provider's device. It is allocated if it has a shape."""
        tensor = Tensor(dtype, shape, self)
        return tensor if shape is None else tensor.allocate()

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
