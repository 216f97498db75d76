"""How many bytes a launch's buffers hold, and how many of them it touches."""

from collections.abc import Sequence

from mortise.compiler.schedule import layout
from mortise.compiler.schedule.loops import LoopNest
from mortise.compiler.sizes.formula import Size, minimum, product, total
from mortise.providers.compiled.program import Recipe


def bytes_in(buffer: layout.Buffer, recipe: Recipe) -> Size:
    match buffer:
        case layout.InputBuffer(number):
            return recipe.inputs[number].size * recipe.inputs[number].dtype.itemsize
        case layout.OutputBuffer(number):
            return recipe.outputs[number].size * recipe.outputs[number].dtype.itemsize
        case layout.ArenaBuffer(nbytes):
            return nbytes
        case layout.WeightBuffer(weight):
            return weight.nbytes
    assert isinstance(buffer, layout.PreparedBuffer)
    return int(buffer.memory.nbytes)


def traffic(buffers: Sequence[layout.Buffer], recipe: Recipe, nest: LoopNest | None) -> Size:
    """Each buffer counts once. A loop nest may touch less: a gather reads little of its table."""
    if nest is None:
        return total(bytes_in(buffer, recipe) for buffer in dict.fromkeys(buffers))
    sizes = [bytes_in(buffer, recipe) for buffer in buffers]
    visits = product(index.extent for index in nest.outer + nest.inner)
    reads = [expr for expr in nest.exprs if expr.operation == "read"]
    for slot, size in enumerate(sizes):
        each = sum(read.dtype.itemsize for read in reads if read.detail == slot)
        sizes[slot] = minimum(size, visits * each)
    return total(sizes)
