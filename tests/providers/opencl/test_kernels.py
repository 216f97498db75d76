"""The variants that GPUs get, whatever the device. These also run under Oclgrind."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mortise
from mortise.providers.opencl.driver.context import OpenCLContext, open_device
from mortise.providers.opencl.driver.features import HALF_ARITHMETIC
from mortise.providers.opencl.kernels.configs import (
    StripConfig,
    TeamConfig,
    TileConfig,
    TransposeConfig,
)
from mortise.providers.opencl.tuning.heuristics import (
    ADRENO,
    ATTENTION,
    DEEP,
    LARGE,
    LIGHT,
    LONG_ATTENTION,
    MALI,
    MEDIUM,
    NARROW,
    SLICED,
    SMALL,
)
from tests.harness import (
    OPENCL,
    Case,
    node_case,
    open_session,
    oracle,
    run_each,
    seeded,
    text_model,
)


def agree(request, model, *runs, kernels, tolerance=1e-4):
    """Compare each run with onnxruntime's, and see that it launched these kinds of kernel."""
    with mortise.record(kernels=True) as recording:
        results = run_each(request, model, *runs)
    for feeds, outputs in zip(runs, results, strict=True):
        for found, wanted in zip(outputs, oracle(Case(model, feeds)), strict=True):
            assert_allclose(found, wanted, tolerance, tolerance)
    assert {event.kernel for event in recording.events} == set(kernels.split())


def name_of(config):
    return "-".join(map(str, [config.kernel, *vars(config).values()]))


def kernels_of(config):
    if isinstance(config, TileConfig):
        return "TiledGemm" + " GridLoops" * (config.splits > 1)
    return "GridLoops" if isinstance(config, TeamConfig) else "RegisterGemm"


@pytest.mark.parametrize(
    "tile", [LARGE, NARROW, SLICED, TileConfig(32, 32, 8, 4, 4, 4, 2), MALI], ids=name_of
)
def test_a_tile_with_vector_loads_a_prologue_and_an_epilogue(forced, tile):
    model = text_model(
        "(float[n, 268] x) => (y) { r = Relu(x)  p = MatMul(r, w)  s = Add(p, b)  y = Tanh(s) }",
        w=seeded(268, 132) / 16,
        b=seeded(132),
    )
    runs = [{"x": seeded(rows, 268)} for rows in (1, tile.rows + 1)]
    agree(forced(product=tile), model, *runs, kernels=kernels_of(tile))


@pytest.mark.parametrize(
    "config",
    [LIGHT, DEEP, TileConfig(16, 16, 4, 1, 2, 8), MALI, TeamConfig(64, 8), TeamConfig(64)],
    ids=name_of,
)
@pytest.mark.parametrize("transposed", [0, 1])
def test_a_product_of_any_sizes(forced, config, transposed):
    def case(rows, length, columns):
        a, b = seeded(rows, length), seeded(length, columns, seed=1)
        operands = (a.T.copy(), b.T.copy()) if transposed else (a, b)
        return node_case("Gemm", *operands, transA=transposed, transB=transposed)

    cases = [case(*sizes) for sizes in ((2, 2, 2), (1, 1, 1), (5, 37, 67), (65, 17, 3))]
    kernels = kernels_of(config)
    agree(forced(product=config), cases[0].model, *(c.feeds for c in cases), kernels=kernels)


@pytest.mark.parametrize("transposed", [0, 1])
def test_a_team_multiplies_one_row_a_vector_at_a_time(forced, transposed):
    weights = seeded(*(72, 68)[:: 1 - 2 * transposed])
    case = node_case("Gemm", seeded(1, 72), weights, constants=[1], transB=transposed, static=True)
    agree(forced(product=TeamConfig(64, 8)), case.model, case.feeds, kernels="GridLoops")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_weights_are_read_as_images_whichever_way_they_lie(forced, precision):
    def exact(*shape):
        return (seeded(*shape) * 2).round()

    model = text_model(
        """(float[1, 8, h, 3] x) => (y) {
            c = Conv<pads=[1, 1, 1, 1]>(x, filters)  f = Flatten<axis=2>(c)
            t = Transpose(f)  y = Gemm<transB=1>(t, w) }""",
        filters=exact(12, 8, 3, 3),
        w=exact(8, 12),
    )
    feeds = {"x": exact(1, 8, 5, 3)}
    session = open_session(forced(product=ADRENO, options={"precision": precision}), model)
    with mock.patch.object(
        OpenCLContext, "image_over", autospec=True, side_effect=OpenCLContext.image_over
    ) as made:
        assert_array_equal(session.run(None, feeds)[0], oracle(Case(model, feeds))[0])
    assert made.call_count == 2


