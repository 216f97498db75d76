"""A planned stage, ready to run at any sizes: launches back to back, and one wait."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pyopencl as cl

from mortise.compiler.deferred import deferring, state_of
from mortise.compiler.dtypes import Array, DType
from mortise.compiler.errors import DeviceFault, IncompleteProgram
from mortise.compiler.kernel.opencl import VECTOR_BYTES
from mortise.compiler.schedule import layout
from mortise.compiler.schedule.memory import plan_memory
from mortise.compiler.sizes.bounds import require_exact
from mortise.compiler.sizes.evaluation import evaluator
from mortise.providers.compiled.profiler import Profiler
from mortise.providers.compiled.program import StageGraph
from mortise.providers.compiled.workspace import Arena, Workspace
from mortise.providers.opencl.driver.devices import driver_call
from mortise.providers.opencl.driver.events import wait_for
from mortise.providers.opencl.driver.staging import Staging, StagingPool
from mortise.providers.opencl.frame import OpenCLFrame
from mortise.providers.opencl.planning.plan import TunableOp
from mortise.providers.opencl.planning.weights import Uploads
from mortise.providers.opencl.table import Alternatives, LaunchTable
from mortise.providers.opencl.tuning.rules import Rule
from mortise.providers.run_state import current_run, record_copy
from mortise.providers.tensors import HOST, Block, Tensor
from mortise.providers.tensors.bound import block_of, fit
from mortise.providers.tensors.host import bytes_of


@dataclass(frozen=True)
class SessionResources:
    """What the stages of one session share."""

    uploads: Uploads
    workspace: Workspace
    stagings: StagingPool
    rules_for: Callable[[TunableOp], list[Rule]]


class ProgramHost(Protocol):
    resources: SessionResources


@deferring("_profiler")
class OpenCLProgram:
    def __init__(self, ops: Sequence[TunableOp], graph: StageGraph, host: ProgramHost) -> None:
        self._host, resources = host, host.resources
        self._resources, self._context = resources, resources.uploads.context
        self._graph, workspace = graph, resources.workspace
        self._input_names, self._output_names = graph.input_names, graph.output_names
        self._dtypes = [tensor.dtype for tensor in graph.outputs]
        self._ops = {op: _alternatives(op, resources.rules_for(op)) for op in ops}
        each_op = ([x for _, launches in ways for x in launches] for ways in self._ops.values())
        touched = [[buffer for x in launches for buffer in x.buffers] for launches in each_op]
        memory = plan_memory(touched, workspace.alignment)
        self._arena_slots = evaluator(graph.symbols, [memory.slot_bytes])
        self._shapes = evaluator(graph.symbols, [tensor.shape for tensor in graph.outputs])
        self._usual = LaunchTable(self._context, self._ops, graph)
        require_exact(self._usual.exact_magnitudes)
        self._usual.dump()
        self._profiler = Profiler(workspace.provider, graph.symbols, self._usual.summaries)
        self._idle: dict[LaunchTable, list[OpenCLFrame]] = {}
        self._operands: list[tuple[int, int]] = []
        self._arena_buffers: list[tuple[int, int]] = []
        self._constants: list[tuple[int, Block]] = []
        for number, buffer in enumerate(self._usual.buffers):
            match buffer:
                case layout.InputBuffer(own):
                    self._operands.append((number, own))
                case layout.OutputBuffer(own):
                    self._operands.append((number, len(graph.inputs) + own))
                case layout.ArenaBuffer():
                    self._arena_buffers.append((number, memory.slot_of[buffer]))
            if (block := resources.uploads.block_of(buffer)) is not None:
                self._constants.append((number, block))
        self._used = {operand for _, operand in self._operands}
        self._borrowed = [number for number, _ in self._operands + self._arena_buffers]

    def __getstate__(self) -> dict[str, Any]:
        return state_of(self, without=("_resources", "_graph", "_ops")) | {"_idle": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _resources=state["_host"].resources, _ops=None)

    @cached_property
    def _general(self) -> LaunchTable:
        """The same launches, for 64-bit indices and unaligned buffers."""
        if self._ops is None:
            raise IncompleteProgram
        table = LaunchTable(self._context, self._ops, self._graph, general=True)
        table.dump()
        return table

    def _lease(self, table: LaunchTable, symbols: tuple[int, ...]) -> OpenCLFrame:
        idle = self._idle.setdefault(table, [])
        try:
            frame = idle.pop()
        except IndexError:
            frame = OpenCLFrame(table)
            for number, block in self._constants:
                frame.bind(number, block.handle, block.start)
        if frame.symbols != symbols:
            (slot_bytes,) = self._arena_slots(*symbols)
            self._context.require_room(max(slot_bytes, default=0))
            if not frame.resize(symbols):
                idle.append(frame)
                return self._lease(self._general, symbols)
            frame.arena_needs, frame.arena_places = self._resources.workspace.arrange(slot_bytes)
        return frame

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
                given = enumerate(zip(inputs, self._input_names, strict=True))
                blocks = [transfers.input(*x) if n in self._used else None for n, x in given]
                shapes = self._shapes(*symbols)
                blocks += map(transfers.output, shapes, self._dtypes, targets, self._output_names)
                aligned = not any(block and block.start % VECTOR_BYTES for block in blocks)
                frame = self._lease(self._usual if aligned else self._general, symbols)
                arena = resources.workspace.lease(frame.arena_needs, state)
                self._bind(frame, arena, blocks)
                frame.prepare()
                transfers.has_launched = True
                if state is None or state.events is None:
                    frame.enqueue(transfers.commands)
                else:
                    state.events += self._profiler.events(symbols, _in_host_time(frame.run_timed()))
                transfers.fetch()
                queue.finish()
                wait_for(transfers.commands)
            except BaseException:
                with contextlib.suppress(cl.Error):  # The device lets go of memory before we do.
                    queue.finish()
                raise
        failure = frame.failure()
        frame.forget(self._borrowed)
        self._idle[frame.table].append(frame)
        resources.workspace.release(arena, state)
        outputs = transfers.results()
        if failure:
            raise failure
        return outputs

    def _bind(self, frame: OpenCLFrame, arena: Arena, operands: Sequence[Block | None]) -> None:
        for number, operand in self._operands:
            block = operands[operand]
            assert block is not None
            frame.bind(number, block.handle, block.start)
        if arena.serial != frame.arena_serial:
            for number, slot in self._arena_buffers:
                which, offset = frame.arena_places[slot]
                frame.bind(number, arena.blocks[which].handle, arena.blocks[which].start + offset)
            frame.arena_serial = arena.serial


def _in_host_time(times: Sequence[tuple[int, int, int]]) -> list[tuple[int, ...]]:
    """The last launch has only just ended, which ties the device's clock to the host's."""
    lag = time.perf_counter_ns() - (times[-1][2] if times else 0)
    return [(number, start + lag, end + lag, 1) for number, start, end in times]


def _alternatives(op: TunableOp, rules: Sequence[Rule]) -> Alternatives:
    launches = {config: op.launches(config) for config in dict.fromkeys(r.use for r in rules)}
    return [(rule, launches[rule.use]) for rule in rules]


class _Transfers:
    """How one run's inputs and outputs reach the device: where they lie, or through staging."""

    def __init__(self, resources: SessionResources) -> None:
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
