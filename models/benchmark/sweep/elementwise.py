"""Cases of maps, reductions and norms."""

from collections.abc import Iterator

import numpy as np

from models.benchmark.sweep.cases import Case, case, constant, flags, normal, uniform, weights

_IMAGE, _TOKENS = (1, 64, 56, 56), (8, 128, 384)


def functions() -> Iterator[Case]:
    names = "Relu Sigmoid Tanh Erf Exp Gelu Elu Selu Celu Softplus Softsign Mish HardSwish Round"
    for name in f"{names} Sign Sin Cos Tan Atan Sinh Cosh Asinh".split():
        yield from case(f"y = {name}(x)", x=normal(*_IMAGE))
    for name in ("Asin", "Acos", "Atanh", "Log", "Sqrt", "Reciprocal"):
        yield from case(f"y = {name}(x)", x=uniform(0.01, 0.99, *_IMAGE))
    yield from case("y = Acosh(x)", x=uniform(1, 9, *_IMAGE))
    for name in ("Exp", "Log", "Tanh", "Sigmoid", "Sqrt", "Sin"):
        yield from case(f"y = {name}(x)", x=uniform(0.1, 4, 300, 333, dtype=np.float64))
    yield from case("y = Relu(x)", x=normal(1, 10))
    for dtype, to in ((np.float32, 10), (np.float16, 1), (np.float32, 7), (np.float64, 1)):
        yield from case(f"y = Cast<to={to}>(x)", x=normal(*_TOKENS, dtype=dtype))
    yield from case("y = Cast<to=1>(x)", x=uniform(0, 255, 1, 480, 640, 3, dtype=np.uint8))


def arithmetic() -> Iterator[Case]:
    pairs = [(_IMAGE, _IMAGE), (_IMAGE, (1, 64, 1, 1)), (_TOKENS, (384,)), (_TOKENS, (8, 128, 1))]
    pairs += [((50000, 3), (3,)), ((50000, 4), (50000, 1)), ((700, 1), (1, 500)), (_IMAGE, ())]
    for left, right in pairs:
        yield from case("y = Mul(a, b)", a=normal(*left), b=normal(*right))
    yield from case("y = Div(a, b)", a=normal(1, 300, 400, 3), b=constant(uniform(1, 2, 3)))
    yield from case("y = PRelu(x, slope)", x=normal(*_IMAGE), slope=weights(64, 1, 1))
    yield from case("y = Clip(x, low, high)", x=normal(*_IMAGE), low=0.0, high=6.0)
    yield from case("y = Max(a, b, c)", **dict.fromkeys("abc", normal(*_IMAGE)))
    yield from case("c = Less(a, b) y = Where(c, a, b)", a=normal(*_IMAGE), b=normal(*_IMAGE))
    yield from case("c = Cast<to=9>(a) y = Not(c)", a=flags(*_TOKENS))
    base = uniform(0.1, 4, *_IMAGE)
    for exponent in (2.0, 0.5, 1.7, normal(), normal(*_IMAGE)):
        yield from case("y = Pow(a, b)", a=base, b=exponent)
    yield from case("y = Mod<fmod=1>(a, b)", a=uniform(-99, 99, *_IMAGE), b=base)
    for dtype in (np.int32, np.int64):
        a, b = (uniform(1, most, *_IMAGE, dtype=dtype) for most in (1e6, 99))
        for name in ("Add", "Div", "Mod"):
            yield from case(f"y = {name}(a, b)", a=a, b=b)
    image, zero = uniform(0, 255, *_IMAGE, dtype=np.uint8), np.array(3, np.uint8)
    yield from case("y = DequantizeLinear(x, scale, zero)", x=image, scale=0.1, zero=zero)
    yield from case("y = QuantizeLinear(x, scale, zero)", x=base, scale=0.1, zero=zero)
    yield from case("y, y1, y2 = DynamicQuantizeLinear(x)", x=normal(*_TOKENS))


def reductions() -> Iterator[Case]:
    ways = [(_TOKENS, [2]), (_TOKENS, [1]), (_IMAGE, [2, 3]), (_IMAGE, [1]), ((300000,), [0])]
    ways += [((60000, 3), [1]), ((60000, 3), [0])]
    for name in ("ReduceSum", "ReduceMax"):
        for shape, axes in ways:
            yield from case(f"y = {name}(x, axes)", x=normal(*shape), axes=axes)
    for name in ("ReduceMean", "ReduceL2", "ReduceLogSumExp", "ReduceProd"):
        yield from case(f"y = {name}(x, axes)", x=uniform(0.9, 1.1, *_TOKENS), axes=[2])
    classes = [((8, 32000), 1), ((60000, 2), 1), ((20000, 5), 1), ((1, 21, 128, 128), 1)]
    for name in ("ArgMax", "Softmax"):
        for shape, axis in [*classes, ((1, 8400, 80), 2)]:
            yield from case(f"y = {name}<axis={axis}>(x)", x=normal(*shape))
    yield from case("y = Softmax(x)", x=normal(8, 12, 77, 77))
    yield from case("y = LogSoftmax(x)", x=normal(64, 5000))
    yield from case("y = Hardmax(x)", x=normal(256, 1000))
    for shape, axis in (((64, 4096), 1), ((512, 512), 0), ((200000,), 0), ((50000, 4), 0)):
        yield from case("y = CumSum(x, axis)", x=uniform(0, 1, *shape), axis=axis)


def norms() -> Iterator[Case]:
    for shape in (_TOKENS, (1, 1, 4096), (20000, 8)):
        x, vector = normal(*shape), weights(shape[-1])
        yield from case("y = LayerNormalization(x, g, b)", x=x, g=vector, b=vector)
    yield from case("y = RMSNormalization(x, g)", x=normal(*_TOKENS), g=weights(384))
    x, vector = normal(*_IMAGE), constant(uniform(0.5, 1, 64))
    yield from case("y = BatchNormalization(x, v, v, v, v)", x=x, v=vector)
    yield from case("y = InstanceNormalization(x, v, v)", x=x, v=vector)
    yield from case("y = GroupNormalization<num_groups=8>(x, v, v)", x=x, v=vector)
    yield from case("y = LRN<size=5>(x)", x=x)
    yield from case("y = LpNormalization(x)", x=normal(1000, 384))