def test_an_infinity_in_one_row_reaches_no_other(forced):
    a, b = seeded(3, 5), np.ones((5, 2), np.float32)
    a[1, 4] = np.inf
    case = node_case("MatMul", a, b)
    agree(forced(product=SMALL), case.model, case.feeds, kernels="TiledGemm")


@pytest.mark.parametrize(
    ("product", "strip"),
    [
        (TileConfig(16, 16, 8, 2, 2, slices=4), StripConfig(64, 1)),
        (MEDIUM, StripConfig(64, 4)),
        (MALI, StripConfig(64, 4)),
    ],
    ids=name_of,
)
def test_convolutions_of_every_kind(forced, product, strip):
    model = text_model(
        """(float[n, 3, h, w] x) => (y) {
            a = Conv<strides=[2, 1], pads=[1, 2, 1, 0]>(x, few, bias)  r = Relu(a)
            b = Conv<group=12, strides=[1, 2], dilations=[1, 2], pads=[1, 2, 1, 2]>(r, each)
            c = Conv<dilations=[2, 1], pads=[2, 1, 2, 1]>(b, dense)
            y = Conv<group=2>(c, grouped) }""",
        few=seeded(12, 3, 3, 3) / 5,
        bias=seeded(12),
        each=seeded(12, 1, 3, 3) / 3,
        dense=seeded(20, 12, 3, 3) / 10,
        grouped=seeded(6, 10, 1, 1) / 3,
    )
    runs = [{"x": seeded(*shape)} for shape in ((2, 3, 5, 9), (1, 3, 3, 3))]
    request = forced(product=product, depthwise=strip)
    agree(request, model, *runs, kernels=f"{kernels_of(product)} StripDepthwiseConv")


@pytest.mark.parametrize(
    "teams", [TeamConfig(64, 8, 8), TeamConfig(64, 64), TeamConfig(32, 2)], ids=name_of
)
def test_teams_reduce_rows_that_lie_either_way(forced, teams):
    model = text_model("""(float[a, b, c] x) => (last, middle, top) {
        last = Softmax(x)  middle = LogSoftmax<axis=1>(x)  top = ArgMax<axis=2>(x) }""")
    runs = [{"x": seeded(*shape)} for shape in ((2, 3, 5), (1, 9, 64), (1, 67, 2))]
    agree(forced(reduction=teams), model, *runs, kernels="GridLoops")


def test_teams_share_the_stretches_of_a_long_reduction(forced):
    model = text_model(
        "(float[n, 600, 8] x) => (y) { m = ReduceMean(x, axes)  y = Sub(x, m) }", axes=[1]
    )
    agree(forced(reduction=TeamConfig(32, 4)), model, {"x": seeded(2, 600, 8)}, kernels="GridLoops")


@pytest.mark.parametrize("square", [TransposeConfig(), TransposeConfig(16, 8)], ids=name_of)
def test_a_transpose_turns_in_local_memory(forced, square):
    model = text_model("""(float[n, h, 36] x, float[h] b) => (y) {
        t = Transpose<perm=[0, 2, 1]>(x)  s = Add(t, b)  y = Cast<to=10>(s) }""")
    runs = [{"x": seeded(n, h, 36), "b": seeded(h)} for n, h in ((2, 35), (1, 2))]
    agree(forced(map=square), model, *runs, kernels="LocalTranspose")


def test_a_norm_holds_its_row_in_vectors(forced):
    model = text_model(
        "(float[n, 72] x) => (y) { s = Add(x, b)  y = LayerNormalization(s, g, b) }",
        g=seeded(72),
        b=seeded(72, seed=1),
    )
    agree(
        forced(reduction=TeamConfig(64, 8, 16)),
        model,
        {"x": seeded(11, 72) + 30},
        kernels="GridLoops",
    )


