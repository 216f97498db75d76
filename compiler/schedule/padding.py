"""Makes an explicit padding with zeros part of the convolution that follows it."""

from collections.abc import Sequence
from dataclasses import replace

from mortise.compiler.ir.anchors import Conv
from mortise.compiler.ir.scalar import Load, constant, in_bounds
from mortise.compiler.ir.tensor import Map, Tensor, ancestry
from mortise.compiler.sizes.symbolic import nonnegative, varies


def absorb_padding(outputs: Sequence[Tensor]) -> None:
    for tensor in ancestry(outputs):
        if type(tensor.form) is Conv:
            tensor.form = _absorbed(tensor.form) or tensor.form


def _absorbed(conv: Conv) -> Conv | None:
    padded, weights = conv.operands
    if not isinstance(padded.form, Map) or padded.form.body.operation != "when":
        return None
    inside, load, outside = padded.form.body.operands
    if not isinstance(load, Load) or outside is not constant(0, padded.dtype):
        return None
    x: Tensor = load.tensor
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
    return Conv((x, weights), windows, conv.groups)
