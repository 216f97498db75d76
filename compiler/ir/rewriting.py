"""Rewrites a graph of tensors into a new one. The old graph stays as it was."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from mortise.compiler.compilation import attributed_to
from mortise.compiler.ir.scalar import Expr, Load, Rewriter
from mortise.compiler.ir.tensor import Form, Map, Tensor, ancestry

Rule = Callable[[Tensor], Tensor | None]
"""Gives a tensor with the same values, or None to keep the one that it was shown."""


def rewritten(outputs: Sequence[Tensor], rule: Rule, *, as_found: bool = False) -> list[Tensor]:
    """The outputs after the rule was applied to each tensor, sources first.

    The rule sees a tensor whose sources are already rewritten, or with `as_found`, the original.
    Tensors that nothing changed are shared between the two graphs.
    """
    graph = _NewGraph()
    for old in ancestry(outputs):
        shown = old if as_found else graph.tensor(old)
        with attributed_to(old.origin):
            found = rule(shown)
        if found is None:
            graph.tensor(old)
        else:
            graph.define(old, graph.form(found.form), found.origin)
    return list(map(graph.tensor, outputs))


def fields_of(form: Any) -> dict[str, Any]:
    return {x.name: getattr(form, x.name) for x in fields(form)}


class _NewGraph:
    def __init__(self) -> None:
        self._new: dict[Tensor, Tensor] = {}
        self._rewrite = Rewriter(visit=self._redirected)

    def define(self, old: Tensor, form: Form, origin: str) -> None:
        new = Tensor(old.shape, old.dtype, form)
        new.serial, new.origin = old.serial, origin  # Steps run in the order of their serials.
        if isinstance(form, Map) and isinstance(load := form.body, Load):
            # Fusion could not store a view that moves nothing apart from its source.
            is_source = (load.tensor.shape, load.sizes) == (new.shape, new.position)
            new = load.tensor if is_source else new
        self._new[old] = self._new[new] = new

    def tensor(self, old: Tensor) -> Tensor:
        if old not in self._new:
            form = self.form(old.form)
            if form is old.form:
                self._new[old] = old
            else:
                self.define(old, form, old.origin)
        return self._new[old]

    def form(self, form: Form) -> Form:
        if all(self.tensor(source) is source for source in form.sources()):
            return form
        return type(form)(**{name: self._field(x) for name, x in fields_of(form).items()})

    def _field(self, value: object) -> object:
        if type(value) is tuple:
            return tuple(map(self._field, value))
        if isinstance(value, Tensor):
            return self.tensor(value)
        return self._rewrite(value) if isinstance(value, Expr) else value

    def _redirected(self, expr: Expr) -> Expr:
        if isinstance(expr, Load) and (new := self.tensor(expr.tensor)) is not expr.tensor:
            return new[expr.sizes]
        return expr
