"""A table that is both looked up in and multiplied by."""

import gc
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mortise
from tests.harness import SIMD, Case, oracle, run, run_each, seeded, text_model
from tests.harness.ledger import Ledger
from tests.harness.places import HOST, SHARED, at

WORDS, WIDTH = 4003, 256
TABLE = seeded(WORDS, WIDTH) / 16
FEEDS = {"ids": np.array([[0, 63, 64, WORDS - 1, -2]]), "x": seeded(5, WIDTH)}

_LOOKUP, _GEMM = "rows = Gather(table, ids)", "y = Gemm<transB = 1>(x, table)"
SPELLINGS = {
    "one initializer": (_LOOKUP, _GEMM),
    "a transposed product": (_LOOKUP, "t = Transpose(table)  y = MatMul(x, t)"),
    "a transposed lookup": (
        "t = Transpose(matrix)  rows = Gather(t, ids)",
        "y = MatMul(x, matrix)",
    ),
    "two copies": (_LOOKUP, "y = MatMul(x, matrix)"),
}


def model_of(*nodes, table=TABLE, **others):
    outputs = ", ".join(["rows", "y"][-len(nodes) :])
    real = "float16" if table.dtype == np.float16 else "float"
    graph = f"(int64[b, n] ids, {real}[m, {WIDTH}] x) => ({outputs}) {{ {' '.join(nodes)} }}"
    return text_model(graph, **{"table": table, "matrix": table.T, **others})


def held(place, model, folder, feeds=FEEDS):
    """A session's outputs, and the bytes of its large blocks on the host and on the device."""
    onnx.save(model, path := folder / "model.onnx")
    ledger, (provider, options) = Ledger(place), place.request
    gc.collect()
    tracemalloc.start()
    try:
        session = mortise.InferenceSession(
            path, None, [(provider, {**options, "allocator": ledger})]
        )
        outputs = session.run(None, feeds)
        gc.collect()
        sizes = [trace.size for trace in tracemalloc.take_snapshot().traces]
    finally:
        tracemalloc.stop()
    on_host = sum(size for size in sizes if size > 100_000)
    return outputs, on_host + (0 if place is HOST else ledger.nbytes)


def assert_held_once(place, folder, lookup, product, feeds=FEEDS, **weights):
    """The lookup adds nothing to the product's memory, and changes none of its bits."""
    (alone,), needed = held(place, model_of(product, **weights), folder, feeds)
    (rows, y), used = held(place, model_of(lookup, product, **weights), folder, feeds)
    assert needed > 500_000
    assert used - needed < 100_000
    assert_array_equal(y, alone)
    return rows


@at(HOST, SHARED)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_it_is_held_once(place, spelling, tmp_path):
    rows = assert_held_once(place, tmp_path, *SPELLINGS[spelling])
    assert_array_equal(rows, TABLE[FEEDS["ids"]])


@at(HOST, SHARED)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_so_is_one_whose_values_fit_16_bits(place, dtype, tmp_path):
    table = TABLE.astype(ml_dtypes.bfloat16).astype(dtype)
    feeds = FEEDS | {"x": FEEDS["x"].astype(dtype)}
    nodes = SPELLINGS["a transposed product"]
    rows = assert_held_once(place, tmp_path, *nodes, feeds, table=table)
    assert_array_equal(rows, table[FEEDS["ids"]])


def test_so_is_one_of_4_bits_on_simd(tmp_path):
    blocks = WIDTH // 32
    weights = {
        "blocks": seeded(WORDS, blocks, 16, dtype=np.uint8),
        "scales": seeded(WORDS, blocks),
        "shape": [WORDS, WIDTH // 2],
    }
    lookup = """flat = Reshape(blocks, shape)
        rows = com.microsoft.GatherBlockQuantized<block_size = 32>(flat, ids, scales)"""
    sizes = f"K = {WIDTH}, N = {WORDS}, bits = 4, block_size = 32"
    product = f"y = com.microsoft.MatMulNBits<{sizes}>(x, blocks, scales)"
    rows = assert_held_once(HOST, tmp_path, lookup, product, **weights)
    assert_array_equal(rows, oracle(Case(model_of(lookup, product, **weights), FEEDS))[0])


def test_a_matrix_that_differs_in_one_element_is_not_tied(provider):
    matrix = TABLE.T.copy()
    matrix[-1, -1] += 1
    rows, y = run(provider, Case(model_of(*SPELLINGS["two copies"], matrix=matrix), FEEDS))
    assert_array_equal(rows, TABLE[FEEDS["ids"]])
    assert_allclose(y, FEEDS["x"] @ matrix, atol=1e-4)


def test_its_rows_may_be_the_left_operand_and_are_still_checked(provider):
    graph = f"(int64[b, n] ids) => (y) {{ {_LOOKUP}  t = Transpose(table)  y = MatMul(rows, t) }}"
    model = text_model(graph, table=TABLE)
    runs = [FEEDS["ids"], np.array([[7]]), np.zeros((1, 0), np.int64), np.arange(90).reshape(2, 45)]
    for ids, (y,) in zip(runs, run_each(provider, model, *({"ids": x} for x in runs)), strict=True):
        assert_allclose(y, TABLE[ids] @ TABLE.T, atol=1e-5)
    with pytest.raises(mortise.InvalidArgument, match="Gather"):
        run_each(provider, model, {"ids": np.array([[WORDS]])})


@pytest.mark.filterwarnings("ignore::UserWarning")  # This CPU may lack bf16.
def test_rounding_the_product_does_not_round_the_lookup():
    request = SIMD, {"precision": "bf16"}
    rows, _ = run(request, Case(model_of(*SPELLINGS["a transposed product"]), FEEDS))
    assert_array_equal(rows, TABLE[FEEDS["ids"]])
