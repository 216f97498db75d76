"""Quantises straight from other quantised values, without the real numbers between.

A bias, a residual and the division by the new scale all go into one factor for each source and
one offset, worked out at compile time. The result can differ from the long way only where the
real number lies within rounding error of the middle between two integers.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add

from mortise.compiler.dtypes import F32, U8
from mortise.compiler.ir import quantisation, scalar
from mortise.compiler.ir.quantisation import Dequantize, Quantize
from mortise.compiler.ir.scalar import Const, Expr, Load, when
from mortise.compiler.ir.tensor import Constant, Map, Reduce, Tensor
from mortise.compiler.passes.quantised.products import compact, parts_of

_DEEPEST = 6
"""Bias, residual and both ends of a clip fit."""
_MOST_FACTORS = 1 << 16
"""A larger constant is read as it is, rather than copied at another scale."""

_ONE = scalar.constant(1, F32)

Terms = list[tuple[Expr, Expr]]
"""Pairs of a value and its constant factor. The value of an offset is `_ONE`."""


class Requantiser:
    def __init__(self, order: Sequence[Tensor]) -> None:
        self._fixed: set[Tensor] = set()
        for tensor in order:
            form = tensor.form
            if isinstance(form, Constant | Map) and all(map(self._is_known, form.sources())):
                self._fixed.add(tensor)

    def requantised(self, tensor: Tensor, form: Quantize) -> Tensor | None:
        """The same values as `tensor`, if they come from dequantised ones."""
        scales = quantisation.known_value(form.scale)
        if scales is None or not (scales > 0).all():
            return None
        parts = form.real, form.zero, form.scale
        real, zero, scale = (quantisation.element_of(x, tensor, tensor.position) for x in parts)
        if (moved := _moved(real, zero, scale, _DEEPEST)) is not None:
            return Tensor(tensor.shape, U8, Map(moved))
        steps = self._steps(real, scale, tensor, _DEEPEST)
        if steps is None:
            return None
        combined = Tensor(tensor.shape, F32, Map(steps))
        combined.origin = "\n".join(_inlined_origins(form.real, set(combined.form.sources())))
        return quantisation.rounded(combined, form.zero)

    def _is_known(self, tensor: Tensor) -> bool:
        return tensor in self._fixed or isinstance(tensor.form, Constant)

    def _is_fixed(self, expr: Expr) -> bool:
        count = 1
        for index in expr.indices:
            count *= index.extent if isinstance(index.extent, int) else _MOST_FACTORS + 1
        loads = (part.tensor for part in scalar.walk(expr) if isinstance(part, Load))
        return count <= _MOST_FACTORS and all(map(self._is_known, loads))

    def _steps(self, real: Expr, scale: Expr, like: Tensor, depth: int) -> Expr | None:
        """`real / scale`, unless nothing in it is dequantised."""
        inner = quantisation.definition(real)
        is_clip = inner.operation in ("maximum", "minimum") and isinstance(inner.operands[1], Const)
        if is_clip and depth:
            steps = self._steps(inner.operands[0], scale, like, depth - 1)
            bound = _precomputed(inner.operands[-1] / scale, like)
            return None if steps is None else steps.call(inner.operation, bound)
        terms = self._terms(real, depth)
        if terms is None:
            return None
        parts = [x * _precomputed(factor / scale, like) for x, factor in terms if x is not _ONE]
        offset = reduce(add, (factor for x, factor in terms if x is _ONE)) / scale
        if not quantisation.is_zero(compact(offset, like)):
            parts.insert(1, _precomputed(offset, like))
        return reduce(add, parts) if parts else None

    def _terms(self, real: Expr, depth: int) -> Terms | None:
        """`real` as a sum, unless nothing in it is dequantised."""
        if self._is_fixed(real) or depth == 0:
            return None
        if (parts := parts_of(real)) is not None:
            if not (self._is_fixed(parts.zero) and self._is_fixed(parts.scale)):
                return None
            offset = -parts.zero.cast(F32) * parts.scale
            return [(parts.value.cast(F32), parts.scale), (_ONE, offset)]
        inner = quantisation.definition(real)
        if inner.operation not in ("add", "subtract", "multiply"):
            return None
        sides = [self._terms(x, depth - 1) for x in inner.operands]
        if inner.operation == "multiply":
            for terms, other in zip(sides, reversed(inner.operands), strict=True):
                if terms and self._is_fixed(other):
                    return [(x, factor * other) for x, factor in terms]
            return None
        if not any(sides):
            return None
        first, second = (
            terms or [(_ONE, x) if self._is_fixed(x) else (x, _ONE)]
            for terms, x in zip(sides, inner.operands, strict=True)
        )
        return first + [(x, -f if inner.operation == "subtract" else f) for x, f in second]


def _inlined_origins(x: Tensor, kept: set[Tensor], depth: int = _DEEPEST) -> Iterator[str]:
    if isinstance(x.form, Map) and x not in kept and depth:
        for source in x.form.sources():
            yield from _inlined_origins(source, kept, depth - 1)
        yield x.origin


def _precomputed(expr: Expr, like: Tensor) -> Expr:
    values = quantisation.parameter(compact(expr, like))
    return values[values.position]


def _moved(real: Expr, zero: Expr, scale: Expr, depth: int) -> Expr | None:
    """The quantised values, if `real` only moves, pads or max-pools some with this scale."""
    if (parts := parts_of(real)) is not None:
        same = parts.scale is scale and parts.zero is zero and parts.value.dtype == U8
        return parts.value if same and not (zero.indices | scale.indices) else None
    if isinstance(real, Const):
        return {0: zero, -float("inf"): scalar.constant(0, U8)}.get(real.value)
    if depth == 0:
        return None
    if real.operation == "when":
        chosen, otherwise = (_moved(side, zero, scale, depth - 1) for side in real.operands[1:])
        if chosen is None or otherwise is None:
            return None
        return when(real.operands[0], chosen, otherwise)
    if not isinstance(real, Load) or isinstance(form := real.tensor.form, Dequantize):
        return None
    if isinstance(form, Reduce) and form.combine == "maximum":
        body = _moved(form.body, zero, scale, depth - 1)
        if body is None:
            return None
        return Tensor(real.tensor.shape, U8, Reduce(body, "maximum", form.inner))[real.sizes]
    return (
        _moved(quantisation.definition(real), zero, scale, depth - 1)
        if isinstance(form, Map)
        else None
    )
