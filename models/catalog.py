"""The models, and the inputs that they are measured on."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from numpy.typing import NDArray

from models import recipes

Feeds = dict[str, NDArray[Any]]

RECIPES: dict[str, recipes.Recipe] = {
    "resnet50": recipes.image_classifier("microsoft/resnet-50"),
    "mobilenetv2": recipes.seeded_mobilenet_v2,
    "vit": recipes.image_classifier("google/vit-base-patch16-224"),
    "minilm": recipes.download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "distilbert": recipes.text_classifier(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    ),
}


def model_path(name: str) -> Path:
    folder = os.environ.get("MORTISE_MODELS_DIR") or platformdirs.user_cache_dir("mortise-models")
    return Path(folder) / f"{name}.onnx"


def fetch(name: str) -> Path:
    """The model's file, downloaded or exported if the cache lacks it."""
    path = model_path(name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".partial.onnx")
        RECIPES[name](unfinished)
        unfinished.replace(path)
    return path


def images(batch: int = 1) -> Feeds:
    pixels = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), dtype=np.float32)
    return {"pixel_values": pixels}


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


@dataclass(frozen=True)
class Workload:
    model: str
    feeds: Callable[[], Feeds]
    tolerance: float = 1e-4
    """The largest relative L2 distance from onnxruntime's outputs that counts as agreement."""


WORKLOADS = {
    "resnet50": Workload("resnet50", images),
    "mobilenetv2": Workload("mobilenetv2", images),
    "vit": Workload("vit", images),
    "minilm-1x16": Workload("minilm", lambda: tokens(1, 16)),
    "minilm-8x128": Workload("minilm", lambda: tokens(8, 128)),
    "distilbert": Workload("distilbert", lambda: tokens(1, 128, segments=False)),
}
