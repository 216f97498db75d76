"""Seeded inputs for the catalog's models."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Feeds = dict[str, NDArray[Any]]

# The sizes that the seeded models share with their inputs.
VOCABULARY = 10000
FREQUENCIES = 257
GRU_UNITS = 384


def normal(name: str, *shape: int) -> Feeds:
    return {name: np.random.default_rng(0).standard_normal(shape, dtype=np.float32)}


def images(batch: int = 1) -> Feeds:
    return normal("pixel_values", batch, 3, 224, 224)


def scenes(batch: int = 1) -> Feeds:
    """Coloured rectangles under a little noise, which keeps the scores of a flat area apart."""
    random = np.random.default_rng(0)
    pictures = np.empty((batch, 3, 416, 416), np.float32)
    for picture in pictures:
        picture[:] = 0.5
        for top, left, height, width in random.integers(
            (0, 0, 24, 24), (360, 360, 160, 160), (12, 4)
        ):
            picture[:, top : top + height, left : left + width] = random.random((3, 1, 1))
        picture += random.normal(0, 0.05, picture.shape)
    return {"pixel_values": pictures}


def words(length: int) -> Feeds:
    return {
        "tokens": np.random.default_rng(0).integers(VOCABULARY, size=(1, length), dtype=np.int32)
    }


def tokens(batch: int, length: int, *, segments: bool = True) -> Feeds:
    """Random word pieces; every row but the first ends in padding."""
    random = np.random.default_rng(0)
    used = random.integers((length + 1) // 2, length + 1, (batch, 1))
    used[0] = length
    feeds = {
        "input_ids": random.integers(1000, 30000, (batch, length)),
        "attention_mask": (np.arange(length) < used).astype(np.int64),
    }
    if segments:
        feeds["token_type_ids"] = np.zeros((batch, length), np.int64)
    return feeds


def smollm2_prompt(length: int) -> Feeds:
    """Random tokens, and the empty cache of 30 layers with 3 heads of 64 features."""
    empty = np.zeros((1, 3, 0, 64), np.float32)
    return {
        "input_ids": np.random.default_rng(0).integers(1000, 30000, (1, length)),
        "attention_mask": np.ones((1, length), np.int64),
        **{f"past_key_values.{n}.{part}": empty for n in range(30) for part in ("key", "value")},
    }


def piper_phonemes(length: int) -> Feeds:
    """Both noise scales are 0, which makes the voice deterministic."""
    return {
        "input": np.random.default_rng(0).integers(14, 130, (1, length)),
        "input_lengths": np.array([length]),
        "scales": np.array([0, 1, 0], np.float32),
    }


def kokoro_phonemes(length: int) -> Feeds:
    """A sentence between its two boundary marks, in a random voice."""
    random = np.random.default_rng(0)
    return {
        "input_ids": np.pad(random.integers(43, 69, (1, length - 2)), [(0, 0), (1, 1)]),
        "style": 0.1 * random.standard_normal((1, 256), dtype=np.float32),
        "speed": np.ones(1, np.float32),
    }


def speech_chunk() -> Feeds:
    """36 ms of a vowel-like sound at 16 kHz."""
    seconds = np.arange(576) / 16000
    wave = sum(np.sin(2 * np.pi * 140 * n * seconds) / (4 * n) for n in range(1, 12))
    return {
        "input": np.array([wave], np.float32),
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": np.array(16000),
    }


def spectrum_frames(frames: int) -> Feeds:
    """From the middle of a stream, where the state is no longer zero."""
    state = np.random.default_rng(1).uniform(-0.5, 0.5, (2, 1, GRU_UNITS)).astype(np.float32)
    return normal("spectrum", 1, frames, FREQUENCIES) | {"state": state}


def printed_page(height: int, width: int) -> Feeds:
    """Lines of dark marks on paper. On noise the detector answers zero everywhere, and any
    runtime would agree on that."""
    random = np.random.default_rng(0)
    marks = (random.random((height // 2 + 1, width // 2 + 1)) < 0.4).repeat(2, 0).repeat(2, 1)
    rows, columns = np.ogrid[:height, :width]
    in_letter = (rows % 48 >= 14) & (rows % 48 < 34) & (columns % 14 >= 3) & (columns % 98 >= 14)
    page = np.where(marks[:height, :width] & in_letter, -1, 1)
    return {"x": np.tile(page, (1, 3, 1, 1)).astype(np.float32)}


def file_bytes() -> Feeds:
    return {"bytes": np.random.default_rng(0).integers(32, 127, (1, 2048), dtype=np.int32)}
