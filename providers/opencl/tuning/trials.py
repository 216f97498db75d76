"""Runs one op's variants on random data, to check and to time them."""

import math
from collections.abc import Sequence

import numpy as np

from mortise.compiler.dtypes import BOOL, F16, FLOATS, U8, Array, DType
from mortise.compiler.errors import DeviceFault
from mortise.compiler.schedule.layout import Buffer
from mortise.compiler.sizes.evaluation import evaluator
from mortise.providers.compiled.program import StageGraph
from mortise.providers.opencl.driver.devices import driver_call
from mortise.providers.opencl.frame import OpenCLFrame
from mortise.providers.opencl.kernels.configs import Config, TeamConfig, TileConfig
from mortise.providers.opencl.kernels.gemm import TiledGemm
from mortise.providers.opencl.kernels.register_gemm import RegisterGemm
from mortise.providers.opencl.planning.binding import OpenCLLaunch, main_launch
from mortise.providers.opencl.planning.plan import TunableOp
from mortise.providers.opencl.planning.weights import Uploads
from mortise.providers.opencl.table import LaunchTable
from mortise.providers.opencl.tuning.rules import Rule
from mortise.providers.tensors import Block
from mortise.providers.tensors.host import bytes_of

_TOLERANCE = {2: 1e-2, 4: 1e-4, 8: 1e-10}
"""By a float's bytes, and relative to the largest value: variants add in different orders."""
_MOST_REPEATS = 5
_HOPELESS = 2
"""A variant that takes this many times the best so far is not timed again."""
_UNROUNDED = TeamConfig(16)
_IN_BYTES = TileConfig(4, 4, 4, 1, 1)


class WrongResult(Exception):
    pass


class Trials:
    """The first variant that is tried sets the results that all others have to give.

    A variant that rounds its factors in another way is held to a plain one that rounds as it does.
    """

    def __init__(
        self, op: TunableOp, graph: StageGraph, symbols: Sequence[int], uploads: Uploads
    ) -> None:
        self._op, self._graph, self._symbols, self._uploads = op, graph, symbols, uploads
        self._context = uploads.context
        self._random = np.random.default_rng(0)
        self._blocks: dict[Buffer, Block] = {}
        self._before: dict[Buffer, Array] = {}
        self._expected: dict[Config, dict[Buffer, Array]] = {}
        """The results for each way of rounding, under the plain variant that rounds that way."""
        self._best = math.inf

    def time(self, config: Config) -> float:
        """In nanoseconds. May raise `WrongResult`, or `DeviceFault` if the device refuses it."""
        with driver_call("try a kernel"):
            plain = _rounding_alike(self._op.launches(config))
            if self._expected and plain not in self._expected:
                self._checked(plain, plain)
            frame = self._checked(config, plain)
            best = self._run(frame)
            for _ in range(_MOST_REPEATS - 1 if best < _HOPELESS * self._best else 0):
                best = min(best, self._run(frame))
        self._best = min(self._best, best)
        return best

    def _checked(self, config: Config, plain: Config) -> OpenCLFrame:
        frame = self._frame(config)
        touched, written = frame.table.buffers, set[Buffer]().union(*self._expected.values())
        for buffer in written:
            self._context.write(self._blocks[buffer], bytes_of(self._before[buffer]))
        for buffer in self._before.keys() - written - set(touched):
            del self._before[buffer], self._blocks[buffer]  # An earlier variant's scratch.
        self._run(frame)
        if plain not in self._expected:
            after = {buffer: self._now(buffer) for buffer in self._before}
            changed = [b for b, x in after.items() if x.tobytes() != self._before[b].tobytes()]
            self._expected[plain] = {buffer: after[buffer] for buffer in changed}
            return frame
        for buffer, expected in self._expected[plain].items():
            if buffer in touched and not _agree(self._now(buffer), expected):
                raise WrongResult
        return frame

    def _frame(self, config: Config) -> OpenCLFrame:
        op, launches = self._op, self._op.launches(config)
        ways = [(Rule(op.operation, config), launches)]
        frame = OpenCLFrame(LaunchTable(self._context, {op: ways}, self._graph))
        if not frame.resize(self._symbols):
            raise DeviceFault("the problem is too large to be tuned")
        for number, buffer in enumerate(frame.table.buffers):
            if buffer not in self._blocks:
                constant = self._uploads.block_of(buffer)
                self._blocks[buffer] = constant or self._filled(buffer, _type_in(buffer, launches))
            frame.keep(number, self._blocks[buffer].handle, self._blocks[buffer].start)
        return frame

    def _filled(self, buffer: Buffer, dtype: DType) -> Block:
        sizes = evaluator(self._graph.symbols, [[self._graph.bytes_in(buffer)]])
        count = sizes(*self._symbols)[0][0] // dtype.itemsize
        if dtype in FLOATS:
            values = self._random.standard_normal(count, np.float32).astype(dtype)
        else:
            values = self._random.integers(0, 2 if dtype == BOOL else 8, count, U8).astype(dtype)
        block = self._context.allocate(values.nbytes)
        self._context.write(block, bytes_of(values))
        self._before[buffer] = values
        return block

    def _run(self, frame: OpenCLFrame) -> float:
        return sum(end - start for _, start, end in frame.run_timed())

    def _now(self, buffer: Buffer) -> Array:
        memory, wait = self._context.read(self._blocks[buffer])
        wait()
        return memory.view(self._before[buffer].dtype).copy()


def _rounding_alike(launches: Sequence[OpenCLLaunch]) -> Config:
    """A plain variant that rounds factors and partial sums as these launches do."""
    kernel = main_launch(launches).kernel
    if not isinstance(kernel, TiledGemm | RegisterGemm):
        return _UNROUNDED
    if not kernel.product.in_halves:
        return _IN_BYTES if kernel.product.scales else _UNROUNDED
    depth = kernel.config.depth if isinstance(kernel, TiledGemm) else kernel.depth
    # A tile with slices never rounds its left side to bytes.
    return TileConfig(4, 4, depth, 1, 1, slices=2)


def _type_in(buffer: Buffer, launches: Sequence[OpenCLLaunch]) -> DType:
    launch = next(launch for launch in launches if buffer in launch.buffers)
    slot = launch.buffers.index(buffer)
    return F16 if slot in launch.fp16_slots else launch.dtypes[slot]


def _agree(found: Array, expected: Array) -> bool:
    ours, theirs = found.astype(float), expected.astype(float)
    if expected.dtype not in FLOATS:  # A sum that is rounded to an integer may land on either side.
        return bool((abs(ours - theirs) <= 1).all() and (ours != theirs).mean() < 0.01)
    scale = abs(theirs[np.isfinite(theirs)]).max(initial=0)
    return np.allclose(ours, theirs, 0, _TOLERANCE[expected.itemsize] * scale, equal_nan=True)
