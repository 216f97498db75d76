import pytest

from mortise.compiler.compilation import Compilation
from mortise.compiler.dtypes import F32
from mortise.compiler.ir.anchors import MatMul, matmul
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.attention import Attention
from mortise.compiler.ir.movement import concatenate, reduce, reshape, softmax, transpose
from mortise.compiler.ir.procedures import PrefixScan, scan
from mortise.compiler.ir.tensor import Input, Tensor
from mortise.compiler.passes.attention import recognise_attention
from mortise.compiler.passes.fusion import fuse
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.schedule.steps import StageIR
from mortise.compiler.sizes.guard_set import GuardSet
from mortise.compiler.sizes.symbolic import all_atoms


def given(*shape):
    return Tensor(shape, F32, Input(0))


def kinds(*outputs, **options):
    """For each step, its anchor's type, or else how many reductions it has."""
    steps = fuse(outputs, **options).steps
    return [type(step.anchor) if step.anchor else len(step.reductions) for step in steps]


def test_maps_and_views_become_one_step_unless_fusion_is_off():
    y = (transpose(given(4, 8) * 2, [1, 0]) + given(4)).call("tanh")
    assert kinds(y) == [0]
    assert kinds(y, enabled=False) == [0, 0, 0]


def test_a_product_takes_its_bias_activation_and_residual():
    product = matmul(given(4, 8), given(8, 8)) + given(8)
    assert kinds(product * product.call("erf") + given(4, 8)) == [MatMul]


def test_a_product_that_is_needed_elsewhere_is_stored():
    product = matmul(given(8, 8), given(8, 8))
    assert kinds(product + 1, product) == [MatMul, 0]
    assert kinds(product + transpose(product, [1, 0])) == [MatMul, 0]


def test_a_view_that_moves_nothing_does_not_hide_a_product():
    first = transpose(matmul(given(8, 8), given(8, 8)), [0, 1])
    earlier, later = fuse([matmul(first, given(8, 8))]).steps
    assert [load.tensor for load in later.operands[0].loads] == [earlier.output]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_softmax_is_one_step(axis):
    assert kinds(softmax(given(4, 8), [axis])) == [2]


def test_a_look_alike_that_subtracts_across_the_rows_is_no_norm():
    x = given(8, 8)
    along, across = (fuse([x - reduce("add", x, [1], keep=keep)]).steps[-1] for keep in (1, 0))
    assert along.inner == along.output.position[1:]
    assert across.inner != across.output.position[1:]


def test_costly_work_is_not_repeated_under_a_broadcast():
    assert kinds(given(64).call("exp") * given(64, 64)) == [0, 0]
    assert kinds(-given(64) * given(64, 64)) == [0]


def test_a_long_chain_is_cut_into_steps_of_bounded_size():
    x = given(8)
    for _ in range(2000):
        x = x.call("tanh")
    assert 10 < len(kinds(x)) < 200


@pytest.mark.parametrize("between", [lambda x: x, abs], ids=["views", "views and maps"])
def test_the_formulas_of_a_chain_of_views_do_not_grow_with_its_length(between):
    def atoms_of_each_step(length):
        with Compilation(guards := GuardSet()).active():
            x = given(guards.add_shape_hint(1080), guards.add_shape_hint(1920))
            for _ in range(length):
                x = between(reshape(transpose(x, [1, 0]), x.shape))
            loads = [load for step in fuse([x]).steps for load in step.loads]
        return [len({atom for size in load.sizes for atom in all_atoms(size)}) for load in loads]

    short, long = map(atoms_of_each_step, (25, 200))
    assert max(long) == max(short) < 30
    assert len(long) <= 8 * len(short)


def test_windows_and_shuffles_around_a_map_are_one_step():
    with Compilation(guards := GuardSet()).active():
        batch, down, across = map(guards.add_shape_hint, (2, 8, 6))
        x = given(batch, down * 7, across * 7, 32)
        windows = transpose(reshape(x, (batch, down, 7, across, 7, 32)), [0, 1, 3, 2, 4, 5])
        y = abs(reshape(windows, (batch * down * across, 49, 32)))
        y = transpose(reshape(y, (batch, down * across * 49, 4, 8)), [0, 1, 3, 2])
        y = transpose(reshape(y, (batch, down, across, 7, 7, 32)), [0, 1, 3, 2, 4, 5])
        y = transpose(reshape(y, (batch, down * 7, across * 7, 2, 2, 8)), [0, 1, 3, 2, 4, 5])
        assert kinds(reshape(y, (batch, down * 14, across * 14, 8))) == [0]


def test_pieces_are_computed_into_their_place():
    first, second = given(2, 8) + 1, matmul(given(3, 8), given(8, 8))
    fused = fuse([whole := concatenate([first, second], 0)])
    assert len(fused.steps) == 2
    assert fused.pieces == {first: (whole, 0, 0), second: (whole, 0, 2)}


def test_a_procedure_takes_the_maps_before_it():
    assert kinds(scan("add", given(8) * 2, 0) + 1) == [PrefixScan, 0]


def attention(axis=2):
    scores = matmul(given(2, 8, 4) * 0.5, given(2, 4, 8)) * 0.5 + given(8, 8)
    weights = softmax(scores, [axis])
    return matmul(where(weights.is_nan(), 0, weights), given(2, 8, 4)), weights


def recognised(outputs):
    return recognise_attention(StageIR(outputs), PassOptions()).outputs


def test_attention_is_one_step():
    y, _ = attention()
    assert kinds(*recognised([y])) == [Attention]


@pytest.mark.parametrize(("axis", "count"), [(1, 1), (2, 2)], ids=["other axis", "weights wanted"])
def test_what_only_looks_like_attention_stays_apart(axis, count):
    outputs = attention(axis)[:count]
    assert Attention not in kinds(*recognised(outputs))
