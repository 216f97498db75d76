"""Einstein sums, as a chain of products of two operands each."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.anchors import matmul
from mortise.compiler.ir.movement import reshape
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.ir.tensor import Tensor, broadcast_position, broadcast_shapes, fold, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, product
from mortise.ops.arguments import widened
from mortise.ops.table import op

Label = str | int
"""A letter, or for an axis under the ellipsis, its place counted from the end."""
Lengths = dict[Label, Size]


class _Term(NamedTuple):
    tensor: Tensor
    labels: Sequence[Label]

    def element(self, labels: Sequence[Label], at: Shape) -> Expr:
        """The element at a position whose axes bear `labels`."""
        return self.tensor[[at[labels.index(label)] for label in self.labels]]


@op("Einsum")
def einsum(first: Tensor, *others: Tensor, equation: str) -> Tensor:
    operands = [first, *others]
    inputs, output = _parse(equation, [x.rank for x in operands])
    lengths = _lengths(operands, inputs)
    terms = [_term(widened(x), labels, lengths) for x, labels in zip(operands, inputs, strict=True)]

    def needed_beside(*chosen: int) -> set[Label]:
        rest = (term.labels for number, term in enumerate(terms) if number not in chosen)
        return set(output).union(*rest)

    def result_size(pair: tuple[int, int]) -> int:
        kept = {*terms[pair[0]].labels, *terms[pair[1]].labels} & needed_beside(*pair)
        return estimate(product(lengths[label] for label in kept))

    terms = [_summed([term], needed_beside(number), lengths) for number, term in enumerate(terms)]
    while len(terms) > 1:
        left, right = min(itertools.combinations(range(len(terms)), 2), key=result_size)
        terms[left] = _contract(terms[left], terms[right], needed_beside(left, right), lengths)
        del terms[right]
    return _arranged(terms[0], output, lengths).cast(first.dtype)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    def labels(text: str, rank: int | None = None, hidden: int = 0) -> list[Label]:
        match = re.fullmatch(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)", text)
        if match is None:
            raise InvalidArgument(f"{text!r} is not a valid term of {equation!r}")
        if rank is not None:
            hidden = rank - len(match[1] + match[3])
            if hidden < 0 or (hidden and not match[2]):
                raise InvalidArgument(f"the term {text!r} does not suit an input of rank {rank}")
        return [*match[1], *range(-hidden if match[2] else 0, 0), *match[3]]

    left, arrow, right = equation.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(ranks):
        raise InvalidArgument(f"{equation!r} does not have a term for each of {len(ranks)} inputs")
    inputs = list(map(labels, left.split(","), ranks))
    dotted = (x for x, text in zip(inputs, left.split(","), strict=True) if "..." in text)
    if len({sum(isinstance(label, int) for label in term) for term in dotted}) > 1:
        raise InvalidArgument(f"each ellipsis of {equation!r} has to stand for equally many axes")
    known = set[Label]().union(*inputs)
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    output = labels(right, hidden=sum(isinstance(label, int) for label in known))
    if len(set(output)) < len(output) or not known.issuperset(output):
        raise InvalidArgument(
            f"each output letter of {equation!r} has to name an input's axis, once"
        )
    return inputs, output


def _lengths(operands: Sequence[Tensor], inputs: Sequence[Sequence[Label]]) -> Lengths:
    """Lengths of 1 broadcast between operands, but not along a diagonal."""
    lengths: Lengths = {}
    for x, labels in zip(operands, inputs, strict=True):
        for label, length in zip(labels, x.shape, strict=True):
            what = f"the lengths along the diagonal {label!r}"
            guards.require_equal(x.shape[labels.index(label)], length, what)
            (lengths[label],) = broadcast_shapes((lengths.get(label, 1),), (length,))
    return lengths


def _term(x: Tensor, labels: Sequence[Label], lengths: Lengths) -> _Term:
    """A view that has each label once, at its full length."""
    whole, distinct = _shape(labels, lengths), list(dict.fromkeys(labels))

    def element(at: Shape) -> Expr:
        position = tuple(at[distinct.index(label)] for label in labels)
        return x[broadcast_position(position, whole, x.shape)]

    return _Term(tabulate(_shape(distinct, lengths), element), distinct)


def _shape(labels: Sequence[Label], lengths: Lengths) -> Shape:
    return tuple(lengths[label] for label in labels)


def _arranged(term: _Term, labels: Sequence[Label], lengths: Lengths) -> Tensor:
    return tabulate(_shape(labels, lengths), lambda at: term.element(labels, at))


def _summed(factors: Sequence[_Term], needed: Collection[Label], lengths: Lengths) -> _Term:
    """The product of the factors, summed over the labels that are not needed."""
    labels = dict.fromkeys(label for factor in factors for label in factor.labels)
    kept = [label for label in labels if label in needed]
    dropped = [label for label in labels if label not in needed]

    def element(at: Shape, inner: Shape) -> Expr:
        first, *others = (factor.element(kept + dropped, at + inner) for factor in factors)
        return first * others[0] if others else first

    return _Term(fold("add", _shape(kept, lengths), _shape(dropped, lengths), element), kept)


def _contract(a: _Term, b: _Term, needed: Collection[Label], lengths: Lengths) -> _Term:
    batch = [label for label in a.labels if label in b.labels and label in needed]
    depth = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    if not (depth and rows and columns):
        return _summed([a, b], needed, lengths)  # No element is used twice, or nothing is summed.

    def matrices(term: _Term, down: list[Label], across: list[Label]) -> Tensor:
        sides = (product(_shape(labels, lengths)) for labels in (down, across))
        arranged = _arranged(term, batch + down + across, lengths)
        return reshape(arranged, (*_shape(batch, lengths), *sides))

    labels = batch + rows + columns
    y = matmul(matrices(a, rows, depth), matrices(b, depth, columns))
    return _Term(reshape(y, _shape(labels, lengths)), labels)
