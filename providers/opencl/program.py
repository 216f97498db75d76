"""A planned stage, ready to run at any sizes: launches back to back, and one wait."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pyopencl as cl

from mortise.compiler.deferred import deferring, state_of
from mortise.compiler.dtypes import F64
from mortise.compiler.errors import DeviceFault, IncompleteProgram
from mortise.compiler.ir.tensor import Pointwise, ancestry
from mortise.compiler.kernel.opencl import VECTOR_BYTES
from mortise.compiler.schedule import layout
from mortise.compiler.schedule.memory import plan_memory
from mortise.compiler.sizes.bounds import require_exact
from mortise.compiler.sizes.evaluation import evaluator
from mortise.providers.compiled.profiler import Profiler
from mortise.providers.compiled.program import StageGraph, UnsupportedNode
from mortise.providers.compiled.workspace import Arena, Workspace
from mortise.providers.opencl.driver.devices import driver_call
from mortise.providers.opencl.driver.staging import StagingPool
from mortise.providers.opencl.frame import OpenCLFrame
from mortise.providers.opencl.planning.plan import TunableOp
from mortise.providers.opencl.planning.weights import Uploads
from mortise.providers.opencl.refusals import KernelRefused, Refusals
from mortise.providers.opencl.table import Alternatives, LaunchTable
from mortise.providers.opencl.transfers import Transfers
from mortise.providers.opencl.tuning.rules import Rule
from mortise.providers.run_state import current_run
from mortise.providers.tensors import Block, Tensor


@dataclass(frozen=True)
class SessionResources:
    """What the stages of one session share."""

    uploads: Uploads
    workspace: Workspace
    stagings: StagingPool
    rules_for: Callable[[TunableOp], list[Rule]]
    refusals: Refusals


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
        if self._usual.uses_doubles and not self._context.info.has_doubles:
            raise _needs_doubles(graph, self._context.info.name)
        require_exact(self._usual.exact_magnitudes)
        self._usual.dump()
        self._profiler = Profiler(workspace.provider, graph.symbols, self._usual.summaries)
        self._idle: dict[LaunchTable, list[OpenCLFrame]] = {}
        self._operands: list[tuple[int, int]] = []
        in_arena = []
        self._constants: list[tuple[int, Block]] = []
        for number, buffer in enumerate(self._usual.buffers):
            match buffer:
                case layout.InputBuffer(own):
                    self._operands.append((number, own))
                case layout.OutputBuffer(own):
                    self._operands.append((number, len(graph.inputs) + own))
                case layout.ArenaBuffer():
                    in_arena.append((number, memory.slot_of[buffer]))
            if (block := resources.uploads.block_of(buffer)) is not None:
                self._constants.append((number, block))
        self._used = {operand for _, operand in self._operands}
        self._arena_buffers, self._their_slots = np.array(in_arena, np.intp).reshape(-1, 2).T.copy()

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
                frame.keep(number, block.handle, block.start)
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
        transfers = Transfers(self._context, self._resources.stagings)
        try:
            return self._run(transfers, symbols, inputs, targets)
        except DeviceFault as fault:
            fault.inputs_intact = not transfers.has_launched
            if isinstance(fault, KernelRefused) and self._resources.refusals.note(fault):
                is_in_place = any(target is x for target in targets for x in inputs)
                if fault.inputs_intact or not is_in_place:
                    raise IncompleteProgram from fault
            raise

    def _run(
        self,
        transfers: Transfers,
        symbols: tuple[int, ...],
        inputs: Sequence[Any],
        targets: Sequence[Tensor | None],
    ) -> list[Any]:
        resources, queue, state = self._resources, self._context.queue, current_run.get()
        with driver_call("run its kernels"):
            try:
                blocks = transfers.blocks
                for number, given in enumerate(zip(inputs, self._input_names, strict=True)):
                    if number in self._used:
                        transfers.input(*given)
                    else:
                        blocks.append(None)
                shapes = self._shapes(*symbols)
                for output in zip(shapes, self._dtypes, targets, self._output_names, strict=True):
                    transfers.output(*output)
                transfers.settle()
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
                transfers.finish()
            except BaseException:
                with contextlib.suppress(cl.Error):  # The device lets go of memory before we do.
                    queue.finish()
                raise
        failure = frame.failure()
        frame.forget()
        self._idle[frame.table].append(frame)
        resources.workspace.release(arena, state)
        if failure:
            raise failure
        return transfers.outputs

    def _bind(self, frame: OpenCLFrame, arena: Arena, operands: Sequence[Block | None]) -> None:
        for number, operand in self._operands:
            block = operands[operand]
            assert block is not None
            frame.bind(number, block.handle, block.start)
        if arena.serial == frame.arena_serial:
            return
        blocks, places = arena.blocks, frame.arena_places
        homes = arena.serial, [which for which, _ in places]
        if homes != frame.arena_homes:
            for number, slot in zip(self._arena_buffers.tolist(), self._their_slots, strict=True):
                frame.bind(number, blocks[places[slot][0]].handle, 0)
        offsets = np.array([blocks[which].start + offset for which, offset in places], np.int64)
        frame.move(self._arena_buffers, offsets[self._their_slots])
        frame.arena_serial, frame.arena_homes = arena.serial, homes


def _needs_doubles(graph: StageGraph, device: str) -> UnsupportedNode:
    """Names the first node that computes in float64, although its operands have other types."""
    error = UnsupportedNode(f"it computes in float64, and {device!r} lacks cl_khr_fp64")
    for tensor in ancestry(graph.outputs):
        parts = tensor.form.exprs if isinstance(tensor.form, Pointwise) else []
        if tensor.origin and any(x.dtype == F64 for x in (tensor, *parts)):
            error.origin = tensor.origin
            break
    return error


def _in_host_time(times: Sequence[tuple[int, int, int]]) -> list[tuple[int, ...]]:
    """The last launch has only just ended, which ties the device's clock to the host's."""
    lag = time.perf_counter_ns() - (times[-1][2] if times else 0)
    return [(number, start + lag, end + lag, 1) for number, start, end in times]


def _alternatives(op: TunableOp, rules: Sequence[Rule]) -> Alternatives:
    launches = {config: op.launches(config) for config in dict.fromkeys(r.use for r in rules)}
    return [(rule, launches[rule.use]) for rule in rules]
