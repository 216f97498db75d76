"""Cuts a loop's results to their lengths, in the stage after the one that ran the loop."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnx import helper

from mortise.compiler.ir.regions import Untrimmed
from mortise.compiler.ir.shape_tensors import read_sizes
from mortise.compiler.ir.tensor import Tensor, tabulate
from mortise.compiler.sizes import guards
from mortise.providers.compiled.control_flow import never_stacked
from mortise.providers.graph import Graph, Node


@dataclass(eq=False)
class Trim(Node):
    """Takes a loop's place among the nodes that wait. It reads only what `of` hands over."""

    loop: Node = field(kw_only=True)
    fixed_lengths: Mapping[str, Mapping[int, int]] = field(kw_only=True)
    """By output and axis. Kernels are better for knowing them."""

    @classmethod
    def of(cls, loop: Node, results: Mapping[str, Untrimmed]) -> tuple["Trim", list[Tensor]]:
        """The node, and the tensors for `lower`."""
        proto = helper.make_node(loop.op_type, [], list(results), loop.name)
        fixed = {
            name: {axis: n for axis, n in enumerate(x.memory.shape) if isinstance(n, int)}
            for name, x in results.items()
        }
        node = cls(proto, loop.opset, loop=loop, fixed_lengths=fixed)
        return node, [tensor for result in results.values() for tensor in result]

    def lower(self, graph: Graph, given: Mapping[int, Tensor]) -> dict[str, Tensor]:
        found = {}
        for number, name in enumerate(self.outputs):
            memory, shape = given[2 * number], read_sizes(given[2 * number + 1])
            for axis, fixed in self.fixed_lengths[name].items():
                guards.is_equal(memory.shape[axis], fixed)
            for axis, length in enumerate(memory.shape):
                if axis and guards.hint(shape[axis]) == guards.hint(length):
                    guards.is_equal(shape[axis], length)
            place = self.loop.outputs.index(name)
            if place >= len(self.loop.inputs[2:]) and guards.is_equal(shape[0], 0):
                found[name] = never_stacked(self.loop, graph, place)
            else:
                found[name] = tabulate(shape, memory.__getitem__)
        return found
