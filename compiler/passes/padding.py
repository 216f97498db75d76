"""Makes an explicit padding with zeros part of the convolution that follows it."""

from dataclasses import replace

from mortise.compiler.ir.anchors import Conv
from mortise.compiler.ir.rewriting import rewritten
from mortise.compiler.ir.scalar import Load, constant, in_bounds
from mortise.compiler.ir.tensor import Map, Tensor
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.schedule.steps import StageIR
from mortise.compiler.sizes.symbolic import nonnegative, varies


def absorb_padding(ir: StageIR, options: PassOptions) -> StageIR:
    return StageIR(rewritten(ir.outputs, _absorbed))


def _absorbed(result: Tensor) -> Tensor | None:
    if not isinstance(conv := result.form, Conv):
        return None
    padded, weights = conv.operands
    if not isinstance(padded.form, Map) or padded.form.body.operation != "when":
        return None
    inside, load, outside = padded.form.body.operands
    if not isinstance(load, Load) or outside is not constant(0, padded.dtype):
        return None
    x = load.tensor
    if x.rank != padded.rank or x.shape[:2] != padded.shape[:2]:
        return None
    befores = [index - source for index, source in zip(padded.position, load.sizes, strict=True)]
    only_pads = all(
        not varies(before) and nonnegative(before) and nonnegative(whole - before - own)
        for before, whole, own in zip(befores, padded.shape, x.shape, strict=True)
    )
    if not only_pads or inside is not in_bounds(load.sizes, x.shape):
        return None
    pairs = zip(conv.windows, befores[2:], strict=True)
    windows = tuple(replace(window, before=window.before + more) for window, more in pairs)
    return Tensor(result.shape, result.dtype, Conv((x, weights), windows, conv.groups))
