"""Fourier transforms, and the windows and filters that go with them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mortise.compiler.dtypes import F32, F64, FLOATS, I32, I64
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.fourier import fourier, turn
from mortise.compiler.ir.interpreter import precomputed
from mortise.compiler.ir.movement import load_or, replaced, reshape
from mortise.compiler.ir.scalar import Expr, at_least, checked, constant, size_value
from mortise.compiler.ir.tensor import Tensor, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape, dense_strides, flatten, unflatten
from mortise.compiler.sizes.symbolic import Size, minimum, product
from mortise.ops.arguments import as_scalar, axis_of, dtype_of, size_of, widened
from mortise.ops.checks import check_message, require_rank, require_shape
from mortise.ops.table import op

_TYPES = FLOATS | {I32, I64}
_FAR_BELOW_ROUNDING = 2.0**-60


def _positive(value: Tensor | Size, what: str) -> Size:
    size = size_of(value) if isinstance(value, Tensor) else value
    if guards.is_less(size, 1):
        raise guards.invalid("{} is {}, but has to be positive", what, size)
    return size


def _is_complex(x: Tensor) -> bool:
    parts = guards.pin(x.shape[-1])
    if parts not in (1, 2):
        raise InvalidArgument(f"the last axis has the length {parts}, not 1 (real) or 2 (complex)")
    return parts == 2


def _transformed(
    others: Shape, length: Size, signal: Callable[[Shape, Size, Size], Expr]
) -> Callable[[Shape, Size, Size], Expr]:
    """Both functions take a position among the other axes, one along the signal, and a part."""
    lines = [size or 1 for size in others]
    shape = product(others), length, 2
    spectra = fourier(tabulate(shape, lambda at: signal(unflatten(at[0], lines), *at[1:])))
    return lambda line, number, part: spectra[flatten(line, dense_strides(others)), number, part]


@op("DFT", since=20, dtypes=_TYPES)
def dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | int = -2,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    require_rank(x, "the input", 2)
    along = axis_of(guards.pin(size_of(axis)), x.rank)
    if along == x.rank - 1:
        raise InvalidArgument("its axis cannot be the last, which holds the parts of a number")
    from_half = bool(inverse and onesided)
    if not _is_complex(x) and from_half:
        raise InvalidArgument("the inverse of a onesided transform needs complex input")
    usual = 2 * (x.shape[along] - 1) if from_half else x.shape[along]
    length = _positive(usual if dft_length is None else dft_length, "the transform's length")
    wide = widened(x)

    def signal(line: Shape, number: Size, part: Size) -> Expr:
        source = minimum(number, length - number) if from_half else number
        value = load_or(wide, (*line[:along], source, *line[along:], part), 0)
        # The inverse is the transform between two conjugations; the missing half is one more.
        mirrored = at_least(2 * number, length + 1) & from_half
        return where(at_least(part, 1) & ~mirrored, -value, value) if inverse else value

    spectrum = _transformed(replaced(x.shape[:-1], along), length, signal)

    def element(at: Shape) -> Expr:
        value = spectrum(replaced(at[:-1], along), at[along], at[-1])
        if inverse:
            value = where(at_least(at[-1], 1), -value, value) / size_value(length).cast(wide.dtype)
        return value.cast(x.dtype)

    kept = length // 2 + 1 if onesided and not inverse else length
    return tabulate((*replaced(x.shape[:-1], along, kept), 1 if from_half else 2), element)


@op("DFT", dtypes=_TYPES)
def dft_with_axis_attribute(
    x: Tensor,
    dft_length: Tensor | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    return dft(x, dft_length, axis, inverse=inverse, onesided=onesided)


@op("STFT", dtypes=_TYPES)
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    require_rank(signal, "the signal", 2, 3)
    if signal.rank == 2:  # Exporters leave out the last axis of a real signal.
        signal = reshape(signal, (*signal.shape, 1))
    batch, samples, _ = signal.shape
    usual = samples if window is None else window.size
    length = _positive(usual if frame_length is None else frame_length, "the frames' length")
    step = _positive(frame_step, "frame_step")
    if window is not None:
        window = reshape(window, [window.size])
        require_shape(window, (length,), "the window")
    if guards.is_less(samples, length):
        raise guards.invalid("a frame of {} is longer than the signal of {}", length, samples)
    wide, frames = widened(signal), (samples - length) // step + 1

    def frame(line: Shape, number: Size, part: Size) -> Expr:
        at = line[0], line[1] * step + number
        value = wide[*at, 0] if wide.shape[2] == 1 else wide[*at, part]
        if window is not None:
            value *= window[number,].cast(wide.dtype)
        return value if _is_complex(wide) else where(at_least(part, 1), 0, value)

    spectrum = _transformed((batch, frames), length, frame)
    shape = batch, frames, length // 2 + 1 if onesided else length, 2

    def element(at: Shape) -> Expr:
        # PyTorch exports a phase as atan(imaginary / real), which works only because rounding
        # seldom leaves a bin of a constant frame exactly 0. Our sums do cancel, so leave a trace.
        trace = abs(spectrum(at[:2], 0, 0)) * _FAR_BELOW_ROUNDING
        value = spectrum(at[:2], *at[2:])
        return where(value.equals(0) & at_least(0, at[3]), trace, value).cast(signal.dtype)

    return tabulate(shape, element)


@dataclass(frozen=True, kw_only=True)
class _WindowFunction:
    periodic: int = 1
    output_datatype: int = 1


def _cosine_window(size: Tensor, weights: Sequence[float], given: _WindowFunction) -> Tensor:
    """The weighted sum of a constant and the first harmonics."""
    length, dtype = size_of(size), dtype_of(given.output_datatype)
    period = length if given.periodic else length - 1

    def element(at: Shape) -> Expr:
        waves = [
            turn(size_value(at[0] * n), period, F64 if dtype == F64 else F32).real * weight
            for n, weight in enumerate(weights[1:], 1)
        ]
        # In this order Blackman's peak is exactly 1, which an integer type needs to keep it.
        return sum(waves[:-1], waves[-1] + weights[0]).cast(dtype)

    return tabulate([length], element)


@op("HannWindow")
def hann_window(size: Tensor, *, given: _WindowFunction) -> Tensor:
    return _cosine_window(size, (0.5, -0.5), given)


@op("HammingWindow", since=29)
def hamming_window(
    size: Tensor, *, alpha: float = 0.54, beta: float = 0.46, given: _WindowFunction
) -> Tensor:
    return _cosine_window(size, (alpha, -beta), given)


@op("HammingWindow")
def fixed_hamming_window(size: Tensor, *, given: _WindowFunction) -> Tensor:
    return _cosine_window(size, (25 / 46, -21 / 46), given)


@op("BlackmanWindow")
def blackman_window(size: Tensor, *, given: _WindowFunction) -> Tensor:
    return _cosine_window(size, (0.42, -0.5, 0.08), given)


@op("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    bands, length = size_of(num_mel_bins), _positive(dft_length, "dft_length")
    rate, dtype = _positive(sample_rate, "sample_rate"), dtype_of(output_datatype)
    bins, message = length // 2 + 1, check_message("its edges have to lie from 0 to half the rate")

    # In float32, a corner would now and then fall into another bin than in onnxruntime.
    def number(size: Size) -> Expr:
        return size_value(size).cast(F64)

    def bin_of(hertz: Expr) -> Expr:
        return (number(length + 1) * hertz / number(rate)).call("floor")

    def mels(edge: Tensor) -> Expr:
        hertz = as_scalar(edge, F64)[()]
        fits = (hertz >= 0) & ((bin_of(hertz) < number(bins)) | (2 * hertz <= number(rate)))
        decades = (1 + hertz / 700).call("log") / math.log(10)
        return 2595 * decades + checked(~fits, 1, message).cast(F64)

    def corner(at: Shape) -> Expr:
        low, high = mels(lower_edge_hertz), mels(upper_edge_hertz)
        here = low + (high - low) / number(bands + 2) * number(at[0])
        return bin_of(700 * (constant(10, F64).call("pow", here / 2595) - 1)).cast(F32)

    corners = precomputed(tabulate([bands + 2], corner))

    def element(at: Shape) -> Expr:
        wide = F64 if dtype == F64 else F32
        left, peak, right = (corners[at[1] + n,].cast(wide) for n in range(3))
        here = size_value(at[0]).cast(wide)
        slope = where(here < peak, (here - left) / (peak - left), (right - here) / (right - peak))
        inside = (left < here) & (here < right)
        return where(here.equals(peak), 1, where(inside, slope, 0)).cast(dtype)

    return tabulate((bins, bands), element)
