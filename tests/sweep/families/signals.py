"""Fourier transforms, windows and mel filters."""

import numpy as np
from onnx import TensorProto

from tests.sweep import THEY_REFUSE, VALUES, WE_REFUSE, known, lacks, recipe

_TYPES = [TensorProto.FLOAT] * 3 + [TensorProto.DOUBLE, TensorProto.INT32, TensorProto.FLOAT16]


def _signal_length(draw):
    return draw.pick([draw.length(), draw.length(), 8, 12, 64, 100, 400])


@recipe("DFT")
def dft(draw):
    shape = [min(length, 3) for length in draw.shape(1, 3)]
    rank = len(shape) + 1
    axis = draw.pick([*range(-rank, -1), *range(rank - 1)])
    given = draw.input("axis", value=axis)
    axis = draw.case.attribute("axis", -2) if given is None else axis
    if axis % rank < len(shape):
        shape[axis % rank] = _signal_length(draw)
    inverse, onesided = draw.attribute("inverse", [0, 1]), draw.attribute("onesided", [0, 1])
    parts = 1 + inverse if onesided and draw.chance(0.9) else draw.between(1, 2)
    draw.input("input", (*shape, parts), low=-0.1, high=0.1)
    draw.input("dft_length", value=_signal_length(draw))


@recipe("STFT")
def stft(draw):
    length = _signal_length(draw)
    parts = 1 if draw.attribute("onesided", [0, 1]) and draw.chance(0.9) else draw.between(1, 2)
    shape = min(draw.length(), 2), max(length + draw.between(-1, 40), 0), parts
    draw.input("signal", shape[: 2 if draw.chance(0.1) else 3], low=-0.1, high=0.1)
    draw.input("frame_step", value=draw.length())
    draw.input("window", (length,), low=0, high=1)
    draw.input("frame_length", value=length)


@recipe("HannWindow", "HammingWindow", "BlackmanWindow")
def window(draw):
    draw.attribute("output_datatype", _TYPES)
    draw.attribute("alpha", [0.54, 0.5])
    draw.attribute("beta", [0.46, 0.25])
    draw.input("size", value=_signal_length(draw))


@recipe("MelWeightMatrix")
def mel_weight_matrix(draw):
    draw.attribute("output_datatype", _TYPES)
    rate = draw.pick([8000, 16000, 22050, 24000, 44100, 48000])
    draw.input("num_mel_bins", value=draw.pick([draw.length(), 40, 64, 80, 128]))
    draw.input("dft_length", value=draw.pick([16, 255, 399, 400, 512, 1024, 2048, 4096]))
    draw.input("sample_rate", value=rate)
    draw.input("lower_edge_hertz", value=draw.pick([0, 0, 20, 80, 125, draw.between(-20, 300)]))
    highs = [rate / 2, rate / 2, 3800, 7600, draw.between(2000, 4000)]
    draw.input("upper_edge_hertz", value=draw.pick(highs))


def _transform_length(case):
    if case.operator == "STFT":
        window = case.inputs.get("window", np.empty(0))
        return case.inputs.get("frame_length", np.array(window.size)).item()
    usual = (_given_length(case) - 1) * 2 if _is_from_half(case) else _given_length(case)
    return case.inputs.get("dft_length", np.array(usual)).item()


def _given_length(case):
    axis = case.inputs.get("axis", np.array(case.attribute("axis", -2)))
    return case.inputs["input"].shape[axis.item()]


def _is_from_half(case):
    return case.attribute("inverse") and case.attribute("onesided")


def _ends_at_half_an_odd_rate(case):
    length, rate, edge = (case.inputs[x] for x in ("dft_length", "sample_rate", "upper_edge_hertz"))
    return (length % 2 == 1) & (2 * edge == rate)


lacks(["HannWindow", "HammingWindow", "BlackmanWindow"], "size input must be greater than 0")
lacks(["DFT"], "signal dimension must be greater than zero")
lacks(["STFT"], r"Tensor shape.Size\(\) must be >= 0")
known(
    "an inverse one-sided DFT of more or fewer bins than its length needs",
    ["DFT"],
    VALUES,
    lambda case: _is_from_half(case) and _given_length(case) != _transform_length(case) // 2 + 1,
    "onnxruntime mirrors the wrong bins",
)
known(
    "a Fourier transform whose length is no power of two",
    ["DFT", "STFT"],
    VALUES,
    lambda case: _transform_length(case).bit_count() > 1,
    "onnxruntime's rounding errors grow with the length",
    within=3e-4,
)
known(
    "mel filters up to half the sample rate with an odd DFT length",
    ["MelWeightMatrix"],
    THEY_REFUSE,
    _ends_at_half_an_odd_rate,
    "onnxruntime takes that edge for out of range",
)
known(
    "a vector of one element in place of a scalar",
    ["DFT", "STFT", "Dropout", "HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix"],
    THEY_REFUSE,
    lambda case: np.shape(case.inputs.get(case.spoiled)) == (1,),
    "only onnxruntime's shape inference refuses it; its kernels read the element, as we do",
)
known(
    "a frame or a DFT length below 1",
    ["DFT", "STFT", "MelWeightMatrix"],
    WE_REFUSE,
    lambda case: (
        case.inputs["dft_length"].min() < 1
        if "dft_length" in case.inputs
        else _transform_length(case) < 1
    ),
    "onnxruntime fails to check it where the result is small or empty",
)
