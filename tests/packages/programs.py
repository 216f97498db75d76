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


def _small_decoder(folder):
    """Exported by optimum, which checks the export with onnxruntime's sessions."""
    import torch
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=200, n_positions=32, n_embd=64, n_layer=2, n_head=4)
    config.initializer_range, config.bos_token_id, config.eos_token_id = 0.2, 0, 0
    GPT2LMHeadModel(config).save_pretrained(folder / "torch")
    return ORTModelForCausalLM.from_pretrained(folder / "torch", export=True)


def _continued(model, **settings):
    import torch

    prompts = torch.tensor([[5, 17, 3, 99], [8, 8, 120, 64]])
    found = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        **{"max_new_tokens": 8, "pad_token_id": 0, "do_sample": False, **settings},
        output_logits=True,
        return_dict_in_generate=True,
    )
    return found.sequences.tolist(), torch.stack(found.logits).numpy()


def generate_and_optimise(folder):
    from optimum.onnxruntime import AutoOptimizationConfig, ORTModelForCausalLM, ORTOptimizer

    model = _small_decoder(folder)
    results = [_continued(model), _continued(model, num_beams=2)]
    model.use_io_binding = True
    results.append(_continued(model))
    ORTOptimizer.from_pretrained(model).optimize(AutoOptimizationConfig.O2(), folder / "optimised")
    (path,) = (folder / "optimised").glob("*.onnx")
    optimised = ORTModelForCausalLM.from_pretrained(path.parent, file_name=path.name)
    return [*results, _continued(optimised)], _operators(path)


def _operators(path):
    import onnx

    return sorted(node.op_type for node in onnx.load(path).graph.node)


def quantise_an_lstm(folder):
    import onnx
    import onnxruntime
    from onnxruntime import quantization

    random = np.random.default_rng(0)
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 17]>
        tagger (float[steps, 1, 32] x) => (float[steps, 1, 1, 10] y) {
            a = MatMul(x, embed)  h = LSTM<hidden_size = 64>(a, w, r)  y = MatMul(h, head) }""")
    shapes = {"embed": (32, 48), "w": (1, 256, 48), "r": (1, 256, 64), "head": (64, 10)}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(random.standard_normal(shape, np.float32) / 8, name)
        for name, shape in shapes.items()
    )
    samples = [{"x": random.standard_normal((12, 1, 32), np.float32)} for _ in range(4)]

    class Samples(quantization.CalibrationDataReader):
        def __init__(self):
            self.rest = iter(samples)

        def get_next(self):
            return next(self.rest, None)

    plain, prepared, dynamic, static = (folder / f"{name}.onnx" for name in "abcd")
    onnx.save(model, plain)
    quantization.quant_pre_process(plain, prepared)
    quantization.quantize_dynamic(prepared, dynamic)
    quantization.quantize_static(prepared, static, Samples())
    # Without this, onnxruntime's products of bytes saturate on a CPU that lacks VNNI.
    exact = onnxruntime.SessionOptions()
    exact.add_session_config_entry("session.x64quantprecision", "1")
    return [
        (_operators(path), onnxruntime.InferenceSession(path, exact).run(None, samples[0])[0])
        for path in (dynamic, static)
    ]


def classify_with_a_pipeline(folder):
    import onnxruntime
    import pandas as pd
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.decomposition import PCA
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    random = np.random.default_rng(0)
    table = pd.DataFrame(random.standard_normal((200, 6), np.float32), columns=list("abcdef"))
    table["wood"] = pd.Series(random.choice(["ash", "elm", "érable"], 200), dtype=object)
    labels = np.where(table.a + table.b * (table.wood == "ash") > 0, "sound", "split")
    feeds, results = {name: table[[name]].to_numpy() for name in table}, []
    for classifier in (
        MLPClassifier([96, 96], solver="lbfgs", alpha=1, tol=0.1, random_state=0),
        RandomForestClassifier(10, random_state=0),
    ):
        numbers = make_pipeline(StandardScaler(), PCA(5)), list("abcdef")
        columns = make_column_transformer(numbers, (OneHotEncoder(), ["wood"]))
        pipeline = make_pipeline(columns, classifier).fit(table, labels)
        (folder / "m.onnx").write_bytes(to_onnx(pipeline, table[:1]).SerializeToString())
        session = onnxruntime.InferenceSession(folder / "m.onnx", None, ["CPUExecutionProvider"])
        results.append(session.run(None, feeds))
    return results
