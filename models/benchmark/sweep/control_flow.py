"""Cases of loops and branches."""

from collections.abc import Iterator

import numpy as np

from models.benchmark.sweep.cases import Case, case, normal, weights

_CELL = "p = MatMul(h, w) q = Add(p, row) g = Tanh(q)"


def _loop(body: str, outputs: str = "y", results: str = "b") -> str:
    """Over `a`, which begins as `x`. The body's `at` is the iteration, as a vector."""
    body += "" if " d =" in body else " d = Identity(c)"
    return f"""{outputs} = Loop(trips, go, x)
        <body = step (int64 i, bool c, a) => (bool d, {results})
            {{ at = Unsqueeze(i, zero) {body} }}>"""


def loops() -> Iterator[Case]:
    given = {"trips": 200, "go": np.array(True), "zero": [0]}
    yield from case(_loop("b = Mul(a, r)"), x=normal(16), r=0.99, **given)
    halving = "b = Mul(a, r) m = ReduceMax<keepdims=0>(b) d = Greater(m, e) s = Neg(b)"
    yield from case(_loop(halving, "y, y1", "b, s"), x=normal(64), r=0.9, e=1e-4, **given)
    row = "old = Gather(a, at) row = Tanh(old)"
    place = "place = Unsqueeze(at, zero) b = ScatterND(a, place, row)"
    yield from case(_loop(f"{row} {place}"), x=normal(200, 4, 128), **given)
    joined = """to = Add(at, one) p = Slice(a, zero, at) q = Slice(a, to, end)
        b = Concat<axis=0>(p, row, q)"""
    yield from case(_loop(f"{row} {joined}"), x=normal(200, 4, 128), one=[1], end=[9999], **given)
    yield from case(_loop(f"{row} b = Concat<axis=0>(a, row)"), x=normal(1, 256), **given)
    scan = f"""y, y1 = Scan<num_scan_inputs=1, body = step (h, row) => (g, s)
        {{ {_CELL} s = Identity(g) }}>(h0, x)"""
    for batch, units in ((1, 32), (16, 256)):
        operands = {"h0": normal(batch, units), "x": normal(100, batch, units)}
        yield from case(scan, w=weights(units, units), **operands)


def branches() -> Iterator[Case]:
    choice = """m = ReduceMax<keepdims=0>(a) f = Greater(m, e) b = If(f)
        <then_branch = p () => (t) { t = Mul(a, r) }, else_branch = q () => (u) { u = Exp(a) }>"""
    yield from case(f"{choice} y = Neg(b)", a=normal(1, 256), e=1.0, r=0.5)
    given = {"trips": 200, "go": np.array(True), "zero": [0], "e": 1.0, "r": 0.5}
    yield from case(_loop(choice), x=normal(16), **given)
