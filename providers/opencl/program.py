"""A planned stage, ready to run at any sizes: launches back to back, and one wait."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyopencl as cl

from mortise.compiler.dtypes import Array, DType
from mortise.compiler.errors import DeviceFault, InvalidArgument
from mortise.compiler.kernel.opencl import VECTOR_BYTES
from mortise.compiler.schedule import layout
from mortise.compiler.schedule.memory import plan_memory
from mortise.compiler.sizes.bounds import require_exact
from mortise.compiler.sizes.evaluation import evaluator
from mortise.providers.compiled.program import StageGraph
from mortise.providers.compiled.workspace import Arena, Workspace
from mortise.providers.opencl.driver.devices import driver_call
from mortise.providers.opencl.driver.events import wait_for
from mortise.providers.opencl.driver.staging import Staging, StagingPool
from mortise.providers.opencl.frame import Frame
from mortise.providers.opencl.planning.plan import TunableOp
from mortise.providers.opencl.planning.weights import Uploads
from mortise.providers.opencl.profiler import events_of
from mortise.providers.opencl.table import Table, Variant
from mortise.providers.opencl.tuning.rules import Rule
from mortise.providers.run_state import current_run, record_copy
from mortise.providers.tensors import HOST, Block, Tensor
from mortise.providers.tensors.bound import block_of, fit
from mortise.providers.tensors.host import bytes_of


@dataclass(frozen=True)
class Resources:
    """What the stages of one session share."""

    provider: str
    uploads: Uploads
    workspace: Workspace
    stagings: StagingPool
    rules_for: Callable[[TunableOp], list[Rule]]


@dataclass
class _Lease:
    """A frame, and what its last run left in it."""

    frame: Frame
    symbols: tuple[int, ...] | None = None
    arena_slots: tuple[list[int], list[tuple[int, int]]] = field(default_factory=lambda: ([], []))
    placed: object = None


class OpenCLProgram:
    def __init__(self, sites: Sequence[TunableOp], graph: StageGraph, resources: Resources) -> None:
        self._resources, self._context = resources, resources.uploads.context
        self._graph = graph
        self._input_names, self._output_names = graph.input_names, graph.output_names
        self._dtypes = [tensor.dtype for tensor in graph.outputs]
        self.sites = [(site, _variants(site, resources.rules_for(site))) for site in sites]
        touched = [
            [buffer for v in variants for launch in v.launches for buffer in launch.buffers]
            for _, variants in self.sites
        ]
        self._memory = plan_memory(touched, resources.workspace.alignment)
        self._arena_slots = evaluator(graph.symbols, [self._memory.slot_bytes])
        self._shapes = evaluator(graph.symbols, [tensor.shape for tensor in graph.outputs])
        self._usual = Table(self._context, self.sites, graph.symbols)
        require_exact(self._usual.exact_magnitudes)
        self._idle: dict[Table, list[_Lease]] = {}
        self._operands: list[tuple[int, int]] = []
        self._tenants: list[tuple[int, int]] = []
        self._constants: list[tuple[int, Block]] = []
        for number, buffer in enumerate(self._usual.buffers):
            match buffer:
                case layout.InputBuffer(own):
                    self._operands.append((number, own))
                case layout.OutputBuffer(own):
                    self._operands.append((number, len(graph.inputs) + own))
                case layout.ArenaBuffer():
                    self._tenants.append((number, self._memory.slot_of[buffer]))
            if (block := resources.uploads.block_of(buffer)) is not None:
                self._constants.append((number, block))
        self._used = {operand for _, operand in self._operands}
        self._borrowed = [number for number, _ in self._operands + self._tenants]

    @cached_property
    def _general(self) -> Table:
        return Table(self._context, self.sites, self._graph.symbols, general=True)

    def _lease(self, table: Table, symbols: tuple[int, ...]) -> _Lease:
        idle = self._idle.setdefault(table, [])
        try:
            lease = idle.pop()
        except IndexError:
            lease = _Lease(Frame(table))
            for number, block in self._constants:
                lease.frame.bind(number, block.handle, block.start)
        if lease.symbols != symbols:
            (arena_slots,) = self._arena_slots(*symbols)
            self._context.require_room(max(arena_slots, default=0))
            sized = table.sized(symbols)
            if sized is None:
                idle.append(lease)
                return self._lease(self._general, symbols)
            lease.frame.resize(sized)
            lease.symbols, lease.arena_slots = (
                symbols,
                self._resources.workspace.arrange(arena_slots),
            )
        return lease

    def run(
        self, symbols: tuple[int, ...], inputs: Sequence[Any], targets: Sequence[Tensor | None]
    ) -> list[Any]:
        transfers = _Transfers(self._resources)
        try:
            return self._run(transfers, symbols, inputs, targets)
        except DeviceFault as fault:
            fault.inputs_intact = not transfers.has_launched
            raise

    def _run(
        self,
        transfers: _Transfers,
        symbols: tuple[int, ...],
        inputs: Sequence[Any],
        targets: Sequence[Tensor | None],
    ) -> list[Any]:
        resources, queue, state = self._resources, self._context.queue, current_run.get()
        with driver_call("run its kernels"):
            try:
                blocks = [
                    transfers.input(value, name) if number in self._used else None
                    for number, (value, name) in enumerate(
                        zip(inputs, self._input_names, strict=True)
                    )
                ]
                shapes = self._shapes(*symbols)
                blocks += map(transfers.output, shapes, self._dtypes, targets, self._output_names)
                aligned = not any(block and block.start % VECTOR_BYTES for block in blocks)
                lease = self._lease(self._usual if aligned else self._general, symbols)
                arena = resources.workspace.lease(lease.arena_slots[0], state)
                frame = lease.frame
                self._bind(lease, arena, blocks)
                frame.prepare()
                transfers.has_launched = True
                if state is None or state.events is None:
                    frame.enqueue(transfers.commands)
                else:
                    times = frame.run_timed()
                    state.events += events_of(resources.provider, times, self._graph, symbols)
                transfers.fetch()
                queue.finish()
                wait_for(transfers.commands)
            except BaseException:
                with contextlib.suppress(cl.Error):  # The device lets go of memory before we do.
                    queue.finish()
                raise
        complaint = frame.complaint()
        frame.forget(self._borrowed)
        self._idle[frame.table].append(lease)
        resources.workspace.release(arena)
        outputs = transfers.results()
        if complaint:
            raise InvalidArgument(complaint)
        return outputs

    def _bind(self, lease: _Lease, arena: Arena, operands: Sequence[Block | None]) -> None:
        frame, places = lease.frame, lease.arena_slots[1]
        for number, operand in self._operands:
            block = operands[operand]
            assert block is not None
            frame.bind(number, block.handle, block.start)
        if (arena.serial, lease.symbols) != lease.placed:
            for number, arena_slot in self._tenants:
                block, offset = arena.blocks[places[arena_slot][0]], places[arena_slot][1]
                frame.bind(number, block.handle, block.start + offset)
            lease.placed = arena.serial, lease.symbols


def _variants(site: TunableOp, rules: Sequence[Rule]) -> list[Variant]:
    launches = {config: site.launches(config) for config in dict.fromkeys(r.use for r in rules)}
    return [Variant(rule, launches[rule.use]) for rule in rules]


class _Transfers:
    """How one run's inputs and outputs reach the device: where they lie, or through staging."""

    def __init__(self, resources: Resources) -> None:
        self._context, self._pool = resources.uploads.context, resources.stagings
        self.commands: list[cl.Event] = []
        """The events of the run's transfers and launches."""
        self.has_launched = False
        self._leased: list[Staging] = []
        self._outputs: list[Any] = []
        self._fetched: list[tuple[Staging, Array]] = []

    def _stage(self, nbytes: int) -> Staging:
        self._leased.append(self._pool.lease(nbytes))
        return self._leased[-1]

    def input(self, value: Array | Tensor, name: str) -> Block:
        context = self._context
        if isinstance(value, Tensor):
            return block_of(value, context)
        reason = context.refusal_to_share(value)
        if reason is None:
            return context.share(HOST.over(value), 0, value.nbytes)
        staging = self._stage(value.nbytes)
        staging.host[: value.nbytes] = bytes_of(value)
        staging.send(context.queue, value.nbytes, self.commands)
        record_copy(name, value.nbytes, reason)
        return staging.block

    def output(
        self, shape: tuple[int, ...], dtype: DType, target: Tensor | None, name: str
    ) -> Block:
        context, nbytes = self._context, math.prod(shape) * dtype.itemsize
        if target is not None:
            fit(target, shape, name)
            self._outputs.append(target)
            return block_of(target, context)
        if context.shares_memory:
            block = context.allocate(nbytes)
            assert block.host is not None
            self._outputs.append(block.host.view(dtype).reshape(shape))
            return block
        staging = self._stage(nbytes)
        self._outputs.append(np.empty(shape, dtype))
        self._fetched.append((staging, self._outputs[-1]))
        record_copy(name, nbytes, f"{context.info.name!r} does not share memory with the host")
        return staging.block

    def fetch(self) -> None:
        for staging, array in self._fetched:
            staging.fetch(self._context.queue, array.nbytes, self.commands)

    def results(self) -> list[Any]:
        """Once the queue has finished."""
        for staging, array in self._fetched:
            bytes_of(array)[:] = staging.host[: array.nbytes]
        for staging in self._leased:
            self._pool.release(staging)
        return self._outputs
