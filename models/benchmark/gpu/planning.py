"""Plans a model for a GPU that is only described, and gives the launches that a run would make."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

import mortise
from models.inputs import Feeds
from mortise.compiler.dtypes import F32, Array
from mortise.compiler.sizes.evaluation import evaluator
from mortise.compiler.sizes.symbolic import Size, Symbol
from mortise.compiler.weights import Weight
from mortise.providers import registry
from mortise.providers.compiled.program import StageGraph
from mortise.providers.compiled.provider import CompilingProvider
from mortise.providers.opencl.driver.devices import DeviceInfo
from mortise.providers.opencl.driver.programs import program_source
from mortise.providers.opencl.kernels.configs import Config
from mortise.providers.opencl.kernels.gemm import TiledGemm
from mortise.providers.opencl.kernels.rendering import PLACEHOLDER, rendered
from mortise.providers.opencl.planning.binding import main_launch
from mortise.providers.opencl.planning.plan import TunableOp
from mortise.providers.opencl.planning.planner import plan_operations
from mortise.providers.opencl.planning.weights import Uploads
from mortise.providers.opencl.tuning.heuristics import default_rules
from mortise.providers.opencl.tuning.rules import possible_rules
from mortise.providers.storable import Fingerprint, NotStorable
from mortise.providers.tensors import HOST


@dataclass(frozen=True)
class Launch:
    operation: str
    problem: Mapping[str, int]
    config: Config
    source: str
    """A whole program, whose kernel is `hot`."""
    groups: int
    flops: int
    """An operation's arithmetic is credited to its main launch."""
    multiplies_bytes: bool


class _NoUploads(Uploads):
    def of(self, weight: Weight, key: Hashable, values: Callable[[], Array]) -> Any:
        return None


def launches(
    model: Path, feeds: Feeds, device: DeviceInfo, precision: str = "fp32"
) -> list[Launch]:
    """Nothing is computed, so no size in the model may depend on computed values."""
    found: list[Launch] = []
    uploads = _NoUploads(cast(Any, SimpleNamespace(info=device)), None, precision)

    class Planner(CompilingProvider):
        name, context = "Planner", HOST

        def fingerprint(self) -> Fingerprint:
            raise NotStorable("it computes nothing")

        def build(self, graph: StageGraph) -> Any:
            ops = plan_operations(graph, uploads, optimise=True)

            def run(symbols: Sequence[int], *_: object) -> list[Array]:
                at_run = partial(_values, graph.symbols, symbols)
                found.extend(one for op in ops for one in _launches_of(op, at_run, device))
                return [np.zeros(at_run(*x.shape), x.dtype) for x in graph.outputs]

            return SimpleNamespace(run=run)

    registry.add(Planner)
    try:
        options = mortise.SessionOptions()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        mortise.InferenceSession(model, options, [Planner.name]).run(None, feeds)
    finally:
        registry.remove(Planner.name)
    return found


def _values(symbols: Sequence[Symbol], values: Sequence[int], *sizes: Size) -> tuple[int, ...]:
    return evaluator(symbols, [sizes])(*values)[0]


def _launches_of(
    op: TunableOp, at_run: Callable[..., tuple[int, ...]], device: DeviceInfo
) -> Iterator[Launch]:
    problem = dict(zip(op.problem, at_run(*op.problem.values()), strict=True))
    rules = possible_rules(default_rules(device), op.operation, op.problem, device)
    config = next(rule.use for rule in rules if rule.covers(problem))
    for launch in (planned := op.launches(config)):
        kernel = rendered(launch.kernel, launch.dialect(device, general=False))
        flops, groups = at_run(
            op.flops * (launch is main_launch(planned)), kernel.groups * op.is_needed
        )
        source = program_source(device, [kernel.source.replace(PLACEHOLDER, "hot")])
        if groups:
            own = launch.kernel.config
            in_bytes = (
                isinstance(tiled := launch.kernel, TiledGemm) and tiled.product.left.dtype != F32
            )
            yield Launch(op.operation, problem, own, source, groups, flops, in_bytes)
