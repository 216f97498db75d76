import numpy as np
import pytest

import mortise
from tests.harness import SIMD, check, node_case, open_session, oracle, run, seeded
from tests.ops.checking import check_each, refused

HEADS, SHARED, FEATURES = 4, 2, 16
ANGLES = seeded(32, FEATURES // 2)


def grouped(lengths, tokens, room, *optional, packed=False, total=None, rotary=False, **attributes):
    """A step after which the sequences have these lengths."""
    batch = len(lengths)
    qkv = [
        seeded(batch, tokens, n * FEATURES, seed=i) for i, n in enumerate([HEADS, SHARED, SHARED])
    ]
    return node_case(
        "GroupQueryAttention",
        *([np.concatenate(qkv, 2), None, None] if packed else qkv),
        *(seeded(batch, SHARED, room, FEATURES, seed=n) for n in range(2)),
        *(np.int32(lengths) - 1, np.int32(total or max(lengths))),
        *((np.cos(ANGLES), np.sin(ANGLES)) if rotary else (None, None)),
        *optional,
        **{"outputs": 3, "num_heads": HEADS, "kv_num_heads": SHARED, **attributes},
        domain="com.microsoft",
        do_rotary=rotary,
    )


@pytest.mark.parametrize(
    ("lengths", "tokens", "room"),
    [([5, 5], 5, 0), ([7, 4], 1, 6), ([9], 3, 20)],
    ids=["prompt", "growing cache", "cache with room"],
)
def test_a_step_follows_onnxruntime(lengths, tokens, room):
    check(SIMD, grouped(lengths, tokens, room, packed=True, rotary=True))


def test_each_option_follows_onnxruntime():
    check_each(
        SIMD,
        grouped([9], 3, 6, local_window_size=4),
        grouped([9], 3, 6, causal=0, scale=0.1, softcap=1.5),
        grouped([6], 6, 0, smooth_softmax=1),
        grouped([7, 4], 1, 6, None, seeded(2, 1, 1, 7), seeded(HEADS)),
        grouped([7, 4], 1, 6, [[11], [2]], rotary=True, rotary_interleaved=1),
        grouped([3], 3, 0, [[4, 9, 1]], rotary=True),
    )


def test_queries_and_keys_are_normalised_before_they_turn():
    gains = seeded(FEATURES), seeded(FEATURES, seed=1)
    plain = grouped([7], 2, 5, rotary=True)
    for name, gain in zip(("x0", "x1"), gains, strict=True):
        x = plain.feeds[name].reshape(1, 2, -1, FEATURES)
        x = x / np.sqrt(np.mean(x * x, 3, keepdims=True) + 0.1) * gain
        plain.feeds[name] = x.reshape(1, 2, -1)
    case = grouped([7], 2, 5, *[None] * 5, *gains, rotary=True, qk_norm_epsilon=0.1)
    check(SIMD, case, *oracle(plain))


def test_a_padded_chunk_gives_what_its_valid_rows_alone_would():
    padded = grouped([6], 4, 10, *[None] * 7, np.int32([2]), total=10, rotary=True)
    short = grouped([6], 2, 10, rotary=True)
    short.feeds.update({name: padded.feeds[name][:, :2] for name in ("x0", "x1", "x2")})
    padded.feeds.update({name: short.feeds[name] for name in ("x3", "x4")})
    y, *cache = run(SIMD, padded)
    for found, wanted in zip((y[:, :2], *cache), oracle(short), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def sharing(*arguments, **settings):
    """A layer with no keys or values of its own."""
    case = grouped(*arguments, **settings)
    case.feeds.update({name: case.feeds[name][:, :0] for name in ("x1", "x2")})
    return case


def test_a_layer_may_share_the_cache_of_another():
    check(SIMD, sharing([7, 4], 1, 9, rotary=True))


def test_a_shared_cache_serves_prompts_and_chunks():
    check_each(SIMD, sharing([5, 3], 5, 5, rotary=True), sharing([7], 2, 7, local_window_size=3))


def test_the_padding_of_a_prompt_sees_only_the_prompt():
    check_each(SIMD, grouped([6, 2], 6, 0), grouped([6, 2], 6, 8, local_window_size=2))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (grouped([9], 1, 8, total=8), "seqlens_k does not agree"),
        (grouped([9], 1, 3), "seqlens_k does not agree"),
        (grouped([0], 1, 3, total=4), "seqlens_k does not agree"),
        (grouped([2], 3, 2, total=5), "seqlens_k does not agree"),
        (sharing([7], 1, 6), "past_key is shorter than total_sequence_length"),
        (grouped([9], 3, 6, causal=0, local_window_size=2), "has to be -1"),
        (grouped([2], 5, 0), "total_sequence_length is only 2"),
        (grouped([40], 1, 39, rotary=True), "out of range for (cos|sin)_cache"),
    ],
)
def test_lengths_that_do_not_fit_are_errors(case, message):
    refused(case, message)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_sliding_cache_gives_what_a_whole_one_does(provider, in_place):
    window, room = 3, 5
    settings = {"rotary": True, "local_window_size": window}
    model = grouped([1], 1, room, sliding_window_cache=1, **settings).model
    binding = (session := open_session(provider, model)).io_binding()
    whole, total = [seeded(1, SHARED, 0, FEATURES)] * 2, 0
    device = "cpu" if provider == SIMD else "opencl"
    garbage = np.full((1, SHARED, room, FEATURES), np.nan, np.float32)
    cache = [mortise.OrtValue.ortvalue_from_numpy(garbage.copy(), device) for _ in whole]
    for tokens in (2, 1, 1, 1, 1, 1, 7, 1, 1, 2, 1):
        total += tokens
        case = grouped([total], tokens, 0, **settings)
        for name in ("x0", "x1", "x2"):
            case.feeds[name] = seeded(*case.feeds[name].shape, seed=total + int(name[1]) * 100)
        case.feeds.update(x3=whole[0], x4=whole[1])
        y, *whole = oracle(case)
        for name, value in case.feeds.items():
            binding.bind_cpu_input(name, value)
        binding.bind_output("y0")
        for number, past in enumerate(cache):
            binding.bind_ortvalue_input(f"x{number + 3}", past)
            if not in_place:
                cache[number] = mortise.OrtValue.ortvalue_from_numpy(garbage.copy(), device)
            binding.bind_ortvalue_output(f"y{number + 1}", cache[number])
        with mortise.record() as recording:
            session.run_with_iobinding(binding)
        found, *kept = binding.copy_outputs_to_cpu()
        np.testing.assert_allclose(found, y, atol=1e-5)
        first = next(n for n in range(0, total, room - window + 1) if total - n <= room)
        for rows, wanted in zip(kept, whole, strict=True):
            np.testing.assert_allclose(rows[:, :, : total - first], wanted[:, :, first:], atol=1e-5)
        assert tokens > 1 or provider != SIMD or recording.bytes_copied == 0
