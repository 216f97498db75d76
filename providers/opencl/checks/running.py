"""Runs the probes of the self-test, and the workload of the ranking, on a device."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from mortise.compiler.dtypes import FLOATS, Array
from mortise.compiler.errors import Declined, DeviceFault
from mortise.providers import Graph, Node, Provider, ValueType, Weight, registry
from mortise.providers.opencl.checks.probes import PROBES, Probe, floats
from mortise.providers.opencl.checks.self_test import Check, Verdict
from mortise.providers.opencl.driver.context import OpenCLContext
from mortise.providers.opencl.driver.devices import DeviceInfo
from mortise.providers.opencl.planning.plan import TunableOp
from mortise.providers.opencl.provider import OpenCLProvider
from mortise.providers.opencl.refusals import Refusals
from mortise.providers.opencl.tuning.heuristics import default_rules
from mortise.providers.opencl.tuning.rules import Rule, possible_rules

_OPSETS = {"": 23, "com.microsoft": 1}
_TOLERANCE = {"fp32": 1e-4, "fp16-arithmetic": 2e-2}
"""Relative to the largest result."""

_LAYERS, _ROWS, _WIDTH = 24, 256, 512
"""3.2 GFLOP, with as much arithmetic for each launch as ResNet-50 has at batch 1."""
_TIMING_S = 0.25
"""Long enough for a GPU to raise its clock."""


class _Provider(OpenCLProvider):
    """It is given a verdict and runs no self-test, because the self-test itself runs on it."""

    def __init__(self, context: OpenCLContext, verdict: Verdict, precision: str = "fp32") -> None:
        self._given = verdict
        super().__init__({"device": context, "precision": precision})

    def _verdict(self, own: Sequence[Rule]) -> Verdict:
        return self._given


def failures(context: OpenCLContext, checks: Sequence[Check]) -> list[str | None]:
    """What each check gets wrong. Those of one precision share a program."""
    found: dict[Check, str | None] = {}
    for precision in dict.fromkeys(check.precision for check in checks):
        own = [check for check in checks if check.precision == precision]
        probes = [PROBES[check.probe](check.config) for check in own]
        provider = _Provider(context, Verdict(), precision)
        provider.resources = replace(
            provider.resources,
            rules_for=partial(_forced, own, context.info),
            refusals=Refusals(context.info, lambda *_: None, retries=0),
        )
        results = iter(_compiled(provider, probes)())
        for check, probe in zip(own, probes, strict=True):
            right = [_agree(next(results), y, precision) for y in probe.outputs.values()]
            found[check] = None if all(right) else f"the {check.probe} in {precision} was wrong"
    return [found[check] for check in checks]


def _forced(checks: Sequence[Check], info: DeviceInfo, op: TunableOp) -> list[Rule]:
    """The variant of the op's check. Its other ops, such as copies, get the simplest."""
    check = checks[int(op.origins[0].split("'")[1].partition("/")[0])]
    rules = [Rule(check.operation, check.config), *reversed(default_rules(info))]
    return possible_rules(rules, op.operation, op.problem, info)


def _agree(found: Array, wanted: Array, precision: str = "fp32") -> bool:
    tolerance = _TOLERANCE[precision] * abs(wanted).max() if wanted.dtype in FLOATS else 0
    return found.shape == wanted.shape and np.allclose(found, wanted, 0, tolerance)


def _compiled(provider: Provider, probes: Sequence[Probe]) -> Callable[[], Sequence[Array]]:
    """A function that runs all the probes as one graph. Each name begins with a probe's number."""
    graph = Graph([], [], [], {}, {})
    inputs: list[Array] = []
    for number, probe in enumerate(probes):
        own = f"{number}/{{}}".format
        for proto in map(onnx.parser.parse_node, probe.nodes.splitlines()):
            proto.input[:], proto.output[:] = map(own, proto.input), map(own, proto.output)
            graph.nodes.append(Node(proto, _OPSETS[proto.domain]))
        graph.inputs += map(own, probe.inputs)
        graph.outputs += map(own, probe.outputs)
        graph.constants |= {own(name): Weight(x) for name, x in probe.constants.items()}
        for name, x in {**probe.inputs, **probe.constants, **probe.outputs}.items():
            graph.types[own(name)] = ValueType.tensor(x.dtype, x.shape)
        inputs += probe.inputs.values()
    executable = provider.compile(graph)

    def run() -> Sequence[Array]:
        try:
            return executable.run(inputs)
        except Declined as declined:
            raise declined.error from declined.error.__cause__

    return run


def timings(context: OpenCLContext, verdict: Verdict) -> tuple[float, float | None]:
    """The seconds for the workload on the device, with its transfers, and on Simd if that runs."""
    probe = _workload()
    device = _best_time(_Provider(context, verdict), probe)
    if registry.unavailable_reason(registry.SIMD):
        return device, None
    return device, _best_time(registry.find(registry.SIMD)(), probe)


def _workload() -> Probe:
    """Dense layers. Each matrix has one value in a row, so that NumPy needs no product."""
    x = y = abs(floats(_ROWS, _WIDTH))
    lines, constants = [], {}
    for layer in range(_LAYERS):
        order = np.random.default_rng(layer % 4).permutation(_WIDTH)
        # The small addend keeps the weights from being zeros, or from fitting a shorter type.
        dense = np.eye(_WIDTH, dtype=x.dtype)[:, order] + np.float32(1 / 3 / _WIDTH)
        constants[f"w{layer % 4}"] = np.ascontiguousarray(dense)
        lines += [f"p{layer} = MatMul(x{layer}, w{layer % 4})", f"x{layer + 1} = Relu(p{layer})"]
        y = y[:, order] + y.mean(axis=1, keepdims=True) / 3
    return Probe("\n".join(lines), {"x0": x}, constants, {f"x{_LAYERS}": y})


def _best_time(provider: Provider, probe: Probe) -> float:
    run = _compiled(provider, [probe])
    if not all(map(_agree, run(), probe.outputs.values())):
        raise DeviceFault(f"{provider.name} gave wrong values")
    best, end = math.inf, time.perf_counter() + _TIMING_S
    while (start := time.perf_counter()) < end or best == math.inf:
        run()
        best = min(best, time.perf_counter() - start)
    return best
