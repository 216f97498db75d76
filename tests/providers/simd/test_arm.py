"""The kernels of each generation of Arm's cores. `make test-arm` runs them under emulation."""

from dataclasses import replace

import numpy as np
import pytest

from mortise.compiler.dtypes import BF16, I8, U8
from mortise.providers.simd.native.caches import Caches
from mortise.providers.simd.native.target import NAMED_TARGETS, choose_target, host_targets
from tests.harness import SIMD, run_each, seeded, text_model
from tests.harness.error_bounds import assert_accurate, exact
from tests.providers.simd.expected import convolution, names


@pytest.fixture
def become(monkeypatch):
    def become(name, **traits):
        target = NAMED_TARGETS[name]
        if not target.features <= choose_target(None).features:
            pytest.skip(f"this CPU cannot run {name}")
        monkeypatch.setitem(host_targets(), "neon", replace(target, **traits))

    return become


def micro_kernels(plans):
    return {kernel.micro.name for plan in plans for kernel in plan if hasattr(kernel, "micro")}


def any_bytes(dtype, *shape):
    """The extremes are frequent, since two products of -128 and -128 overflow 16 bits."""
    random = np.random.default_rng(shape)
    extremes = random.choice(np.uint8([0, 127, 128, 255]), shape)
    values = np.where(random.random(shape) < 0.5, extremes, random.integers(0, 256, shape, U8))
    return values.view(dtype)


@pytest.mark.parametrize(
    ("depth", "columns", "tile"), [(72, 48, "4x24"), (1720, 48, "6x16"), (88, 11, "8x12")]
)
def test_usmmla_gives_exact_sums_for_every_height(depth, columns, tile, become, plans):
    become("neon-i8mm")
    w = any_bytes(I8, depth, columns)
    model = text_model(f"(uint8[m,{depth}] x) => (y) {{ y = MatMulInteger(x, w) }}", w=w)
    runs = [{"x": any_bytes(U8, m, depth)} for m in range(9, 17)]
    for feeds, (y,) in zip(runs, run_each(SIMD, model, *runs), strict=True):
        np.testing.assert_array_equal(y, feeds["x"].astype(int) @ w)
    assert micro_kernels(plans) == {f"usmmla-{tile}"}
    assert list(map(names, plans)) == [["QuantisedGemm"]]


def test_bfmmla_adds_up_the_slices_of_a_long_sum_and_keeps_rows_apart(become, plans):
    become("neon-i8mm", caches=Caches(256 << 10))
    w, x = seeded(4100, 16), seeded(7, 4100)
    x[2, 5] = np.nan
    model = text_model("(float[m,4100] x) => (y) { y = MatMul(x, w) }", w=w)
    ((y,),) = run_each((SIMD, {"precision": "bf16"}), model, {"x": x})
    assert micro_kernels(plans) == {"bfmmla-6x16"}
    assert np.isnan(y[2]).all()
    a, b = (values.astype(BF16).astype(float) for values in (np.delete(x, 2, 0), w))
    assert_accurate(np.delete(y, 2, 0), exact(a) @ b, l2=5e-6)


@pytest.mark.parametrize("target", ["neon", "neon-dotprod"])
def test_a_bias_is_made_up_for_without_the_sums_of_constant_columns(target, become, plans):
    become(target)
    graph = """(uint8[5,68] a, int8[68,4] b, uint8[1,4,5,5] image) => (y, z) {
        y = MatMulInteger(a, b)  z = ConvInteger<group=4>(image, filters) }"""
    a, b, image = any_bytes(U8, 5, 68), any_bytes(I8, 68, 4), any_bytes(U8, 1, 4, 5, 5)
    model = text_model(graph, filters=(filters := any_bytes(I8, 4, 1, 3, 3)))
    ((y, z),) = run_each(SIMD, model, {"a": a, "b": b, "image": image})
    assert "QuantisedDepthwiseConv" in names(plans[0])
    np.testing.assert_array_equal(y, a.astype(int) @ b)
    np.testing.assert_array_equal(z, convolution(image, filters, group=4))


@pytest.mark.parametrize(
    ("target", "bits", "level", "instruction"),
    [
        ("neon", 4, 0, "float"),
        ("neon", 8, 4, "smull"),
        ("neon-dotprod", 4, 4, "sdot"),
        ("neon-i8mm", 2, 4, "usdot"),
        ("neon-i8mm", 4, 4, "smmla"),
        ("neon-i8mm", 8, 4, "usmmla"),
    ],
)
def test_weight_only_products(target, bits, level, instruction, become, plans):
    become(target)
    random, columns, blocks, block = np.random.default_rng(0), 11, 3, 16 if bits == 8 else 32
    w = random.integers(0, 1 << bits, (columns, blocks, block))
    fields = w.reshape(columns, blocks, -1, 8 // bits) << np.arange(0, 8, bits)
    scales = seeded(columns, blocks)
    graph = f"""(float[m,{blocks * block}] x) => (y) {{ y = com.microsoft.MatMulNBits
        <K={blocks * block}, N={columns}, bits={bits}, block_size={block}, accuracy_level={level}>
        (x, w, scales) }}"""
    model = text_model(graph, w=fields.sum(-1).astype(U8), scales=scales)
    # Rounding these to int8 loses nothing, and each block has a scale of its own.
    x = random.integers(-127, 128, (11, blocks, block))
    x[..., 3] = 127
    x = np.float32(x * 2.0 ** random.integers(-2, 3, (11, blocks, 1))).reshape(11, -1)
    runs = [{"x": x[:m]} for m in (9, 10, 11)]
    weights = ((w - (1 << bits - 1)) * scales[..., None].astype(float)).reshape(columns, -1).T
    for feeds, (y,) in zip(runs, run_each(SIMD, model, *runs), strict=True):
        assert_accurate(y, exact(feeds["x"]) @ weights, l2=1e-6)
    assert {name.partition("-")[0] for name in micro_kernels(plans)} == {instruction}
