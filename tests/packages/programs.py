"""Programs that use other people's packages, and know nothing of Mortise."""

import json
from importlib.resources import files
from pathlib import Path

import numpy as np

LINES = ["Mortise and tenon", "Invoice 2048 paid"]


def identify_files():
    from magika import Magika

    root = Path(__file__).parents[2]
    paths = [Path(__file__), root / "LICENSE", root / "Makefile", root / "pyproject.toml"]
    results = Magika().identify_paths(paths)
    return [str(result.output.label) for result in results], [result.score for result in results]


def read_a_page():
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    page = Image.new("RGB", (480, 360), "white")
    for number, line in enumerate(LINES):
        place, font = (30, 60 + 120 * number), ImageFont.load_default(40)
        ImageDraw.Draw(page).text(place, line, "black", font)
    # Named outright, so that the package has no reason to download any.
    models = {"Det": "PP-OCRv6_det_small", "Rec": "PP-OCRv6_rec_small"}
    models["Cls"] = "ch_ppocr_mobile_v2.0_cls_mobile"
    folder = files("rapidocr") / "models"
    paths = {f"{part}.model_path": str(folder / f"{name}.onnx") for part, name in models.items()}
    result = RapidOCR(params=paths)(np.asarray(page))
    return list(result.txts), result.scores, result.boxes


def speak(voice, folder):
    from piper import PiperVoice, SynthesisConfig
    from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP

    config = {"num_symbols": 256, "num_speakers": 1, "phoneme_id_map": DEFAULT_PHONEME_ID_MAP}
    config |= {"audio": {"sample_rate": 22050}, "espeak": {"voice": "en"}}
    (folder / "voice.json").write_text(json.dumps(config))
    without_noise = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    speaker = PiperVoice.load(voice, folder / "voice.json")
    chunks = speaker.synthesize("Good morning. Measure twice, and cut once.", without_noise)
    return [chunk.audio_float_array for chunk in chunks]
