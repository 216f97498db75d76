"""How deeply a formula's divisions and comparisons may nest before a tensor is stored instead.

Each reshape in a chain of views divides the results of the last one's divisions. Without a limit,
the formula, its compile time and the integers within it would all grow with the chain's length.
"""

from mortise.compiler.compilation import current
from mortise.compiler.memo import memoised
from mortise.compiler.sizes.symbolic import OPERATIONS, Size, varies


@memoised
def nesting(size: Size) -> int:
    """The longest path through the divisions, minima and maxima that a kernel has to compute."""
    if isinstance(size, int):
        return 0
    compound = (atom for atom in size.atoms if type(atom) in OPERATIONS and varies(atom))
    return max((1 + max(map(nesting, atom.operands)) for atom in compound), default=0)


@memoised
def depth_of(size: Size) -> int:
    """Like `nesting`, but it also counts the parts that the host computes before a launch."""
    if isinstance(size, int):
        return 0
    compound = (atom for atom in size.atoms if type(atom) in OPERATIONS)
    return max((1 + max(map(depth_of, atom.operands)) for atom in compound), default=0)


def is_allowed(depth: int) -> bool:
    return depth <= current().nesting_limit