MASKED_ATTENTION = text_model(
    """(float[1, 2, n, 20] q, float[1, 2, m, 20] k, float[1, 2, m, 24] v, float[n, m] mask) => (y) {
        t = Transpose<perm=[0, 1, 3, 2]>(k)  p = MatMul(q, t)  s = Mul(p, scale)
        masked = Add(s, mask)  weights = Softmax(masked)  y = MatMul(weights, v) }""",
    scale=np.float32(0.3),
)


@pytest.mark.parametrize(
    "tile",
    [
        ATTENTION,
        replace(LONG_ATTENTION, depth=16),
        TileConfig(1, 64, 16, 1, 1),
        TileConfig(8, 8, 2, 2, 2),
    ],
    ids=name_of,
)
def test_attention_over_several_tiles_of_keys(forced, tile):
    def feeds(queries, keys):
        mask = seeded(queries, keys) * 3
        mask[0, :-1] = mask[1:2] = -np.inf  # One row has a single key, and the next has none.
        sources = {"q": (queries, 20), "k": (keys, 20), "v": (keys, 24)}
        return {name: seeded(1, 2, *shape) for name, shape in sources.items()} | {"mask": mask}

    runs = feeds(tile.rows + 2, tile.columns + 3), feeds(3, 2)
    agree(forced(attention=tile), MASKED_ATTENTION, *runs, kernels="FlashAttention")


@pytest.mark.parametrize("features", [64, "f"])
def test_causal_attention_keeps_its_queries_if_their_size_is_known(forced, features):
    model = text_model(
        f"""(float[1, 1, n, {features}] q, float[1, 1, n, {features}] k, float[1, 1, n, 64] v)
            => (y) {{ y = Attention<is_causal=1, scale=0.125>(q, k, v) }}""",
        opset=23,
    )
    feeds = {name: seeded(1, 1, 67, 64, seed=seed) for seed, name in enumerate("qkv")}
    agree(forced(attention=ATTENTION), model, feeds, kernels="FlashAttention")


def test_half_precision_stores_in_16_bits_and_sums_in_32(forced):
    model = text_model(
        """(float[n, 4100] x) => (y, z) {
            p = MatMul(x, w)  y = MatMul(p, eye)  s = Softmax(p)  z = MatMul(s, eye) }""",
        w=np.full((4100, 8), 1 + 2**-12, np.float32),
        eye=np.eye(8, dtype=np.float32),
    )
    x = np.ones((3, 4100), np.float32) * np.float32([[1], [1 + 2**-13], [1e3]])
    request = forced(product=TileConfig(4, 8, 64, 1, 4), options={"precision": "fp16"})
    y, z = run_each(request, model, {"x": x})[0]
    # The weight rounds to 1; a sum of halves would stall at 2048; and the largest stays finite.
    assert_array_equal(y[:, 0], [4100, 4100, 65504])
    assert_array_equal(z, 1 / 8)


@pytest.mark.parametrize("product", [SLICED, MALI], ids=name_of)
def test_half_arithmetic_rounds_the_factors_and_carries_sums_into_32_bits(forced, product):
    model = text_model("(float[n, 4100] x) => (y) { y = MatMul(x, w) }", w=np.ones((4100, 8), "f"))
    request = forced(product=product, options={"precision": "fp16-arithmetic"})
    (y,) = run_each(request, model, {"x": np.full((3, 4100), 1 + 2**-12, "f")})[0]
    if HALF_ARITHMETIC in open_device(None).info.feature_names:
        assert_array_equal(y, 4100)  # One sum of halves would stall at 2048.
    else:
        assert_allclose(y, 4101, 1e-5)


def test_an_index_out_of_range_names_the_first_node_that_has_one():
    model = text_model("""(float[n] x, int64[m] i) => (y) {
        first = Gather(x, i)  s = Softmax(first)  y = Gather(s, i) }""")
    with pytest.raises(mortise.InvalidArgument, match="Gather 'first'"):
        run_each(OPENCL, model, {"x": seeded(3), "i": np.arange(100)})
