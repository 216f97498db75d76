"""The passes between lowering and a provider's planner, in the order in which they run.

A pass takes a `StageIR` and returns a new one. It never changes what it was given.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mortise.compiler.dump import DumpFolder
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.passes.attention import recognise_attention
from mortise.compiler.passes.fusion import fuse
from mortise.compiler.passes.inverted_residuals import fuse_inverted_residuals
from mortise.compiler.passes.long_sums import split_long_sums
from mortise.compiler.passes.nested_reductions import merge_reductions
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.passes.padding import absorb_padding
from mortise.compiler.passes.precision import narrow_to_bfloat16
from mortise.compiler.passes.printing import IRPrinter
from mortise.compiler.passes.problems import describe_problems
from mortise.compiler.passes.quantised import recognise_quantised
from mortise.compiler.passes.subnormals import flush_subnormals
from mortise.compiler.passes.thin_products import expand_thin_products
from mortise.compiler.passes.tied_tables import share_tied_tables
from mortise.compiler.passes.verification import Invariant, described, fused, verifying, well_formed
from mortise.compiler.schedule.steps import StageIR


@dataclass(frozen=True)
class Pass:
    """It runs if `applies` is true of the provider's options."""

    name: str
    run: Callable[[StageIR, PassOptions], StageIR]
    needs: Sequence[Invariant]
    guarantees: Sequence[Invariant]
    applies: Callable[[PassOptions], object] = lambda options: options.optimise


GRAPH, STEPS, PROBLEMS = [well_formed], [fused], [fused, described]
"""The invariants of the three states that the IR goes through."""


def _fuse(ir: StageIR, options: PassOptions) -> StageIR:
    return fuse(ir.outputs, enabled=options.optimise, repeats_scalars=options.spare_launches)


PASSES = (
    Pass("recognise-quantised", recognise_quantised, GRAPH, GRAPH),
    Pass("recognise-attention", recognise_attention, GRAPH, GRAPH),
    Pass("expand-thin-products", expand_thin_products, GRAPH, GRAPH, lambda o: o.expand_thin),
    Pass("split-long-sums", split_long_sums, GRAPH, GRAPH, lambda o: o.split_sums),
    Pass("absorb-padding", absorb_padding, GRAPH, GRAPH),
    Pass("merge-reductions", merge_reductions, GRAPH, GRAPH, lambda o: o.spare_launches),
    Pass("narrow-to-bfloat16", narrow_to_bfloat16, GRAPH, GRAPH, lambda o: o.bfloat16),
    Pass("fuse", _fuse, GRAPH, STEPS, lambda o: True),
    Pass("flush-subnormals", flush_subnormals, STEPS, STEPS, lambda o: o.flush_subnormals),
    Pass("describe-problems", describe_problems, STEPS, PROBLEMS, lambda o: True),
    Pass("share-tied-tables", share_tied_tables, PROBLEMS, PROBLEMS),
    Pass(
        "fuse-inverted-residuals",
        fuse_inverted_residuals,
        PROBLEMS,
        PROBLEMS,
        lambda o: o.cached_image_bytes,
    ),
)


def run_passes(outputs: Sequence[Tensor], options: PassOptions, dump: DumpFolder) -> StageIR:
    """With `MORTISE_VERIFY` set, as it is in the tests, each pass's conditions are checked."""
    ir, printer = StageIR(outputs), IRPrinter(dump)
    printer.write("0-lowered", ir)
    for number, each in enumerate(PASSES, 1):
        if each.applies(options):
            run = each.run
            if os.environ.get("MORTISE_VERIFY"):
                run = verifying(each.name, run, each.needs, each.guarantees)
            ir = run(ir, options)
            printer.write(f"{number}-{each.name}", ir)
    return ir
