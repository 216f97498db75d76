import functools
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mortise.compiler.compilation import Compilation
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.evaluation import evaluate, evaluator
from mortise.compiler.sizes.guard_set import GuardSet
from mortise.compiler.sizes.symbolic import Symbol
from tests.compiler.sizes.test_symbolic import MANY, SYMBOLS, compute, trees

QUESTIONS = {guards.is_equal: int.__eq__, guards.is_less: int.__lt__}
SIDES = st.sampled_from(SYMBOLS) | trees(*SYMBOLS)


@MANY
@given(
    st.tuples(*[st.integers(1, 3)] * 3),
    st.lists(st.tuples(st.sampled_from(list(QUESTIONS)), SIDES, SIDES), max_size=3),
)
def test_a_run_passes_the_guards_just_if_all_answers_still_hold(hints, questions):
    def truths(hints):
        values = dict(zip(SYMBOLS, hints, strict=True))
        return [QUESTIONS[ask](compute(a, values), compute(b, values)) for ask, a, b in questions]

    with Compilation(recorded := GuardSet()).active():
        assert list(map(recorded.add_shape_hint, hints)) == SYMBOLS
        answers = [ask(compute(a), compute(b)) for ask, a, b in questions]
    assert answers == truths(hints)
    match = recorded.matcher()
    for later in itertools.product(range(1, 5), repeat=3):
        assert match(later) == (later if truths(later) == answers else None)
        if match(later):
            values = dict(zip(SYMBOLS, later, strict=True))
            assert tuple(evaluate(recorded.simplified(s), values.get) for s in SYMBOLS) == later


@given(st.integers(-3, 3), st.integers(-3, 3), st.booleans())
def test_a_hint_keeps_its_sign_or_if_pinned_its_value(first, later, pinned):
    recorded = GuardSet()
    size = recorded.add_shape_hint(first, pinned=pinned)
    symbols = recorded.matcher()([later])
    assert (symbols is not None) == (first == later or (not pinned and first * later > 0))
    if symbols is not None:
        assert evaluate(size, lambda _: symbols[0]) == later


def test_an_equality_removes_the_later_symbol():
    with Compilation(recorded := GuardSet()).active():
        a, b, c = map(recorded.add_shape_hint, (3, 6, 5))
        assert guards.is_equal(b, 2 * a)
        assert guards.pin(c) == 5
        assert recorded.simplified(b * c // a) == 10
        assert recorded.simplified(a) is Symbol(0)
        with pytest.raises(InvalidArgument, match="the lengths differ: 3 and 6"):
            guards.require_equal(a, b, "the lengths")


def test_a_length_stays_right_after_a_thousand_divisions():
    def thinned(length, number):
        return (length * 3 + 1) // 2 if number % 2 else (length * 2 + 2) // 3

    recorded = GuardSet()
    with Compilation(recorded).active():
        length = recorded.add_shape_hint(61)
        for number in range(1000):
            length = guards.shortened(thinned(length, number))
    function, match = evaluator(recorded.symbols, [[length]]), recorded.matcher()
    for first in (1, 61, 4099):
        assert function(*match([first])) == ((functools.reduce(thinned, range(1000), first),),)
