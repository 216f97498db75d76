"""Products on packed bytes and codes, in the variants that GPUs get."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mortise
from mortise.providers.opencl.driver.context import open_device
from mortise.providers.opencl.driver.features import HALF_ARITHMETIC, INTEGER_DOT
from mortise.providers.opencl.kernels.configs import TeamConfig, TileConfig
from mortise.providers.opencl.tuning import tuner
from mortise.providers.opencl.tuning.heuristics import MALI, MEDIUM
from tests.harness import OPENCL, Case, open_session, oracle, run_each, seeded, text_model
from tests.harness.places import SHARED

VARIANTS = pytest.mark.parametrize(
    "config",
    [TileConfig(16, 16, 4, 2, 4, 2, 2), MALI, TeamConfig(64, 8)],
    ids=lambda config: config.kernel,
)


def codes(*shape, dtype=np.uint8):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


@VARIANTS
@pytest.mark.parametrize("length", [40, 7])
def test_bytes_multiply_exactly(forced, config, length):
    weights, x = codes(length, 20, dtype=np.int8), codes(19, length)
    weights[:, 0], x[0] = -128, 255
    model = text_model(
        f"""(uint8[n, {length}] x, float[n, {length}] real) => (fed, computed) {{
            fed = MatMulInteger(x, w)  q = Cast<to=2>(real)  computed = MatMulInteger(q, w) }}""",
        w=weights,
    )
    for found in run_each(forced(product=config), model, {"x": x, "real": x.astype("f")})[0]:
        assert_array_equal(found, x.astype(int) @ weights)


@VARIANTS
def test_a_byte_convolution_pads_with_the_zero_point(forced, config):
    model = text_model(
        """(uint8[1, 36, h, w] x) => (dense, each) {
            dense = ConvInteger<pads=[1, 0, 1, 2]>(x, filters, zero)
            each = ConvInteger<group=36, pads=[1, 1, 1, 1]>(x, planes, zero) }""",
        filters=codes(5, 36, 3, 2),
        planes=codes(36, 1, 3, 3),
        zero=np.uint8(131),
    )
    feeds = {"x": codes(1, 36, 3, 4)}
    found = run_each(forced(product=config), model, feeds)[0]
    for ours, theirs in zip(found, oracle(Case(model, feeds)), strict=True):
        assert_array_equal(ours, theirs)


def blocked(bits, length, columns, accuracy=0):
    """A model, and the weights that its codes stand for."""
    blocks = -(-length // 32)
    packed, scales = codes(columns, blocks, 4 * bits), seeded(columns, blocks)
    fields = (packed[..., None] >> np.arange(0, 8, bits)) % 2**bits
    weights = (fields.reshape(columns, blocks, 32) - 2.0 ** (bits - 1)) * scales[..., None]
    model = text_model(
        f"""(float[n, {length}] x) => (y) {{ y = com.microsoft.MatMulNBits
            <K={length}, N={columns}, bits={bits}, block_size=32, accuracy_level={accuracy}>
            (x, packed, scales) }}""",
        packed=packed,
        scales=scales,
    )
    return model, weights.reshape(columns, -1)[:, :length].T


@VARIANTS
@pytest.mark.parametrize(("bits", "length"), [(4, 96), (8, 37)])
def test_blocks_are_decoded_by_the_kernel(forced, config, bits, length):
    model, weights = blocked(bits, length, 44)
    x = seeded(3, length)
    assert_allclose(
        run_each(forced(product=config), model, {"x": x})[0][0], x @ weights, 1e-4, 2e-3
    )


@pytest.mark.parametrize("columns", [44, 45])
def test_integer_dot_products_round_the_left_side_where_the_model_allows_it(forced, columns):
    model, weights = blocked(4, 160, columns, accuracy=4)
    x = seeded(5, 160)
    x[1, :32], x[2, 40] = 0, np.nan
    (y,) = run_each(forced(product=MEDIUM), model, {"x": x})[0]
    if INTEGER_DOT in open_device(None).info.feature_names:
        blocks = x.reshape(5, -1, 32)
        steps = abs(blocks).max(-1, keepdims=True).clip(1e-30) / 127
        x = ((blocks / steps).round() * steps).reshape(x.shape)
    assert_allclose(y, x @ weights, 1e-4, 2e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16-arithmetic"])
def test_the_tuner_accepts_variants_that_round_differently(forced, monkeypatch, capsys, precision):
    if not {INTEGER_DOT, HALF_ARITHMETIC} <= open_device(None).info.feature_names:
        pytest.skip("this device's variants all round alike")
    variants = [TileConfig(8, 8, 8, 2, 2), TileConfig(8, 8, 16, 2, 2, 2), MALI, TeamConfig(64, 8)]
    monkeypatch.setattr(tuner, "candidates", lambda *_: variants[1:])
    request = forced(product=variants[0], options={"tuning": "rapid", "precision": precision})
    run_each(request, blocked(4, 64, 8, accuracy=4)[0], {"x": seeded(5, 64)})
    assert capsys.readouterr().err.endswith("best of 4 tried\n")


def test_dynamic_quantisation_takes_two_launches_and_its_products_one():
    model = text_model(
        """(float[n, 40] x) => (y) {
            q, scale, zero = DynamicQuantizeLinear(x)
            a = MatMulInteger(q, first, zero)  b = MatMulInteger(q, second, zero)
            left = Transpose(a)  right = Transpose(b)  y = Sub(left, right) }""",
        first=codes(40, 20, dtype=np.int8) // 2,
        second=codes(40, 20, dtype=np.int8)[::-1] // 2,
    )
    runs = [{"x": seeded(rows, 40) + shift} for rows, shift in ((111, 0), (3, 9), (4, -9))]
    for feeds, (y,) in zip(runs, run_each(OPENCL, model, *runs), strict=True):
        assert_array_equal(y, oracle(Case(model, feeds))[0])
    with mortise.record(kernels=True) as recording:
        open_session(OPENCL, model).run(None, runs[0])
    assert len(recording.events) == 5  # One more clears the range, and one subtracts.


def test_blocks_are_never_expanded_in_memory():
    class Counting:
        total = 0

        def allocate(self, nbytes, alignment):
            self.total += nbytes
            return SHARED.device.allocate(nbytes).handle

        def free(self, memory):
            pass

    (model, weights), allocator = blocked(4, 256, 128), Counting()
    session = open_session(
        (SHARED.provider, {"device": SHARED.device, "allocator": allocator}), model
    )
    session.run(None, {"x": seeded(1, 256)})
    assert weights.size // 2 <= allocator.total < weights.size
