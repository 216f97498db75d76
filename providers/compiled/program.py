"""What a provider is asked to build for one stage, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from mortise.compiler.dump import DumpFolder
from mortise.compiler.errors import Unsupported
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.schedule import layout
from mortise.compiler.sizes.symbolic import Size, Symbol
from mortise.providers import tensors
from mortise.providers.contract import CompileCounts


@dataclass(frozen=True)
class StageGraph:
    symbols: Sequence[Symbol]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    input_names: Sequence[str]
    output_names: Sequence[str]
    output_origins: Sequence[str]
    """The node that makes each output, or '' if none does."""
    output_parent_shapes: Sequence[tuple[int, ...] | None]
    """For an output that is a non-contiguous sub-tensor, the shape of its parent."""
    exact_nodes: frozenset[str]
    """The nodes whose results are compared, rounded or divided by, named as in `Tensor.origin`."""
    dump: DumpFolder
    """This variant's own folder within `MORTISE_DUMP`."""

    def bytes_in(self, buffer: layout.Buffer) -> Size:
        match buffer:
            case layout.InputBuffer(number):
                return self.inputs[number].size * self.inputs[number].dtype.itemsize
            case layout.OutputBuffer(number):
                return self.outputs[number].size * self.outputs[number].dtype.itemsize
            case layout.ArenaBuffer(nbytes):
                return nbytes
            case layout.WeightBuffer(held) | layout.PreparedBuffer(held):
                return int(held.nbytes)
        return 0  # A table of micro-kernels holds no tensor.


class UnsupportedNode(Unsupported):
    """A provider cannot build the stage because of one node, which alone has to move."""

    origin = ""
    """The node, named as in `Tensor.origin`."""


class Program(Protocol):
    def run(
        self,
        symbols: tuple[int, ...],
        inputs: Sequence[Any],
        targets: Sequence[tensors.Tensor | None],
    ) -> list[Any]:
        """Inputs are row-major arrays or handles. Outputs are their targets, or else arrays."""


class Builder(Protocol):
    context: tensors.Context

    @property
    def counts(self) -> CompileCounts: ...

    def build(self, graph: StageGraph) -> Program: ...
