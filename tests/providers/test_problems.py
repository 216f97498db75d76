"""What the passes derive serves both providers alike."""

import numpy as np
import pytest

import mortise
from tests.harness import Case, check, open_session, seeded, text_model


def test_products_of_one_input_are_one_launch(provider):
    graph = """(float[m,48] x) => (y) {
        q = MatMul(x, a)  k = MatMul(x, b)  v = MatMul(x, c)
        s = Softmax(q)  t = Softmax(k)  u = Softmax(v)  y = Sum(s, t, u) }"""
    weights = {name: seeded(48, 32, seed=n) / 8 for n, name in enumerate("abc")}
    case = Case(text_model(graph, **weights), {"x": seeded(37, 48)})
    check(provider, case)
    with mortise.record(kernels=True) as recording:
        open_session(provider, case.model).run(None, case.feeds)
    assert sum("MatMul" in str(event.nodes) for event in recording.events) == 1


def test_a_padding_with_zeros_becomes_part_of_its_convolution(provider, monkeypatch, tmp_path):
    monkeypatch.setenv("MORTISE_DUMP", str(tmp_path / "dump"))
    graph = "(float[1,8,h,9] x) => (y) { p = Pad(x, pads)  y = Conv<strides=[2,2]>(p, w) }"
    model = text_model(graph, pads=np.int64([0, 0, 1, 0, 0, 0, 2, 1]), w=seeded(8, 8, 3, 3))
    check(provider, Case(model, {"x": seeded(1, 8, 11, 9)}))
    passes = tmp_path / "dump/stage1/passes"
    assert "when(" in (passes / "0-lowered.txt").read_text()
    assert "when(" not in next(passes.glob("*-absorb-padding.txt")).read_text()


@pytest.mark.parametrize(("tokens", "used"), [(150, [150]), (1, [97, 160]), (40, [131])])
def test_attention_keeps_its_window_its_shared_heads_and_its_sinks(
    provider, tokens, used, monkeypatch, tmp_path
):
    """The lengths span several blocks of keys, so that kernels have some to skip."""
    monkeypatch.setenv("MORTISE_DUMP", str(tmp_path / "dump"))
    graph = """(float[b,m,64] q, float[b,m,32] k, float[b,m,32] v, float[b,2,160,16] keys,
                float[b,2,160,16] values, int32[b] last, int32 total) => (y) {
        y, new_keys, new_values = com.microsoft.GroupQueryAttention
            <num_heads=4, kv_num_heads=2, local_window_size=37>
            (q, k, v, keys, values, last, total, "", "", "", "", sinks) }"""
    batch = len(used)
    shapes = {"q": (tokens, 64), "k": (tokens, 32), "v": (tokens, 32)}
    shapes |= dict.fromkeys(("keys", "values"), (2, 160, 16))
    feeds = {name: seeded(batch, *x, seed=n) for n, (name, x) in enumerate(shapes.items())}
    feeds |= {"last": np.int32(used) - 1, "total": np.array(max(used), np.int32)}
    check(provider, Case(text_model(graph, sinks=seeded(4)), feeds))
    assert "window=[36, 0]" in (tmp_path / "dump/stage1/passes/0-lowered.txt").read_text()


@pytest.mark.parametrize("pads", [[12, 12, 12, 12], [24, 0, 0, 24], [20, 13, 5, 30]])
def test_taps_that_meet_only_padding_change_nothing(provider, pads):
    graph = f"(float[1,8,8,13] x) => (y) {{ y = Conv<pads={pads}, dilations=[12,12]>(x, w) }}"
    check(provider, Case(text_model(graph, w=seeded(8, 8, 3, 3)), {"x": seeded(1, 8, 8, 13)}))
