"""Finds the outputs that only change a few elements of the input whose memory they share."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from mortise.compiler.ir.procedures import Scatter
from mortise.compiler.ir.rewriting import rewritten
from mortise.compiler.ir.tensor import Tensor, ancestry


def update_in_place(
    pairs: Mapping[Hashable, tuple[Tensor, Tensor]], outputs: Sequence[Tensor], *, repeatable: bool
) -> tuple[Sequence[Tensor], set[Hashable]]:
    """Of `(output, input)` pairs, finds the scatters that are the only readers of their base.

    Gives the outputs with those scatters in place, and their keys. If a run has to be `repeatable`,
    a scatter that combines its updates with the base, or shifts it, is left out.
    """
    if not pairs:
        return outputs, set()
    uses = Counter(outputs)
    readers = Counter(source for tensor in ancestry(outputs) for source in tensor.form.sources())
    replacements = {}
    for output, given in pairs.values():
        form = output.form
        alone = readers[given] == uses[output] == 1 and not uses[given]
        if alone and isinstance(form, Scatter) and given in (form.operands[0], form.buffer):
            shifts = () if form.shifts is None else (form.shifts,)
            form = replace(form, operands=(given, *form.operands[1:], *shifts), in_place=True)
            if not repeatable or (form.combine is None and not shifts):
                replacements[output] = Tensor(output.shape, output.dtype, form)
                replacements[output].origin = output.origin
    keys = {key for key, (output, _) in pairs.items() if output in replacements}
    return rewritten(outputs, replacements.get, as_found=True), keys
