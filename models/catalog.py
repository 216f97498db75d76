"""The models, and the inputs that they are measured on."""

import itertools
import os
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import platformdirs

from models import inputs, recipes, seeded
from models.inputs import Feeds
from models.seeded import trees

_RAPIDOCR = "rapidocr==3.10.0"
_MINILM = recipes.download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _copy_of(name: str) -> recipes.Recipe:
    def recipe(target: Path) -> None:
        shutil.copyfile(fetch(name), target)

    return recipe


def _calibration_images() -> list[Feeds]:
    """Like the image that the models are measured on, which is the first and is left out."""
    ((name, batch),) = inputs.images(9).items()
    return [{name: image[None]} for image in batch[1:]]


RECIPES: dict[str, recipes.Recipe] = {
    "resnet50": recipes.image_classifier("microsoft/resnet-50"),
    "mobilenetv2": seeded.recipe_of("classifiers", "mobilenet_v2"),
    "resnet50-int8": recipes.quantised(_copy_of("resnet50"), _calibration_images),
    "mobilenetv2-int8": recipes.quantised(_copy_of("mobilenetv2"), _calibration_images),
    "vit": recipes.image_classifier("google/vit-base-patch16-224"),
    "minilm": _MINILM,
    "minilm-optimised": recipes.optimised_bert(_MINILM, heads=12, hidden=384),
    "smollm2": recipes.decoder(_SMOLLM2, "fp32"),
    "smollm2-int4": recipes.decoder(_SMOLLM2, "int4"),
    "distilbert": recipes.text_classifier(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    ),
    "minilm-int8": recipes.download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "whisper-encoder": recipes.whisper_encoder("openai/whisper-tiny"),
    "piper": recipes.download(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
    "silero-vad": recipes.from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx"),
    "ocr-detector": recipes.from_wheel(_RAPIDOCR, "rapidocr/models/PP-OCRv6_det_small.onnx"),
    "ocr-recogniser": recipes.from_wheel(_RAPIDOCR, "rapidocr/models/PP-OCRv6_rec_small.onnx"),
    "magika": recipes.from_wheel("magika==1.0.3", "magika/models/standard_v3_3/model.onnx"),
    "efficientnet": seeded.recipe_of("classifiers", "efficientnet_b0"),
    "detector": seeded.recipe_of("detector", "yolo"),
    "keras-rnn": seeded.recipe_of("recurrent", "keras_tagger"),
    "streaming-gru": seeded.recipe_of("recurrent", "streaming_denoiser"),
    "mixture-of-experts": seeded.recipe_of("experts", "transformer"),
    "forest": trees.classifier(100, 500, 3, is_boosted=False),
    "boosted-trees": trees.classifier(300, 64, 3, is_boosted=True),
    "kokoro": recipes.with_outputs(
        recipes.download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        # What the vocoder is given: the pitch curve and the decoded features.
        "/decoder/decoder/Unsqueeze_output_0",
        "/decoder/decoder/decode.3/Div_4_output_0",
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
        unfinished = path.with_suffix(f".{os.getpid()}.partial.onnx")
        try:
            RECIPES[name](unfinished)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
    return path


@dataclass(frozen=True)
class Workload:
    model: str
    feeds: Callable[[], Feeds]
    tolerance: float = 1e-4
    """The largest relative L2 distance from onnxruntime's outputs that counts as agreement."""
    chaotic_outputs: tuple[int, ...] = ()
    """Compared by shape alone: onnxruntime's own optimisation levels disagree on their values."""
    fp32_twin: str | None = None
    """For a model that quantises as it runs, which amplifies last-bit differences: it is judged
    by its distance from this model, beside onnxruntime's distance, in place of `tolerance`."""
    group: Literal["fp32", "int8", "decoder", "trees", "other"] = "fp32"
    """The part of the benchmark that races it; `other` is raced only when it is named. A decoder's
    feeds are a prompt and an empty `past_key_values.*`, and its outputs logits and `present.*`."""


WORKLOADS = {
    "resnet50": Workload("resnet50", inputs.images),
    "mobilenetv2": Workload("mobilenetv2", inputs.images),
    "vit": Workload("vit", inputs.images),
    "minilm-1x16": Workload("minilm", lambda: inputs.tokens(1, 16)),
    "minilm-8x128": Workload("minilm", lambda: inputs.tokens(8, 128)),
    "distilbert": Workload("distilbert", lambda: inputs.tokens(1, 128, segments=False)),
    "minilm-int8": Workload(
        "minilm-int8", lambda: inputs.tokens(1, 128), fp32_twin="minilm", group="int8"
    ),
    "resnet50-int8": Workload("resnet50-int8", inputs.images, fp32_twin="resnet50", group="int8"),
    "mobilenetv2-int8": Workload(
        "mobilenetv2-int8", inputs.images, fp32_twin="mobilenetv2", group="int8"
    ),
    "minilm-optimised": Workload("minilm-optimised", lambda: inputs.tokens(8, 128), group="other"),
    "smollm2": Workload("smollm2", lambda: inputs.smollm2_prompt(128), group="decoder"),
    "smollm2-int4": Workload(
        "smollm2-int4", lambda: inputs.smollm2_prompt(128), fp32_twin="smollm2", group="decoder"
    ),
    "whisper-encoder": Workload(
        "whisper-encoder", lambda: inputs.normal("input_features", 1, 80, 3000)
    ),
    "piper": Workload("piper", lambda: inputs.piper_phonemes(60), tolerance=1e-3),
    "silero-vad": Workload("silero-vad", inputs.speech_chunk),
    "ocr-detector": Workload("ocr-detector", lambda: inputs.printed_page(736, 736), tolerance=1e-3),
    "ocr-recogniser": Workload("ocr-recogniser", lambda: inputs.printed_page(48, 320)),
    "magika": Workload("magika", inputs.file_bytes),
    "efficientnet": Workload("efficientnet", inputs.images),
    "detector": Workload("detector", inputs.scenes),
    "keras-rnn": Workload("keras-rnn", lambda: inputs.words(100)),
    "streaming-gru": Workload("streaming-gru", lambda: inputs.spectrum_frames(1)),
    "streaming-gru-4": Workload("streaming-gru", lambda: inputs.spectrum_frames(4), group="other"),
    "mixture-of-experts": Workload("mixture-of-experts", lambda: inputs.words(128)),
    # Three tokens leave at least two of each layer's experts without any.
    "mixture-of-experts-3": Workload("mixture-of-experts", lambda: inputs.words(3), group="other"),
    **{
        f"{name}-{rows}": Workload(
            name, partial(inputs.normal, "X", rows, trees.FEATURES), group="trees"
        )
        for name in ("forest", "boosted-trees")
        for rows in (1, 1000)
    },
    "kokoro": Workload(
        "kokoro", lambda: inputs.kokoro_phonemes(20), chaotic_outputs=(0,), group="other"
    ),
}


@dataclass(frozen=True)
class Series:
    """A workload whose callers bring a new shape on nearly every run."""

    workload: str
    feeds: Callable[..., Feeds]
    sizes: tuple[range, ...]
    """The values that each argument of `feeds` takes."""

    def smallest(self) -> tuple[int, ...]:
        return tuple(values[0] for values in self.sizes)

    def draw(self, count: int) -> list[tuple[int, ...]]:
        """Distinct sizes in a seeded order; all of them, if there are fewer than `count`."""
        every = list(itertools.product(*self.sizes))
        return random.Random(0).sample(every, min(count, len(every)))


SERIES = {
    "minilm": Series("minilm-8x128", inputs.tokens, (range(1, 9), range(1, 129))),
    "piper": Series("piper", inputs.piper_phonemes, (range(5, 205),)),
    "ocr-detector": Series("ocr-detector", inputs.printed_page, (range(96, 737, 32),) * 2),
    "ocr-recogniser": Series(
        "ocr-recogniser", lambda width: inputs.printed_page(48, width), (range(32, 1025),)
    ),
}
