"""The passes between lowering and a provider's planner, in the order in which they run.

A pass takes a `StageIR` and returns a new one. It never changes what it was given.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from mortise.compiler.dump import DumpFolder
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.passes.attention import recognise_attention
from mortise.compiler.passes.fusion import fuse
from mortise.compiler.passes.inverted_residuals import fuse_inverted_residuals
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.passes.padding import absorb_padding
from mortise.compiler.passes.precision import narrow_to_bfloat16
from mortise.compiler.passes.printing import IRPrinter
from mortise.compiler.passes.problems import describe_problems
from mortise.compiler.passes.quantised import recognise_quantised
from mortise.compiler.passes.subnormals import flush_subnormals
from mortise.compiler.passes.verification import Invariant, described, fused, verifying, well_formed
from mortise.compiler.schedule.steps import StageIR


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[StageIR, PassOptions], StageIR]
    needs: Sequence[Invariant]
    guarantees: Sequence[Invariant]
    applies: Callable[[PassOptions], object] = lambda options: options.optimise


PASSES = (
    Pass("recognise-quantised", recognise_quantised, needs=[well_formed], guarantees=[well_formed]),
    Pass("recognise-attention", recognise_attention, needs=[well_formed], guarantees=[well_formed]),
    Pass("absorb-padding", absorb_padding, needs=[well_formed], guarantees=[well_formed]),
    Pass(
        "narrow-to-bfloat16",
        narrow_to_bfloat16,
        needs=[well_formed],
        guarantees=[well_formed],
        applies=lambda options: options.bfloat16_weights_above is not None,
    ),
    Pass(
        "fuse",
        lambda ir, options: fuse(ir.outputs, enabled=options.optimise),
        needs=[well_formed],
        guarantees=[fused],
        applies=lambda options: True,
    ),
    Pass(
        "flush-subnormals",
        flush_subnormals,
        needs=[fused],
        guarantees=[fused],
        applies=lambda options: options.optimise and options.flush_subnormals,
    ),
    Pass(
        "describe-problems",
        describe_problems,
        needs=[fused],
        guarantees=[fused, described],
        applies=lambda options: True,
    ),
    Pass(
        "fuse-inverted-residuals",
        fuse_inverted_residuals,
        needs=[fused, described],
        guarantees=[fused, described],
        applies=lambda options: options.optimise and options.cached_image_bytes,
    ),
)


def run_passes(outputs: Sequence[Tensor], options: PassOptions, dump: DumpFolder) -> StageIR:
    """With `MORTISE_VERIFY` set, as it is in the tests, each pass's conditions are checked."""
    ir, printer = StageIR(outputs), IRPrinter()
    dump.write("passes/0-lowered.txt", partial(printer.text, ir))
    for number, each in enumerate(PASSES, 1):
        if each.applies(options):
            run = each.run
            if os.environ.get("MORTISE_VERIFY"):
                run = verifying(each.name, run, each.needs, each.guarantees)
            ir = run(ir, options)
            dump.write(f"passes/{number}-{each.name}.txt", partial(printer.text, ir))
    return ir
