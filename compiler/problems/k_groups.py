"""Packs narrow elements into 32-bit words, as dot-product instructions take them.

The elements that one word holds, four bytes or two bfloat16 values, are a *K group*.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_

import numpy as np

from mortise.compiler.dtypes import U32, Array, DType
from mortise.compiler.ir.movement import replaced
from mortise.compiler.ir.scalar import Expr, at_least, when
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.indexing import Shape, unflatten
from mortise.compiler.sizes.symbolic import ceil_div

WORD = U32.itemsize


def k_group_of(dtype: DType) -> int:
    return WORD // dtype.itemsize


def word_of(elements: Sequence[Expr]) -> Expr:
    """The first element takes the lowest bits. A single element stays as it is."""
    if len(elements) == 1:
        return elements[0]
    size = elements[0].dtype.itemsize
    bits = (x.bitcast(np.dtype(f"u{size}")).cast(U32) for x in elements)
    word: Expr = reduce(or_, (x << 8 * size * n for n, x in enumerate(bits)))
    return word


def in_words(x: Step, axis: int, parts: int = 1) -> Step:
    """Packs neighbours along an axis. Each of its equal `parts` is filled up with zeros."""
    group, count = k_group_of(x.output.dtype), x.output.shape[axis] // parts
    words = ceil_div(count, group)

    def word(at: Shape) -> Expr:
        part, number = unflatten(at[axis], (parts, words))
        places = [number * group + n for n in range(group)]
        elements = [x.at(replaced(at, axis, part * count + n)) for n in places]
        pairs = zip(places, elements, strict=True)
        return word_of([when(at_least(count - 1, n), element, 0) for n, element in pairs])

    return x if group == 1 else x.rearranged(replaced(x.output.shape, axis, parts * words), word)


def constant_in_words(matrix: Array, dtype: DType, word: DType = U32) -> Array:
    """`in_words` along the depth of `[..., depth, columns]`, after a cast to `dtype`."""
    (*leading, depth, columns), group = matrix.shape, word.itemsize // dtype.itemsize
    words = np.zeros((*leading, -(-depth // group), columns, group), dtype)
    for n in range(group):
        words[..., : len(range(n, depth, group)), :, n] = matrix[..., n::group, :]
    return words.view(word)[..., 0]
