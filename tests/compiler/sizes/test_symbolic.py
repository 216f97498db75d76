"""Formulas simplify as they are built. Python's own integers say what they have to mean."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from mortise.compiler.sizes.evaluation import evaluate, evaluator
from mortise.compiler.sizes.indexing import (
    dense_strides,
    flatten,
    loop_indices,
    stride_along,
    unflatten,
)
from mortise.compiler.sizes.symbolic import (
    Index,
    Symbol,
    floor_of,
    maximum,
    minimum,
    nonnegative,
    product,
    span_of,
)

A, B, C = SYMBOLS = [Symbol(number) for number in range(3)]
ROW, COLUMN = INDICES = [Index(0, A), Index(1, 4)]
MANY = settings(max_examples=max(400, settings.default.max_examples))

ON_SIZES = {"min": minimum, "max": maximum}
ON_NUMBERS = {"min": min, "max": max}
DIVISORS = st.sampled_from(
    [1, 2, 3, 4, 8, 12, A, B, ("mul", B, 4), ("mul", A, B), ("add", B, 1), ("add", A, B)]
)


def trees(*leaves):
    """Nested (operation, left, right), in which divisors are positive."""
    return st.recursive(
        st.sampled_from(leaves) | st.integers(-9, 13),
        lambda tree: (
            st.tuples(
                st.sampled_from(["add", "sub", "mul", "add", "mul", "min", "max"]), tree, tree
            )
            | st.tuples(st.sampled_from(["floordiv", "mod"]), tree, DIVISORS)
        ),
        max_leaves=8,
    )


def compute(tree, values=None):
    """The tree as a formula, or with `values` as a number."""
    if not isinstance(tree, tuple):
        return (values or {}).get(tree, tree)
    name, left, right = tree
    operation = (ON_NUMBERS if values else ON_SIZES).get(name) or getattr(operator, name)
    return operation(compute(left, values), compute(right, values))


def assignments():
    for a, b, c in [(1, 1, 1), (2, 1, 7), (1, 5, 2), (3, 4, 1), (7, 2, 12), (5, 13, 3)]:
        for row, column in itertools.product({0, a // 2, a - 1}, range(4)):
            yield {A: a, B: b, C: c, ROW: row, COLUMN: column}


@MANY
@given(trees(*SYMBOLS, *INDICES))
def test_a_formula_has_its_trees_value_and_keeps_its_bounds(tree):
    size = compute(tree)
    for values in assignments():
        wanted = compute(tree, values)
        assert evaluate(size, values.get) == wanted
        assert floor_of(size) <= wanted
        if span := span_of(size):
            assert evaluate(span[0], values.get) <= wanted <= evaluate(span[1], values.get)


@given(st.lists(trees(*SYMBOLS), max_size=4))
def test_generated_python_computes_the_same(forest):
    function = evaluator(SYMBOLS, [list(map(compute, forest)), []])
    for values in assignments():
        wanted = tuple(compute(tree, values) for tree in forest)
        assert function(*map(values.get, SYMBOLS)) == (wanted, ())


@MANY
@given(trees(*SYMBOLS, *INDICES))
def test_a_stride_holds_for_every_step(tree):
    stride = stride_along(compute(tree), COLUMN)
    for values in assignments():
        if stride is not None and values[COLUMN]:
            step = compute(tree, values) - compute(tree, values | {COLUMN: values[COLUMN] - 1})
            assert evaluate(stride, values.get) == step


def test_equal_polynomials_are_one_object():
    assert (A + B) * (A - B) is A * A - B * B
    assert (A + 1) * B - A * B - B == 0


def test_what_shape_arithmetic_needs_is_proved():
    assert nonnegative((A - 1) * (B - 1))
    assert nonnegative(A * B - A)
    assert not nonnegative(A - B)
    assert A * B * 12 // (B * 4) == 3 * A
    assert ((ROW * 4 + COLUMN) // 4, (ROW * 4 + COLUMN) % 4) == (ROW, COLUMN)
    assert nonnegative(product(map(Symbol, range(60))) - 1)


def test_a_product_of_many_sums_is_not_multiplied_out():
    values = {Symbol(number): number % 3 + 1 for number in range(30)}
    size = product(symbol + 2 for symbol in values)
    assert len(size.terms) <= 64
    assert evaluate(size, values.get) == 60**10
    assert 0 < floor_of(size) <= 3**30


def test_a_transposed_reshape_has_no_term_beyond_the_tensor():
    row, column = unflatten(flat := Index(0, A * B), (A, B))
    offset, values = flatten((column, row), (A, 1)), {A: 1080, B: 1920, flat: 1080 * 1920 - 1}
    terms = [product(atoms) * factor for atoms, factor in offset.terms]
    assert sum(abs(evaluate(term, values.get)) for term in terms) == 1080 * 1920 - 1


def test_axes_that_rejoin_leave_a_transposed_one_as_it_is():
    flat = Index(0, A * B * C)
    plane, row, column = unflatten(flat, (A, B, C))
    offset = flatten((column, plane, row), (A * B, B, 1))
    assert offset == flat % C * A * B + flat // C


def test_a_reshape_and_its_inverse_leave_no_division():
    first, second = (A, 12, B), (A * 3, 4 * B)
    offset = flatten(loop_indices(first), dense_strides(first))
    assert flatten(unflatten(offset, second), dense_strides(second)) == offset
