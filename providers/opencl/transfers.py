"""How one run's inputs and outputs reach the device: where they lie, or through staging."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from mortise.compiler.dtypes import Array, DType
from mortise.providers.opencl.driver.context import OpenCLContext
from mortise.providers.opencl.driver.events import wait_for
from mortise.providers.opencl.driver.staging import Staging, StagingPool
from mortise.providers.run_state import record_copy
from mortise.providers.tensors import HOST, Block, Tensor
from mortise.providers.tensors.bound import block_of, fit
from mortise.providers.tensors.host import bytes_of


class Transfers:
    """Call `input` and `output` for each operand, then `settle`, launch, and `finish`."""

    def __init__(self, context: OpenCLContext, pool: StagingPool) -> None:
        self._context, self._pool = context, pool
        self.commands: list[cl.Event] = []
        """The events of the run's transfers and launches."""
        self.has_launched = False
        self.blocks: list[Block | None] = []
        """The operands. An input that no kernel reads has none."""
        self.outputs: list[Any] = []
        self._callers: list[int] = []
        """The numbers of the operands that lie in the caller's memory."""
        self._has_wrapped = False
        """Whether any of those has got its buffer only for this run."""
        self._written: list[int] = []
        self._leased: list[Staging] = []
        self._fetched: list[tuple[Staging, Array]] = []

    def _stage(self, nbytes: int) -> Staging:
        staging = self._pool.lease(nbytes)
        self._leased.append(staging)
        self.blocks.append(staging.block)
        return staging

    def _use(self, block: Block) -> None:
        self._has_wrapped |= block.host is not None and block.owner is not None
        self._callers.append(len(self.blocks))
        self.blocks.append(block)

    def input(self, value: Array | Tensor, name: str) -> None:
        context = self._context
        if isinstance(value, Tensor):
            self._use(block_of(value, context))
        elif (reason := context.refusal_to_share(value)) is None:
            self._use(context.share(HOST.over(value), 0, value.nbytes))
        else:
            staging, data = self._stage(value.nbytes), bytes_of(value)
            for start, end in staging.pieces(len(data)):
                if start:  # A driver may hold commands back until it is told to begin.
                    context.queue.flush()
                staging.host[start:end] = data[start:end]
                staging.send(context.queue, end, self.commands, start)
            record_copy(name, value.nbytes, reason)

    def output(
        self, shape: tuple[int, ...], dtype: DType, target: Tensor | None, name: str
    ) -> None:
        context, nbytes = self._context, math.prod(shape) * dtype.itemsize
        if target is not None:
            fit(target, shape, name)
            self.outputs.append(target)
            self._written.append(len(self.blocks))
            self._use(block_of(target, context))
        elif context.shares_memory:
            block = context.allocate(nbytes)
            assert block.host is not None
            self.outputs.append(block.host.view(dtype).reshape(shape))
            self._written.append(len(self.blocks))
            self.blocks.append(block)
        else:
            self.outputs.append(np.empty(shape, dtype))
            self._fetched.append((self._stage(nbytes), bytes_of(self.outputs[-1])))
            record_copy(name, nbytes, f"{context.info.name!r} does not share memory with the host")

    def settle(self) -> None:
        """Merge the caller's overlapping buffers, and show the device the host's writes."""
        context = self._context
        if self._has_wrapped and len(self._callers) > 1:
            merged = context.without_overlaps(self._blocks_at(self._callers))
            for number, block in zip(self._callers, merged, strict=True):
                self.blocks[number] = block
        if not context.is_coherent:
            for block in self._blocks_at(self._callers):
                self.commands += context.send(block)

    def _blocks_at(self, numbers: Sequence[int]) -> list[Block]:
        return [block for number in numbers if (block := self.blocks[number])]

    def finish(self) -> None:
        """Fetch the outputs and wait. Each piece is copied out while the next ones arrive."""
        context, commands = self._context, self.commands
        if not context.is_coherent:
            for block in self._blocks_at(self._written):
                commands += context.fetch(block)
        early, last = [], []
        for staging, data in self._fetched:
            for start, end in staging.pieces(len(data)):
                staging.fetch(context.queue, end, commands, start)
                if end < len(data):
                    early.append((commands[-1], data[start:end], staging.host[start:end]))
                else:
                    last.append((data[start:], staging.host[start:end]))
        for arrival, goal, source in early:
            wait_for([arrival])
            goal[:] = source
        context.queue.finish()
        wait_for(commands)
        for goal, source in last:
            goal[:] = source
        for staging in self._leased:
            self._pool.release(staging)
