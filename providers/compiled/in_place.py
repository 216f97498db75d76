"""Finds the outputs that only change a few elements of the input whose memory they share."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from mortise.compiler.ir.procedures import Scatter
from mortise.compiler.ir.tensor import Tensor, ancestry


def update_in_place(
    pairs: Mapping[Hashable, tuple[Tensor, Tensor]], outputs: Sequence[Tensor], *, repeatable: bool
) -> set[Hashable]:
    """Of `(output, input)` pairs, mark and name those scatters that alone read their base.

    If they have to be `repeatable`, those that add to their base or the like are left out.
    """
    if not pairs:
        return set()
    uses = Counter(outputs)
    readers = Counter(source for tensor in ancestry(outputs) for source in tensor.form.sources())
    marked = set()
    for key, (output, given) in pairs.items():
        form = output.form
        alone = readers[given] == uses[output] == 1 and not uses[given]
        if alone and isinstance(form, Scatter) and given in (form.operands[0], form.buffer):
            if repeatable and form.combine is not None:
                continue
            form.operands = (given, *form.operands[1:])
            form.in_place = True
            marked.add(key)
    return marked
