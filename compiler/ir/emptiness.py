"""Says which lengths may be 0 at run time, in code that was compiled for positive ones.

Operators are lowered for tensors that have elements. That code is also right for an empty tensor
if all that is computed from it is empty too, because the steps for those are simply skipped. A
concatenation and the updates of a scatter are exceptions, in which an empty tensor adds nothing,
and so are the true positions of an empty vector, of which there are none.
"""

from collections.abc import Iterable

from mortise.compiler.compilation import current
from mortise.compiler.ir.procedures import Scatter, TruePositions
from mortise.compiler.ir.scalar import Rewriter
from mortise.compiler.ir.tensor import Concat, Reduce, Tensor, ancestry
from mortise.compiler.sizes.guards import is_iterated
from mortise.compiler.sizes.symbolic import Size, minimum, nonnegative, product, split_multiples


def unsafe_lengths(results: Iterable[Tensor]) -> set[Size]:
    """Those that might be 0, and that a tensor with elements would then depend on."""
    found: set[Size] = set()
    for tensor in ancestry(results):
        form = tensor.form
        sources = () if isinstance(form, Concat | Scatter | TruePositions) else form.sources()
        lengths = [length for source in sources for length in source.shape]
        found.update(length for length in lengths if not _is_zero_with(tensor, length))
        if isinstance(form, Reduce):
            found.update(index.extent for index in form.inner)
    return {length for length in found if length != 0 and not nonnegative(length - 1)}


def _is_zero_with(tensor: Tensor, length: Size) -> bool:
    if length == 0 or nonnegative(length - 1) or length in tensor.shape:
        return True
    if 0 in map(Rewriter({length: 0}).size, tensor.shape):
        return True
    return any(split_multiples(own, length)[1] == 0 for own in (*tensor.shape, tensor.size))


def has_elements(tensor: Tensor) -> Size:
    """1 or 0 at run time. It is the number 1 unless guards are relaxed, or a loop changes it."""
    is_relaxed = current().guards.relaxation.zeros
    return product(minimum(n, 1) for n in tensor.shape if is_relaxed or is_iterated(n))
