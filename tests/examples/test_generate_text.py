from itertools import islice

import numpy as np
import onnxruntime
import pytest

import mortise
from examples.generate_text import HEAD_SIZE, greedy_tokens, main
from models.catalog import fetch
from tests.harness import SIMD, open_session, seeded, text_model
from tests.harness.places import everywhere

LAYERS, FEATURES, WORDS, PROMPT = 2, 16, 50, [3, 41, 7, 7, 20]


def small_decoder():
    """Random weights in the layout of the catalog's decoders."""
    parts = [f"{n}.{part}" for n in range(LAYERS) for part in ("key", "value")]
    pasts = ", ".join(f'float[b, 1, p, {FEATURES}] "past_key_values.{part}"' for part in parts)
    presents = ", ".join(f'float[b, 1, t, {FEATURES}] "present.{part}"' for part in parts)
    layers = "".join(
        f"""
        qkv{n} = MatMul(x{n}, projection{n})
        mixed{n}, "present.{n}.key", "present.{n}.value" = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1, do_rotary = 1> (qkv{n}, , ,
            "past_key_values.{n}.key", "past_key_values.{n}.value", last, total, cos, sin)
        x{n + 1} = com.microsoft.SkipSimplifiedLayerNormalization(mixed{n}, x{n}, gain)"""
        for n in range(LAYERS)
    )
    graph = f"""(int64[b, s] input_ids, int64[b, t] attention_mask, {pasts})
        => (float[b, s, {WORDS}] logits, {presents}) {{
        used = ReduceSum(attention_mask, one)  before = Sub(used, one)  last = Cast<to = 6>(before)
        length = Shape<start = 1>(attention_mask)  total = Cast<to = 6>(length)
        x0 = Gather(embedding, input_ids)
        {layers}
        logits = MatMul(x{LAYERS}, head)
    }}"""
    width, angles = 2 * FEATURES, seeded(64, FEATURES // 2)
    return text_model(
        graph,
        **{f"projection{n}": seeded(width, 4 * FEATURES, seed=n) / 4 for n in range(LAYERS)},
        embedding=seeded(WORDS, width),
        head=seeded(width, WORDS),
        gain=seeded(width),
        cos=np.cos(angles),
        sin=np.sin(angles),
        one=[1],
    )


def with_growing_cache(session, prompt, head_size):
    """The same tokens by plain runs, each of which returns a longer cache."""
    pasts = [x for x in session.get_inputs() if x.name.startswith("past")]
    cache = [np.zeros((1, x.shape[1], 0, head_size), np.float32) for x in pasts]
    new, length = prompt, len(prompt)
    while True:
        feeds = {"input_ids": np.int64([new]), "attention_mask": np.ones((1, length), np.int64)}
        feeds |= {x.name: held for x, held in zip(pasts, cache, strict=True)}
        logits, *cache = session.run(None, feeds)
        new, length = [int(logits[0, -1].argmax())], length + 1
        yield new[0]


def onnxruntime_tokens(model, prompt, head_size, count):
    session = onnxruntime.InferenceSession(model)
    return list(islice(with_growing_cache(session, prompt, head_size), count))


@pytest.fixture(scope="module")
def expected():
    tokens = onnxruntime_tokens(small_decoder().SerializeToString(), PROMPT, FEATURES, 40)
    assert len(set(tokens)) > 10
    return tokens


def test_a_growing_cache_compiles_nothing_after_the_first_tokens(provider, compilations, expected):
    tokens = with_growing_cache(open_session(provider, small_decoder()), PROMPT, FEATURES)
    found = list(islice(tokens, 2))
    compilations.clear()
    assert found + list(islice(tokens, 38)) == expected
    assert not compilations


@everywhere
def test_a_shared_cache_compiles_once_and_is_never_copied(place, compilations, expected):
    session = open_session([place.request], small_decoder())
    with mortise.record() as recording:
        assert list(greedy_tokens(session, PROMPT, 44, FEATURES, place.device)) == expected
    assert len(compilations) == 1
    assert {copy.value for copy in recording.copies} <= {"input_ids", "attention_mask", "logits"}


def test_a_step_in_place_does_no_work_on_the_unused_part_of_the_cache():
    session = open_session(SIMD, small_decoder())
    with mortise.record(kernels=True) as recording:
        next(greedy_tokens(session, PROMPT, 4096, FEATURES))
    # Each layer appends to two caches and attends to them; a copy would be one kernel more.
    assert sum(event.nbytes >= 4096 * FEATURES * 4 for event in recording.events) == 3 * LAYERS


@pytest.mark.catalog
def test_smollm2_gives_onnxruntimes_tokens(provider):
    prompt = [1, 4093, 198, 1780, 314, 253, 4840, 786, 47, 2, 198, 1, 520, 9531, 198]
    options = mortise.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = mortise.InferenceSession(fetch("smollm2"), options, [provider])
    device = "cpu" if provider == SIMD else "opencl"
    found = list(greedy_tokens(session, prompt, len(prompt) + 31, HEAD_SIZE, device))
    assert found == onnxruntime_tokens(fetch("smollm2"), prompt, HEAD_SIZE, 32)


@pytest.mark.catalog
@pytest.mark.parametrize("model", ["smollm2", "smollm2-int4"])
def test_the_example_answers_a_question(model, capsys):
    main(["What is the capital of France?", "--model", model, "--tokens", "20"])
    assert "Paris" in capsys.readouterr().out
