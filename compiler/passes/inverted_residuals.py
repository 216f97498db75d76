"""Fuses a depthwise convolution with the pointwise ones before and after it, as in MobileNet.

The wide tensors between the three then never leave the cache.
"""

from collections import Counter
from dataclasses import dataclass, replace

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.scalar import Load
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.problems.convolution import ConvProblem
from mortise.compiler.schedule.steps import Problem, StageIR, Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import product

_FEWEST_ROWS = 24
"""Threads share the fused kernel by rows of the image, so a low image would leave them idle."""
_LONGEST_WINDOW = 15


@dataclass(frozen=True)
class InvertedResidualProblem(Problem):
    expand: ConvProblem | None
    depthwise: ConvProblem
    project: ConvProblem | None


def fuse_inverted_residuals(ir: StageIR, options: PassOptions) -> StageIR:
    steps = ir.each_step()
    readers = Counter(x.tensor for step in steps for x in step.all_loads)
    readers.update([*ir.outputs, *ir.pieces])

    def is_only_input(first: ConvProblem, second: ConvProblem) -> bool:
        """Whether a large result goes to the second convolution as it is, and nowhere else."""
        between = first.step.output
        nbytes = estimate(product(between.shape[1:])) * F32.itemsize
        left, element = second.left, Load(between, between.position)
        is_direct = left.output.shape == between.shape and left.body is element
        is_large = between.dtype == F32 and nbytes >= (options.cached_image_bytes or 0)
        return is_direct and is_large and readers[between] == 1

    def pointwise(work: Step | Problem) -> ConvProblem | None:
        if not isinstance(work, ConvProblem) or work.dtype.itemsize == 1 or work.groups > 1:
            return None
        nbytes = work.rights[0].output.size * F32.itemsize
        is_small = isinstance(nbytes, int) and nbytes <= options.cached_weight_bytes
        is_plain = all(w.length == w.stride == 1 for w in work.windows) and not work.is_padded
        return work if is_small and is_plain and isinstance(work.left.body, Load) else None

    result: list[Step | Problem] = []
    pending = list(reversed(ir.steps))
    while pending:
        work = pending.pop()
        if isinstance(work, ConvProblem) and _is_tall_depthwise(work):
            before = pointwise(result[-1]) if result else None
            after = pointwise(pending[-1]) if pending else None
            expand = before if before and is_only_input(before, work) else None
            project = after if after and is_only_input(work, after) else None
            del result[len(result) - bool(expand) :], pending[len(pending) - bool(project) :]
            if expand or project:
                members = tuple(x.step for x in (expand, work, project) if x)
                work = InvertedResidualProblem(members, expand, work, project)
        result.append(work)
    return replace(ir, steps=result)


def _is_tall_depthwise(conv: ConvProblem) -> bool:
    is_image = len(conv.windows) == 2 and estimate(conv.row_shape[1]) >= _FEWEST_ROWS
    return is_image and conv.dtype == F32 and conv.is_depthwise(_LONGEST_WINDOW)
