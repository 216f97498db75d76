"""Finds the steps that only copy a tensor's elements in order, and can be spared."""

from dataclasses import replace

from mortise.compiler.ir.anchors import MatMul
from mortise.compiler.ir.movement import reshape
from mortise.compiler.ir.scalar import Load
from mortise.compiler.ir.tensor import Procedure, Tensor
from mortise.compiler.schedule.layout import Layout
from mortise.compiler.schedule.steps import Problem, StageIR, Step
from mortise.compiler.sizes.indexing import dense_strides


def plain_load(step: Step) -> Load | None:
    return step.body if isinstance(step.body, Load) and not step.anchor else None


def reshaped_source(step: Step, is_dense: bool) -> Tensor | None:
    """The tensor that the step copies in row-major order. Only dense memory can be reshaped."""
    load, result = plain_load(step), step.output
    if load is None or load.tensor.size != result.size:
        return None
    if load.tensor.shape != result.shape and not is_dense:
        return None
    return load.tensor if reshape(load.tensor, result.shape)[result.position] is load else None


def without_final_reshapes(ir: StageIR, layout: Layout) -> StageIR:
    """A tensor that is row-major anyway is computed straight into the output that reshapes it."""
    anchors = {step.output: step.anchor for step in ir.each_step()}

    def is_spared(work: Step | Problem) -> bool:
        if isinstance(work, Problem) or work.output not in ir.outputs:
            return False
        view = layout.place(work.output)
        source = reshaped_source(work, view.strides == dense_strides(work.output.shape))
        if source is None or source.shape == work.output.shape or source in ir.pieces:
            return False
        if layout.view_of(source) or not isinstance(anchors.get(source), MatMul | Procedure):
            return False
        layout.hold(source, view.buffer)
        return True

    return replace(ir, steps=[work for work in ir.steps if not is_spared(work)])
