"""Small models that each lead to one kind of kernel, with their results according to NumPy.

No size is a multiple of a tile, so that the code for edges runs too.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mortise.compiler.dtypes import F32, I8, I32, I64, U8, Array
from mortise.providers.opencl.kernels.configs import Config

_LONGEST_ROW = 1100


class Probe(NamedTuple):
    nodes: str
    """In ONNX's text format, one on each line."""
    inputs: Mapping[str, Array]
    constants: Mapping[str, Array]
    outputs: Mapping[str, Array]


def floats(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, F32)


def _integers(low: int, high: int, *shape: int) -> Array:
    return np.random.default_rng(shape).integers(low, high, shape)


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def _map(config: Config) -> Probe:
    x, n = floats(35, 36), np.arange(1, 1261, dtype=F32).reshape(36, 35)
    nodes = """t = Transpose(x)
        e = Exp(t)
        r = Sqrt(squares)
        q = Div(r, n)
        f = Floor(q)
        y = Add(e, f)"""
    return Probe(nodes, {"x": x, "n": n, "squares": n * n}, {}, {"y": np.exp(x.T) + 1})


def _reduction(config: Config) -> Probe:
    x = floats(11, min(_LONGEST_ROW, config.limits.get("length", _LONGEST_ROW)))
    return Probe("y = Softmax(x)", {"x": x}, {}, {"y": _softmax(x)})


def _product(config: Config) -> Probe:
    x, w, b = floats(133, 136), floats(136, 140), floats(140)
    nodes = "p = MatMul(x, w)\ny = Add(p, b)"
    return Probe(nodes, {"x": x}, {"w": w, "b": b}, {"y": np.einsum("ik,kj", x, w) + b})


def _windows(x: Array) -> Array:
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    return sliding_window_view(padded, (3, 3), (2, 3))


def _convolution(config: Config) -> Probe:
    x, w = floats(1, 12, 9, 7), floats(20, 12, 3, 3)
    y = np.einsum("nchwij,mcij->nmhw", _windows(x), w)
    return Probe("y = Conv<pads = [1, 1, 1, 1]>(x, w)", {"x": x}, {"w": w}, {"y": y})


def _depthwise(config: Config) -> Probe:
    x, w = floats(1, 12, 9, 7), floats(12, 1, 3, 3)
    y = np.einsum("nchwij,cij->nchw", _windows(x), w[:, 0])
    return Probe("y = Conv<group = 12, pads = [1, 1, 1, 1]>(x, w)", {"x": x}, {"w": w}, {"y": y})


def _int8_product(config: Config) -> Probe:
    x, w = _integers(0, 256, 19, 136), _integers(-128, 128, 136, 68)
    y = (x @ w).astype(I32)
    return Probe("y = MatMulInteger(x, w)", {"x": x.astype(U8)}, {"w": w.astype(I8)}, {"y": y})


def _int4_product(config: Config) -> Probe:
    """Each block of the input holds a 127, so that rounding it to bytes changes nothing."""
    x, w, scales = _integers(-127, 128, 3, 128), _integers(0, 16, 68, 4, 32), floats(68, 4)
    x[:, ::16] = 127
    y = np.einsum("ik,jk", x, ((w - 8) * scales[..., None]).reshape(68, 128)).astype(F32)
    constants = {"w": (w[..., ::2] | w[..., 1::2] << 4).astype(U8), "scales": scales}
    attributes = "K = 128, N = 68, bits = 4, block_size = 32, accuracy_level = 4"
    nodes = f"y = com.microsoft.MatMulNBits<{attributes}>(x, w, scales)"
    return Probe(nodes, {"x": x.astype(F32)}, constants, {"y": y})


def _attention(config: Config) -> Probe:
    q, k, v = floats(1, 2, 67, 20), floats(1, 2, 131, 20), floats(1, 2, 131, 24)
    weights = _softmax(np.einsum("bhik,bhjk->bhij", q, k) / 20**0.5)
    y = np.einsum("bhij,bhjk->bhik", weights, v)
    return Probe("y = Attention(q, k, v)", {"q": q, "k": k, "v": v}, {}, {"y": y})


def _routine(config: Config) -> Probe:
    x = floats(3, 300)
    return Probe("y = CumSum(x, axis)", {"x": x}, {"axis": np.array(1, I64)}, {"y": x.cumsum(1)})


PROBES: dict[str, Callable[[Config], Probe]] = {
    "map": _map,
    "reduction": _reduction,
    "product": _product,
    "convolution": _convolution,
    "int8 product": _int8_product,
    "int4 product": _int4_product,
    "depthwise": _depthwise,
    "attention": _attention,
    "routine": _routine,
}
"""Each operation of the rules is tested by the probe with its name. The others test products."""
