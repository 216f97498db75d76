"""Keeps Winograd's shortcut from ever being the wrong choice."""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import lru_cache
from typing import Any

from mortise.compiler.errors import InvalidArgument
from mortise.compiler.memo import compilation
from mortise.compiler.sizes.evaluation import evaluator
from mortise.compiler.sizes.formula import Size, Symbol
from mortise.providers.compiled.program import Program
from mortise.providers.compiled.stage import compiling
from mortise.providers.run_state import current_run
from mortise.providers.tensors import Tensor

_TOLERATED_LOSS = 200_000
"""In cycles. A smaller loss is not worth a second program and a second copy of the weights."""


class WithShortcuts:
    """A program with shortcuts, and its direct twin, which is built only if a run needs it.

    That is when the sizes are too small to repay the larger weights, or when a kernel complains:
    a transform spreads an infinity or a NaN to outputs that do not depend on it.
    """

    def __init__(
        self,
        fast: Program,
        build_direct: Callable[[], Program],
        symbols: Sequence[Symbol],
        savings: Size,
    ) -> None:
        self.fast = fast
        self.direct: Program | None = None
        self._build_direct = build_direct
        self._context = copy_context()
        self._context.run(current_run.set, None)
        self._savings = lru_cache(1)(evaluator(symbols, [[savings]]))

    def run(
        self, symbols: tuple[int, ...], inputs: Sequence[Any], targets: Sequence[Tensor | None]
    ) -> list[Any]:
        if self._savings(*symbols)[0][0] > -_TOLERATED_LOSS:
            try:
                return self.fast.run(symbols, inputs, targets)
            except InvalidArgument:
                pass  # If the inputs are at fault, the direct kernels say so too.
        if self.direct is None:
            with compiling, compilation():
                self.direct = self.direct or self._context.run(self._build_direct)
        return self.direct.run(symbols, inputs, targets)
