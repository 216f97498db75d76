"""Joins a depthwise launch with the pointwise ones round it, where that saves memory traffic."""

from collections import Counter
from collections.abc import Sequence

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.scalar import Expr, Read, walk
from mortise.compiler.schedule.layout import ArenaBuffer, Buffer
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import Shape, dense_strides, flatten
from mortise.compiler.sizes.symbolic import Size, product, total
from mortise.providers.simd.kernels.depthwise import DepthwiseConv
from mortise.providers.simd.kernels.gemm import Gemm
from mortise.providers.simd.kernels.inverted_residual import InvertedResidual
from mortise.providers.simd.planning.plan import SimdLaunch

_SMALLEST_TENSOR = 128 * 1024
"""In floats for each image. A smaller one stays in L2 anyway."""
_FEWEST_ROWS = 24
"""Bands are all that threads can share."""


def join_bands(launches: Sequence[SimdLaunch]) -> list[SimdLaunch]:
    uses = Counter(buffer for launch in launches for buffer in launch.buffers)
    joined: list[SimdLaunch] = []
    pending = list(reversed(launches))
    while pending:
        launch = pending.pop()
        middle = launch.kernel
        if isinstance(middle, DepthwiseConv) and _is_plane(middle) and not launch.check_messages:
            before = joined.pop() if joined and _expands(joined[-1], launch, uses) else None
            after = pending.pop() if pending and _projects(launch, pending[-1], uses) else None
            if before or after:
                launch = _joined(before, launch, after)
        joined.append(launch)
    return joined


def _is_plane(middle: DepthwiseConv) -> bool:
    return len(middle.rows) == 2 and estimate(middle.rows[1].extent) >= _FEWEST_ROWS


def _pointwise(launch: SimdLaunch, middle: DepthwiseConv, plane: Shape) -> Gemm | None:
    gemm = launch.kernel
    if not isinstance(gemm, Gemm) or launch.check_messages or len(gemm.parts) > 1:
        return None
    pixels = product(plane)
    large = estimate(pixels * middle.channel.extent) >= _SMALLEST_TENSOR
    whole = gemm.batch.extent == 1 and gemm.row.extent == middle.rows[0].extent * pixels
    return gemm if large and whole and gemm.is_resident and not gemm.tile.indirect else None


def _is_dense(read: Expr, position: Sequence[Size], shape: Sequence[Size]) -> bool:
    moving = [0 if length == 1 else at for at, length in zip(position, shape, strict=True)]
    dense = flatten(moving, dense_strides(shape))
    return isinstance(read, Read) and read.dtype == F32 and read.offset == dense


def _is_private(buffer: Buffer, uses: Counter[Buffer]) -> bool:
    return isinstance(buffer, ArenaBuffer) and uses[buffer] == 2


def _reads_slot(body: Expr, slot: int) -> bool:
    return any(isinstance(expr, Read) and expr.slot == slot for expr in walk(body))


def _expands(first: SimdLaunch, second: SimdLaunch, uses: Counter[Buffer]) -> bool:
    middle = second.kernel
    assert isinstance(middle, DepthwiseConv)
    gemm = _pointwise(first, middle, middle.source_shape)
    if gemm is None:
        return False
    (part,), image, channel = gemm.parts, middle.rows[0], middle.channel
    line = middle.windows[0].source(middle.rows[1], middle.taps[0])
    shape = image.extent, *middle.source_shape, channel.extent
    between = first.buffers[part.target.slot]
    return (
        _is_dense(part.target, (gemm.row, part.index), (gemm.row.extent, channel.extent))
        and _is_dense(middle.element, (image, line, middle.source, channel), shape)
        and between is second.buffers[middle.element.slot]
        and _is_private(between, uses)
        and not _reads_slot(middle.body, middle.element.slot)
    )


def _projects(first: SimdLaunch, second: SimdLaunch, uses: Counter[Buffer]) -> bool:
    middle = first.kernel
    assert isinstance(middle, DepthwiseConv)
    position = *middle.rows, middle.pixel, middle.channel
    shape = tuple(index.extent for index in position)
    gemm = _pointwise(second, middle, shape[1:3])
    between = first.buffers[middle.target.slot]
    return (
        gemm is not None
        and gemm.step.extent == shape[-1]
        and _is_dense(middle.target, position, shape)
        and _is_dense(gemm.left, (gemm.row, 0), (gemm.row.extent, shape[-1]))
        and between is second.buffers[gemm.left.slot]
        and _is_private(between, uses)
        and not _reads_slot(gemm.parts[0].body, gemm.left.slot)
    )


def _joined(before: SimdLaunch | None, launch: SimdLaunch, after: SimdLaunch | None) -> SimdLaunch:
    expand, project = (
        x.kernel if x and isinstance(x.kernel, Gemm) else None for x in (before, after)
    )
    middle = launch.kernel
    assert isinstance(middle, DepthwiseConv)
    members = [member for member in (before, launch, after) if member]
    gone = [
        launch.buffers[x.slot]
        for x, gemm in ((middle.element, expand), (middle.target, project))
        if gemm
    ]
    # The slots of the tensors between members are never read, and must claim no memory.
    unused = launch.buffers[middle.weights_slot]
    buffers = [unused if b in gone else b for member in members for b in member.buffers]
    second = len(before.buffers) if before else 0
    return SimdLaunch(
        InvertedResidual(expand, middle, project, (0, second, second + len(launch.buffers))),
        buffers,
        [],
        tuple(name for member in members for name in member.origins),
        total(member.flops for member in members),
    )
