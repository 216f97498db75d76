"""A contender's own process, where another runtime's threads and allocator cannot disturb it."""

import gc
import multiprocessing
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from models.benchmark.runtimes import Contender, Runner, Shapes, open_model
from mortise.cli.shared.timing import timed
from mortise.providers import registry

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_runners: list[Runner] = []
"""In a worker, the one model that is open."""

calls: Counter[str] = Counter()
"""In a worker, how often our provider took a partition (`compile`) and generated code for a
stage of one (`build`), since the model was opened."""


class Worker:
    def __init__(self) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def open(self, contender: Contender, model: Path, shapes: Shapes | None) -> Future[float]:
        """The result is the seconds that it took."""
        return self._process.submit(_open, contender, model, shapes)

    def start(
        self,
        function: Callable[Concatenate[Runner, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Future[Result]:
        """Call a function on the open model."""
        return self._process.submit(partial(_apply, function, *args, **kwargs))

    def close_model(self) -> None:
        self._process.submit(_close).result()

    def stop(self) -> None:
        self._process.shutdown(cancel_futures=True)


def _open(contender: Contender, model: Path, shapes: Shapes | None) -> float:
    _close()
    if contender.is_ours:
        _count_calls(contender.provider)
    return timed(lambda: _runners.append(open_model(contender, model, shapes)))


def _close() -> None:
    _runners.clear()
    calls.clear()
    gc.collect()


def _apply(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    if not _runners:
        raise RuntimeError("the model did not open")
    return function(_runners[0], *args, **kwargs)


@cache
def _count_calls(provider_name: str) -> None:
    provider = registry.find(provider_name)
    for name in ("compile", "build"):
        method = getattr(provider, name)

        @wraps(method)
        def counted(*args: Any, _call: Callable[..., Any] = method, _name: str = name) -> Any:
            calls[_name] += 1
            return _call(*args)

        setattr(provider, name, counted)
