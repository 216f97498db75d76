"""How many bytes a launch's buffers hold, and how many of them it touches."""

from collections.abc import Sequence

from mortise.compiler.ir.scalar import Read
from mortise.compiler.schedule import layout
from mortise.compiler.schedule.loops import LoopNest
from mortise.compiler.sizes.symbolic import Size, minimum, product, total
from mortise.providers.compiled.program import StageGraph


def bytes_in(buffer: layout.Buffer, graph: StageGraph) -> Size:
    match buffer:
        case layout.InputBuffer(number):
            return graph.inputs[number].size * graph.inputs[number].dtype.itemsize
        case layout.OutputBuffer(number):
            return graph.outputs[number].size * graph.outputs[number].dtype.itemsize
        case layout.ArenaBuffer(nbytes):
            return nbytes
        case layout.WeightBuffer(weight):
            return weight.nbytes
    assert isinstance(buffer, layout.PreparedBuffer)
    return int(buffer.memory.nbytes)


def traffic(buffers: Sequence[layout.Buffer], graph: StageGraph, nest: LoopNest | None) -> Size:
    """Each buffer counts once. A loop nest may touch less: a gather reads little of its table."""
    if nest is None:
        return total(bytes_in(buffer, graph) for buffer in dict.fromkeys(buffers))
    sizes = [bytes_in(buffer, graph) for buffer in buffers]
    visits = product(index.extent for index in nest.outer + nest.inner)
    reads = [expr for expr in nest.exprs if isinstance(expr, Read)]
    for slot, size in enumerate(sizes):
        each = sum(read.dtype.itemsize for read in reads if read.slot == slot)
        sizes[slot] = minimum(size, visits * each)
    return total(sizes)
