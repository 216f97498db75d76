"""OpenCLExecutionProvider."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyopencl as cl

from mortise.compiler import cache
from mortise.compiler.dtypes import F64
from mortise.providers.compiled.program import Program, StageGraph
from mortise.providers.compiled.provider import ALLOCATOR, CompilingProvider
from mortise.providers.compiled.workspace import Workspace
from mortise.providers.contract import Device, Option, Settings
from mortise.providers.graph import Graph, Node
from mortise.providers.opencl.checks import ranking, self_test
from mortise.providers.opencl.driver import devices
from mortise.providers.opencl.driver.context import OpenCLContext, adopt_queue, open_device
from mortise.providers.opencl.driver.staging import StagingPool
from mortise.providers.opencl.planning.planner import plan_operations
from mortise.providers.opencl.planning.weights import PRECISIONS, Uploads
from mortise.providers.opencl.program import OpenCLProgram, SessionResources
from mortise.providers.opencl.refusals import Refusals
from mortise.providers.opencl.subnormals import divides_by_a_subnormal, subnormal_scalar
from mortise.providers.opencl.tuning.files import MODES, read_heuristics
from mortise.providers.opencl.tuning.rules import Rule
from mortise.providers.opencl.tuning.tuner import Tuner, TuningProgram
from mortise.providers.storable import Fingerprint, NotStorable
from mortise.providers.tensors import Allocator, Block
from mortise.providers.value_type import ValueType

_ARENA_ALIGNMENT = 128
"""A GPU fetches memory in lines of up to this many bytes."""


def _device(value: Any) -> OpenCLContext:
    if isinstance(value, OpenCLContext):
        return value
    return adopt_queue(value) if isinstance(value, cl.CommandQueue) else open_device(str(value))


def _path(value: Any) -> Path:
    return Path(str(value)).resolve()


class OpenCLProvider(CompilingProvider):
    name = "OpenCLExecutionProvider"
    accepted_options = (
        Option(
            "device",
            "gpu:N, cpu:N or a pyopencl queue. The default is the fastest GPU.",
            parse=_device,
        ),
        Option(
            "precision",
            "How much is stored and computed in 16 bits.",
            "fp32",
            choices=PRECISIONS,
        ),
        Option("tuning", "How hard to search for the fastest kernels.", "off", choices=MODES),
        Option("tuning_file", "The file that holds the tuner's results.", parse=_path),
        Option("heuristics_file", "A file of your own rules for choosing kernels.", parse=_path),
        ALLOCATOR,
    )
    context: OpenCLContext
    _scanned: tuple[weakref.ref[Graph], str | None] | None = None
    """The last graph that was searched for a subnormal constant, and the finding."""

    @classmethod
    def unavailable_reason(cls) -> str | None:
        return devices.unavailable_reason()

    @classmethod
    def priority(cls) -> int:
        """A CPU is better served by Simd, and so is a machine with a slow GPU."""
        return 80 if ranking.has_gpu_worth_using() else 20

    @classmethod
    def devices(cls) -> list[Device]:
        infos = {name: devices.DeviceInfo.of(one) for name, one in devices.all_devices().items()}
        return [Device(name, f"{info.name} ({info.driver})") for name, info in infos.items()]

    def __init__(
        self, options: Mapping[str, object] | None = None, settings: Settings | None = None
    ) -> None:
        super().__init__(options, settings)
        self.context = context = self.options["device"] or open_device(ranking.best_gpu())
        file = self.options["heuristics_file"]
        own = [] if file is None else read_heuristics(file, context.info)
        verdict = self._verdict(own)
        info, self._failed = context.info, verdict.failures
        uploads = Uploads(context, self.allocator, self.options["precision"])
        refusals = Refusals(info, verdict.why_barred)
        tuning = self.options["tuning"], self.options["tuning_file"]
        self._tuner = Tuner(uploads, *tuning, own, refusals)
        new_arena = partial(_new_arena, context, self.allocator)
        workspace = Workspace(self.name, context, new_arena, info.largest_buffer, _ARENA_ALIGNMENT)
        rules = self._tuner.rules_for
        self.resources = SessionResources(uploads, workspace, StagingPool(context), rules, refusals)

    def _verdict(self, own: Sequence[Rule]) -> self_test.Verdict:
        return self_test.admit(self.context, own)

    def fingerprint(self) -> Fingerprint:
        if self._tuner.mode != "off":
            raise NotStorable("its kernels are being tuned")
        return super().fingerprint() | {
            "the device": repr(self.context.info),
            "shared memory": self.context.shares_memory,
            "precision": self.options["precision"],
            "the kernels' rules": cache.key_of(repr(self._tuner.rules)),
            "the failed variants": cache.key_of(repr(self._failed)),
        }

    def query(self, node: Node, graph: Graph) -> str | None:
        info = self.context.info
        if node.op_type in ("MoE", "QMoE"):
            return "it has no tiled kernel for experts, and would be slower than the CPU"
        names = filter(None, node.inputs + node.outputs)
        if not info.has_doubles and any(graph.types[name].dtype is F64 for name in names):
            return f"float64 needs cl_khr_fp64, which {info.name!r} lacks"
        reason = super().query(node, graph)
        return reason if reason or info.has_subnormals else self._needs_subnormals(node, graph)

    def _needs_subnormals(self, node: Node, graph: Graph) -> str | None:
        lack = f"and {self.context.info.name!r} takes subnormal numbers for 0"
        if divides_by_a_subnormal(node, graph):
            return f"its scale may be subnormal, {lack}"
        scanned = self._scanned
        if scanned is None or scanned[0]() is not graph:
            scanned = self._scanned = weakref.ref(graph), subnormal_scalar(graph)
        return scanned[1] and f"the constant {scanned[1]!r} is subnormal, {lack}"

    def copy_reason(self, value_type: ValueType) -> str | None:
        if self.context.shares_memory:
            return None
        return f"{self.context.info.name!r} does not share memory with the host"

    def build(self, graph: StageGraph) -> Program:
        ops = plan_operations(graph, self.resources.uploads, optimise=self.settings.optimize)
        build = partial(OpenCLProgram, ops, host=self)
        if self._tuner.mode == "off" or any(graph.output_parent_shapes):
            return build(graph)
        return TuningProgram(self._tuner, ops, graph, build)


def _new_arena(context: OpenCLContext, allocator: Allocator | None, nbytes: int) -> Block:
    if allocator is not None:
        return context.allocate(nbytes, allocator)
    # Some room to grow, so that a longer and longer input does not allocate every time.
    return context.allocate(max(nbytes, min(nbytes + nbytes // 4, context.info.largest_buffer)))
