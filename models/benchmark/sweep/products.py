"""Cases of matrix products, attention, recurrent layers and transforms."""

from collections.abc import Iterator

import numpy as np

from models.benchmark.sweep.cases import Case, case, constant, normal, uniform, weights


def matrices() -> Iterator[Case]:
    layers = [((128, 384), (384, 1536)), ((1, 1024), (1024, 1000)), ((77, 333), (333, 51))]
    for a, b in [*layers, ((4000, 256), (256, 1)), ((30000, 3), (3, 3))]:
        yield from case("y = MatMul(a, b)", a=normal(*a), b=weights(*b))
    thin = [
        ((2000, 512), (512,)),
        ((512,), (512, 2000)),
        ((99999,), (99999,)),
        ((600, 1), (1, 600)),
    ]
    batched = [
        ((12, 128, 64), (12, 64, 128)),
        ((5000, 3, 3), (5000, 3, 3)),
        ((999, 4, 4), (999, 4, 1)),
    ]
    for left, right in [((256, 256), (256, 256)), ((4, 1024), (1024, 1024)), *thin, *batched]:
        yield from case("y = MatMul(a, b)", a=normal(*left), b=normal(*right))
    for columns in (1, 64):
        yield from case("y = MatMul(a, b)", a=weights(1000, 512), b=normal(512, columns))
    yield from case("y = Gemm<transB=1>(a, b)", a=normal(1, 384), b=normal(5000, 384))
    yield from case("y = Gemm<transA=1>(a, b)", a=normal(2000, 64), b=normal(2000, 64))
    yield from case(
        "y = Gemm<transB=1>(a, b, c)", a=normal(8, 512), b=weights(999, 512), c=weights(999)
    )
    doubles = normal(200, 200, dtype=np.float64)
    yield from case("y = MatMul(a, b)", a=doubles, b=doubles)
    x, w = uniform(0, 255, 128, 384, dtype=np.uint8), uniform(-60, 60, 384, 384, dtype=np.int8)
    yield from case("y = MatMulInteger(a, b)", a=x, b=constant(w))
    yield from case(
        'y = Einsum<equation="bik,bjk->bij">(a, b)', a=normal(8, 99, 64), b=normal(8, 99, 64)
    )


def attention() -> Iterator[Case]:
    spelled = """t = Transpose<perm=[0,1,3,2]>(k) p = MatMul(q, t) s = Mul(p, scale)
        w = Softmax(s) y = MatMul(w, v)"""
    for queries, keys in ((128, 128), (1, 1000)):
        q, kv = normal(1, 12, queries, 64), normal(1, 12, keys, 64)
        yield from case(spelled, q=q, k=kv, v=kv, scale=0.125)
        yield from case("y = Attention(q, k, v)", q=q, k=kv, v=kv)


def sequences() -> Iterator[Case]:
    for name, gates in (("LSTM", 4), ("GRU", 3), ("RNN", 1)):
        for steps, batch, units in ((50, 1, 128), (1, 1, 384), (20, 16, 128)):
            w, x = weights(1, gates * units, units), normal(steps, batch, units)
            yield from case(f"y = {name}<hidden_size={units}>(x, w, r)", x=x, w=w, r=w)
    yield from case("y = DFT<onesided=1>(x)", x=normal(100, 512, 1))
    window = np.hanning(512).astype(np.float32)
    yield from case("y = STFT(x, step, window)", x=normal(1, 16000, 1), step=160, window=window)
