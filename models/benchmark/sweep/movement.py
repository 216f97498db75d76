"""Cases that move, pick or sort elements."""

from collections.abc import Iterator

import numpy as np

from models.benchmark.sweep.cases import Case, case, flags, indices, normal, uniform, weights

_IMAGE = 1, 64, 56, 56


def copies() -> Iterator[Case]:
    orders = [(_IMAGE, [0, 2, 3, 1]), ((1, 480, 640, 3), [0, 3, 1, 2]), ((777, 555), [1, 0])]
    orders += [((1, 3, 480, 640), [0, 2, 3, 1]), ((8, 128, 12, 32), [0, 2, 1, 3])]
    for shape, order in [*orders, ((4000, 4, 4), [0, 2, 1]), ((1, 84, 8400), [0, 2, 1])]:
        yield from case(f"y = Transpose<perm={order}>(x)", x=normal(*shape))
    for shape, axis in ((_IMAGE, 1), ((8, 128, 64), 2), ((40000, 1), 1), ((40000, 2), 1)):
        operands = dict.fromkeys("abc", normal(*shape))
        yield from case(f"y = Concat<axis={axis}>(a, b, c)", **operands)
    for shape, axis in ((_IMAGE, 1), ((8, 128, 768), 2), ((40000, 4), 1), ((40000, 2), 1)):
        yield from case(f"y, y1 = Split<axis={axis}, num_outputs=2>(x)", x=normal(*shape))
    for first, end, axis, step in ((8, 40, 1, 1), (1, 55, 3, 1), (0, 56, 3, 2), (55, -99, 3, -1)):
        bounds = {"a": [first], "b": [end], "axes": [axis], "steps": [step]}
        yield from case("y = Slice(x, a, b, axes, steps)", x=normal(*_IMAGE), **bounds)
    for mode in ("constant", "reflect", "edge"):
        yield from case(f'y = Pad<mode="{mode}">(x, p)', x=normal(*_IMAGE), p=[0, 0, 2, 2] * 2)
    yield from case("y = Reshape(x, shape)", x=normal(*_IMAGE), shape=[1, 64, -1])
    yield from case("y = Expand(x, shape)", x=normal(8, 1, 1, 128), shape=[8, 12, 32, 128])
    yield from case("y = Tile(x, counts)", x=normal(64, 100), counts=[8, 4])
    yield from case("y = DepthToSpace<blocksize=2>(x)", x=normal(*_IMAGE))
    yield from case("y = SpaceToDepth<blocksize=2>(x)", x=normal(*_IMAGE))
    yield from case("y = Trilu(x)", x=normal(512, 512))


def lookups() -> Iterator[Case]:
    yield from case("y = Gather(table, i)", table=weights(10000, 384), i=indices(10000, 8, 128))
    yield from case("y = Gather(x, i)", x=normal(100000), i=indices(100000, 50000))
    yield from case("y = Gather(x, i)", x=normal(20000, 4), i=indices(20000, 20000))
    yield from case("y = Gather<axis=1>(x, i)", x=normal(256, 1000), i=indices(1000, 300))
    yield from case("y = GatherElements<axis=1>(x, i)", x=normal(256, 999), i=indices(999, 256, 99))
    yield from case("y = GatherND(x, i)", x=normal(100, 100, 64), i=indices(100, 2000, 2))
    x, rows = normal(4000, 64), normal(2000, 64)
    yield from case(
        'y = ScatterND<reduction="add">(x, i, u)', x=x, i=indices(4000, 2000, 1), u=rows
    )
    places = indices(4000, 2000, 64)
    yield from case('y = ScatterElements<reduction="add">(x, i, u)', x=x, i=places, u=rows)
    yield from case("y = OneHot(i, depth, values)", i=indices(500, 400), depth=500, values=[0.0, 1])


def searches() -> Iterator[Case]:
    for shape, count in [((1, 32000), 1), ((1, 32000), 50), ((1, 100000), 1000), ((1, 8400), 300)]:
        yield from case("y, y1 = TopK(x, k)", x=normal(*shape), k=[count])
    for shape, count in [((4096, 8), 2), ((256, 1000), 5), ((64, 2000), 200), ((8, 4000), 4000)]:
        yield from case("y, y1 = TopK(x, k)", x=normal(*shape), k=[count])
    yield from case("y = NonZero(x)", x=flags(300, 400))
    yield from case(
        "c = Cast<to=9>(f) y = Compress<axis=0>(x, c)", x=normal(9000, 8), f=flags(9000)
    )
    for count in (50, 20000):
        yield from case("y, y1, y2, y3 = Unique(x)", x=indices(count, 20000 + count))
    for count, classes, floor in ((1000, 1, 0.0), (8400, 80, 0.99), (100000, 1, 0.0)):
        yield from case(
            "y = NonMaxSuppression<center_point_box=1>(boxes, scores, most, overlap, floor)",
            boxes=uniform(10, 600, 1, count, 4),
            scores=uniform(0, 1, 1, classes, count),
            most=[200],
            overlap=[0.5],
            floor=np.array([floor], np.float32),
        )
