import numpy as np
import pytest

import mortise
from tests.harness import SIMD, check, node_case, open_session, oracle, run, seeded
from tests.harness.error_bounds import Bounded, assert_within_bounds
from tests.ops.checking import refused


def as_complex(x):
    return x[..., 0].astype(float) + (1j * x[..., 1] if x.shape[-1] == 2 else 0)


def as_pairs(z, dtype=np.float32):
    return np.stack([z.real, z.imag], -1).astype(dtype)


def test_dft_of_any_length(provider):
    session = open_session(provider, node_case("DFT", seeded(2, 2, 2)).model)
    lengths = [*range(1, 11), 12, 16, 49, 210, 400, 1024, 11, 13, 1009, 1021]
    for number, length in enumerate(lengths):
        x = seeded((1, 3, 17)[number % 3], length, 2)
        (found,) = session.run(None, {"x0": x})
        wanted = np.fft.fft(as_complex(x))
        assert np.linalg.norm(as_complex(found) - wanted) < 5e-7 * np.linalg.norm(wanted), length
        # An FFT spreads its rounding errors evenly over the frequencies, whose root mean square
        # is the norm of the signal. So each element is allowed four times its share.
        share = 5e-7 * np.linalg.norm(as_complex(x), axis=1, keepdims=True)
        assert_within_bounds(as_complex(found), Bounded(wanted, 4 * share.repeat(length, 1)))


@pytest.mark.parametrize("length", [6, 11])
def test_inverse_dft_cuts_or_pads_along_its_axis(provider, length):
    x = seeded(8, 3, 2, dtype=np.float64)
    case = node_case("DFT", x, length, 0, inverse=1, constants=[1, 2], static=True)
    wanted = as_pairs(np.fft.ifft(as_complex(x), length, 0), float)
    check(provider, case, wanted, rtol=1e-12, atol=1e-14)


def test_one_sided_transforms_follow_numpy(provider):
    x, half = seeded(2, 9, 1), seeded(2, 5, 2)
    check(provider, node_case("DFT", x, onesided=1), as_pairs(np.fft.rfft(x[..., 0])))
    session = open_session(provider, node_case("DFT", half, 8, onesided=1, inverse=1).model)
    for length in (8, 9, 4, 14):
        (found,) = session.run(None, {"x0": half, "x1": np.array(length)})
        np.testing.assert_allclose(found[..., 0], np.fft.irfft(as_complex(half), length), atol=1e-6)


def test_the_axis_before_opset_20_defaults_to_1(provider):
    x = seeded(1, 4, 3, 1)
    check(provider, node_case("DFT", x, opset=17), as_pairs(np.fft.fft(x[..., 0], axis=1)))


@pytest.mark.parametrize("parts", [1, 2])
def test_stft_transforms_each_windowed_frame(provider, parts):
    x, window = seeded(2, 103, parts), seeded(20)
    frames = np.lib.stride_tricks.sliding_window_view(as_complex(x), 20, 1)[:, ::5] * window
    wanted = as_pairs(np.fft.fft(frames)[..., : 11 if parts == 1 else 20])
    check(provider, node_case("STFT", x, 5, window, onesided=2 - parts, constants=[1, 2]), wanted)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (node_case("DFT", seeded(1, 4, 3)), "not 1 .real. or 2"),
        (node_case("DFT", seeded(1, 4, 2), 0), "length is 0"),
        (node_case("DFT", seeded(1, 4, 1), onesided=1, inverse=1), "needs complex"),
        (node_case("STFT", seeded(1, 4, 1), 1, seeded(5)), "longer than the signal"),
        (node_case("STFT", seeded(1, 4, 1), 0, seeded(2)), "frame_step is 0"),
    ],
)
def test_impossible_transforms_are_refused(provider, case, cause):
    with pytest.raises(mortise.InvalidArgument, match=cause):
        run(provider, case)


@pytest.mark.parametrize(
    ("name", "function"),
    [("HannWindow", np.hanning), ("HammingWindow", np.hamming), ("BlackmanWindow", np.blackman)],
)
def test_windows_follow_numpy(provider, name, function):
    symmetric = node_case(name, 21, periodic=0, opset=29)
    check(provider, symmetric, function(21).astype(np.float32), atol=2e-7)
    periodic = node_case(name, 20, output_datatype=11, opset=29, constants=[0])
    check(provider, periodic, function(21)[:-1], rtol=1e-12, atol=1e-15)


def test_mel_weights(provider):
    check(provider, node_case("MelWeightMatrix", 20, 400, 16000, np.float32(20), np.float32(7600)))


def test_every_bin_of_a_constant_frame_has_a_phase(provider):
    (y,) = run(provider, node_case("STFT", np.full((1, 20, 1), 0.25, np.float32), 5, None, 20))
    assert np.isfinite(y[..., 1] / y[..., 0]).all()
    np.testing.assert_allclose(as_complex(y), [[[5] + [0] * 10]], atol=1e-6)


def test_mel_corners_fall_into_the_bins_that_float64_finds(provider):
    model = node_case("MelWeightMatrix", 1, 2, 3, np.float32(0), np.float32(0)).model
    session = open_session(provider, model)
    for bands, length, rate, low in [
        (80, 4096, 44100, 55),
        (96, 4096, 44100, 15),
        (96, 4096, 44100, 105),
    ]:
        case = node_case(
            "MelWeightMatrix", bands, length, rate, np.float32(low), np.float32(rate / 2)
        )
        np.testing.assert_allclose(session.run(None, case.feeds), oracle(case), atol=1e-6)


def test_mel_edges_beyond_the_spectrum_are_refused():
    refused(
        node_case("MelWeightMatrix", 8, 64, 8000, np.float32(0), np.float32(7600)), "half the rate"
    )


def test_stft_keeps_half_the_bins_of_a_complex_signal():
    check(SIMD, node_case("STFT", seeded(1, 20, 2), 4, seeded(8)))


def test_an_integer_window_keeps_its_peak():
    check(
        SIMD, node_case("BlackmanWindow", 8, output_datatype=6), np.int32([0, 0, 0, 0, 1, 0, 0, 0])
    )
