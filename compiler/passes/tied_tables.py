"""Makes lookups in a table read the memory of a product that has the same values.

Language models tie their embeddings to their last product. Tables are matched by value, because
exporters spell the tie as one initializer, as a Transpose or Reshape of one, or as two copies.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeGuard

import numpy as np

from mortise.compiler.dtypes import Array
from mortise.compiler.ir.quantised_anchors import WeightOnlyMatMul
from mortise.compiler.ir.scalar import Expr, Load, Rewriter
from mortise.compiler.ir.tensor import Constant, Form, Tensor, from_weight
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.passes.problems import describe_problems
from mortise.compiler.problems.gemm import GemmProblem, MatMulProblem
from mortise.compiler.schedule.constants import constant_key, stored_element
from mortise.compiler.schedule.steps import StageIR, Step
from mortise.compiler.sizes.indexing import dense_strides, flatten, unflatten
from mortise.compiler.sizes.symbolic import has_lookups
from mortise.compiler.weights import Weight

_ROWS_COMPARED = 64
"""At a time. Unrelated weights differ in the first few, and a transposed block stays in cache."""


class _Tie(NamedTuple):
    matrix: Weight
    is_transposed: bool = False

    def as_table(self, shape: tuple[int, ...]) -> Array:
        values = self.matrix.array()
        return values.T if self.is_transposed else values.reshape(shape)


def share_tied_tables(ir: StageIR, options: PassOptions) -> StageIR:
    tables = {_weight(x) for step in ir.each_step() for x in step.all_loads if _is_lookup(x)}
    products = _products_by_weight(ir) if tables else {}
    ties = {table: tie for table in tables if (tie := _tie_of(table, list(products)))}
    if not ties:
        return ir
    if options.pack_weights:
        for problem in (products[x.matrix] for x in ties.values() if x.matrix in products):
            options.pack_weights(problem)

    def redirect(expr: Expr) -> Expr:
        if not _is_lookup(expr) or (tie := ties.get(_weight(expr))) is None:
            return expr
        position = expr.sizes[::-1] if tie.is_transposed else expr.sizes
        shape = tie.matrix.shape if tie.is_transposed else expr.tensor.shape
        offset = flatten(position, dense_strides(shape))
        if options.pack_weights:
            return stored_element(tie.matrix, offset)
        return from_weight(tie.matrix)[unflatten(offset, tie.matrix.shape)]

    steps = list(_redirected_steps(ir, Rewriter(visit=redirect)))
    return describe_problems(replace(ir, steps=steps), options)


def _is_lookup(expr: Expr) -> TypeGuard[Load]:
    is_constant = isinstance(expr, Load) and isinstance(expr.tensor.form, Constant)
    return is_constant and any(map(has_lookups, expr.sizes))


def _weight(load: Load) -> Weight:
    assert isinstance(load.tensor.form, Constant)
    return load.tensor.form.weight


def _products_by_weight(ir: StageIR) -> dict[Weight, MatMulProblem]:
    products: dict[Weight, MatMulProblem] = {}
    for problem in (work for work in ir.steps if isinstance(work, MatMulProblem)):
        rights = problem.rights
        if isinstance(problem.step.anchor, WeightOnlyMatMul):
            rights = tuple(part for part in problem.step.operands[1:] if part.loads)
        if all(map(constant_key, rights)):
            products |= {_weight(load): problem for right in rights for load in right.loads}
    return products


def _tie_of(table: Weight, matrices: Sequence[Weight]) -> _Tie | None:
    if table in matrices:
        return _Tie(table)
    return table.derived("tie", partial(_release_to_an_equal, table, matrices))


def _release_to_an_equal(table: Weight, matrices: Sequence[Weight]) -> _Tie | None:
    shape, ties = table.shape, []
    for matrix in (x for x in matrices if (x.size, x.dtype) == (table.size, table.dtype)):
        ties.append(_Tie(matrix))
        if matrix.shape == shape[::-1]:
            ties.append(_Tie(matrix, is_transposed=True))
    tie = next((x for x in ties if _same_bits(table.array(), x.as_table(shape))), None)
    # The matrix must never be tied itself, or two weights could restore each other.
    if tie is None or tie.matrix.derived("tie", lambda: None):
        return None
    table.release(partial(_copy_as_table, tie, shape))
    return tie


def _copy_as_table(tie: _Tie, shape: tuple[int, ...]) -> Array:
    return np.ascontiguousarray(tie.as_table(shape))


def _same_bits(a: Array, b: Array) -> bool:
    a, b = (x.view(f"u{x.itemsize}") for x in (a, b))
    blocks = (slice(row, row + _ROWS_COMPARED) for row in range(0, len(a), _ROWS_COMPARED))
    return all(np.array_equal(a[block], b[block]) for block in blocks)


def _redirected_steps(ir: StageIR, redirect: Callable[[Expr], Expr]) -> Iterator[Step]:
    def redirected(step: Step) -> Step:
        reductions = tuple(x._replace(body=redirect(x.body)) for x in step.reductions)
        operands = tuple(map(redirected, step.operands))
        return replace(step, body=redirect(step.body), reductions=reductions, operands=operands)

    products = {s.output for x in ir.steps if isinstance(x, GemmProblem) for s in x.steps}
    for old in ir.each_step():
        step = redirected(old)
        if old.output in products and (left := step.operands[0]).body is not old.operands[0].body:
            # A product reads its left operand many times, and a row is now far from dense.
            rows = Tensor(left.output.shape, left.output.dtype, Form())
            yield replace(left, output=rows)
            dense = left.rearranged(rows.shape, rows.__getitem__)
            step = replace(step, operands=(dense, *step.operands[1:]))
        yield step
