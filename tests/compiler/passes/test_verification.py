"""The verifier catches the mistakes that a pass can make."""

from dataclasses import replace

import pytest

from mortise.compiler.dtypes import F32, F64
from mortise.compiler.ir.anchors import matmul
from mortise.compiler.ir.tensor import Input, Map, Tensor
from mortise.compiler.passes import PASSES
from mortise.compiler.passes.fusion import fuse
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.passes.verification import (
    VerificationError,
    described,
    fused,
    verifying,
    well_formed,
)
from mortise.compiler.schedule.steps import StageIR


def two_layers():
    x, w = (Tensor((8, 8), F32, Input(n)) for n in range(2))
    return matmul(matmul(x, w) + 1, w) * 2


def verify(run, ir, needs=(), guarantees=()):
    return verifying("mine", lambda ir, options: run(ir), needs, guarantees)(ir, PassOptions())


def test_each_pass_needs_only_what_the_one_before_guarantees():
    held = {well_formed}
    for each in PASSES:
        assert set(each.needs) <= held, each.name
        held = set(each.guarantees)


def test_a_pass_may_not_edit_the_graph_that_it_was_given():
    def edit(ir):
        (y,) = ir.outputs
        y.form = Map(y.form.body + 1)
        return ir

    with pytest.raises(VerificationError, match="mine changed the graph"):
        verify(edit, StageIR([two_layers()]))


def test_a_pass_may_not_change_an_outputs_type():
    with pytest.raises(VerificationError, match="mine changed the outputs"):
        verify(lambda ir: StageIR([ir.outputs[0].cast(F64)]), StageIR([two_layers()]))


def test_an_expression_may_use_only_its_own_indices():
    y = two_layers()
    wrong = Tensor((8,), F32, Map(y[y.position]))
    with pytest.raises(VerificationError, match=r"before mine, well_formed fails: .* not its own"):
        verify(lambda ir: ir, StageIR([wrong]), needs=[well_formed])


@pytest.mark.parametrize(
    ("order", "message"),
    [([1, 0], "before it is stored"), ([0, 0, 1], "stored twice"), ([0], "no step stores")],
)
def test_steps_have_to_store_each_tensor_once_and_in_time(order, message):
    def reorder(ir):
        return replace(ir, steps=[ir.steps[n] for n in order])

    with pytest.raises(VerificationError, match=f"after mine, fused fails: .*{message}"):
        verify(reorder, fuse([two_layers()]), [fused], [fused])


def test_a_product_has_to_become_a_problem():
    with pytest.raises(VerificationError, match="is in no problem"):
        verify(lambda ir: ir, fuse([two_layers()]), guarantees=[described])
