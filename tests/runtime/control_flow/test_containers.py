import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mortise.compiler.errors import InvalidArgument
from tests.harness import SIMD, open_session, seeded, text_model


def test_a_sequence_is_split_mapped_edited_and_joined(provider, compilations):
    model = text_model(
        """(float[n] x, int64[m] lengths) => (y, count) {
            pieces = SplitToSequence(x, lengths)
            negated = SequenceMap(pieces) <body = each (float[k] a) => (float[k] b) { b = Neg(a) }>
            shorter = SequenceErase(negated, first)
            last = SequenceAt(pieces, back)
            longer = SequenceInsert(shorter, last, first)
            y = ConcatFromSequence<axis = 0>(longer)
            count = SequenceLength(longer)
        }""",
        first=np.int64(0),
        back=np.int64(-1),
    )
    x = np.arange(10, dtype=np.float32)
    y, count = open_session(provider, model).run(None, {"x": x, "lengths": [2, 5, 3]})
    assert_array_equal(y, [7, 8, 9, *-x[2:]])
    assert count == 3
    assert len(compilations) == 1


@pytest.mark.parametrize("position", [2, -3])
def test_a_position_outside_the_sequence_names_the_node(position):
    model = text_model("(seq(float[n]) s, int64 i) => (y) { y = SequenceAt(s, i) }")
    with pytest.raises(InvalidArgument, match=f"SequenceAt 'y': position {position} is outside"):
        open_session(SIMD, model).run(None, {"s": [seeded(1), seeded(2)], "i": position})


def test_results_share_memory_with_no_input_constant_or_other_result():
    model = text_model(
        "(float[n] x) => (s, t) { h = Neg(x) s = SequenceConstruct(x, k, h, h) t = Identity(s) }",
        k=np.float32([5]),
    )
    session, x = open_session(SIMD, model), np.float32([1])
    for _ in range(2):
        arrays = [array for result in session.run(None, {"x": x}) for array in result]
        for array, value in zip(arrays, [1, 5, -1, -1] * 2, strict=True):
            assert array == value
            array[...] = 0


def test_an_optional_input_may_be_left_out():
    model = text_model(
        """(optional(float[n]) maybe) => (y) {
            there = OptionalHasElement(maybe)
            y = If(there) <then_branch = a () => (t) { x = OptionalGetElement(maybe) t = Neg(x) },
                           else_branch = b () => (t) { t = Identity(default) }>
        }""",
        default=np.float32([7]),
    )
    session = open_session(SIMD, model)
    assert session.run(None, {"maybe": np.float32([2])}) == [-2]
    assert session.run(None, {"maybe": None}) == session.run(None, {}) == [7]


def test_an_empty_optional_has_no_element():
    model = text_model("(optional(float[n]) maybe) => (y) { y = OptionalGetElement(maybe) }")
    with pytest.raises(InvalidArgument, match="OptionalGetElement 'y': the optional is empty"):
        open_session(SIMD, model).run(None, {})


@pytest.mark.parametrize("split", [1, []], ids=["as unbind is exported", "empty"])
def test_keepdims_counts_beside_a_split_into_single_rows(split):
    model = text_model(
        """(float[n, 2] x, int64 at) => (y) {
            rows = SplitToSequence<keepdims = 0>(x, split)  y = SequenceAt(rows, at) }""",
        split=np.array(split, np.int64),
    )
    x = seeded(3, 2)
    (y,) = open_session(SIMD, model).run(None, {"x": x, "at": np.array(1)})
    assert y.tolist() == x[1].tolist()


def test_an_empty_tensor_of_another_shape_is_left_out_of_a_concatenation():
    model = text_model("(seq(float[a, b]) s) => (y) { y = ConcatFromSequence<axis = 0>(s) }")
    (y,) = open_session(SIMD, model).run(None, {"s": [seeded(0, 0), seeded(2, 3)]})
    assert y.tolist() == seeded(2, 3).tolist()
