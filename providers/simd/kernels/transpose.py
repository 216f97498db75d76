"""Transposing in registers."""

from collections.abc import Sequence

from mortise.compiler.kernel.builder import Value


def transposed(square: Sequence[Value]) -> list[Value]:
    """The columns of as many vectors as each has lanes."""
    size = len(square)
    rows = list(square)
    # Each round swaps the off-diagonal blocks of every pair of blocks, of half the last size.
    for block in (size >> n for n in range(1, size.bit_length())):
        low = [size + lane - block if lane & block else lane for lane in range(size)]
        high = [size + lane if lane & block else lane + block for lane in range(size)]
        for top in (row for row in range(size) if not row & block):
            a, b = rows[top], rows[top + block]
            rows[top], rows[top + block] = a.shuffle(low, b), a.shuffle(high, b)
    return rows


def reduce_each(square: Sequence[Value], combine: str) -> Value:
    """Lane n is the combination of vector n's lanes."""
    size = len(square)
    evens, odds = range(0, 2 * size, 2), range(1, 2 * size, 2)
    rows = list(square)
    while len(rows) > 1:
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [a.shuffle(evens, b).call(combine, a.shuffle(odds, b)) for a, b in pairs]
    return rows[0]
