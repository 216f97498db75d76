"""Serves a sentence-embedding model over HTTP, with any WSGI server:

    MODEL_DIR=minilm gunicorn --workers 2 --pythonpath examples 'serve_embeddings:create()'
    curl --data '["first text", "second text"]' localhost:8000/embed

The folder holds `model.onnx` and `tokenizer.json`. It needs the package `tokenizers`.
"""

import json
import os
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import mortise

MOST_BYTES, MOST_TEXTS, MOST_TOKENS = 1 << 20, 64, 256


class Embedder:
    def __init__(self, folder: Path, threads: int) -> None:
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(MOST_TOKENS)
        options = mortise.SessionOptions()
        options.intra_op_num_threads = threads
        # A model that Mortise's own kernels cannot run then fails here, and is not merely slower.
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        self.session = mortise.InferenceSession(
            folder / "model.onnx", options, ["SimdExecutionProvider"]
        )
        self.session.warm_up()

    def __call__(self, texts: list[str]) -> np.ndarray:
        """For each text, the mean of its tokens' vectors, scaled to length 1."""
        encoded = self.tokenizer.encode_batch(texts)
        fields = {
            "input_ids": "ids",
            "attention_mask": "attention_mask",
            "token_type_ids": "type_ids",
        }
        arrays = {
            name: np.array([getattr(text, field) for text in encoded], np.int64)
            for name, field in fields.items()
        }
        feeds = {argument.name: arrays[argument.name] for argument in self.session.get_inputs()}
        sums = (self.session.run(None, feeds)[0] * arrays["attention_mask"][..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-12)


def read_texts(request: dict) -> list[str]:
    size = int(request.get("CONTENT_LENGTH") or 0)
    if not 0 <= size <= MOST_BYTES:
        raise ValueError(f"a request may have at most {MOST_BYTES} bytes")
    texts = json.loads(request["wsgi.input"].read(size))
    is_list = isinstance(texts, list) and all(isinstance(text, str) for text in texts)
    if not is_list or not 0 < len(texts) <= MOST_TEXTS:
        raise ValueError(f"send a JSON list of 1 to {MOST_TEXTS} strings")
    for text in texts:
        text.encode()  # JSON can spell half of a surrogate pair, which is no text.
    return texts


def create():
    """The server accepts requests only once this returns, so any answer means that it is ready."""
    embed = Embedder(Path(os.environ["MODEL_DIR"]), int(os.environ.get("THREADS", "1")))

    def answer(request: dict) -> tuple[str, object]:
        match request["REQUEST_METHOD"], request["PATH_INFO"]:
            case "GET", "/ready":
                return "200 OK", embed.session.get_compile_counts()
            case "POST", "/embed":
                try:
                    texts = read_texts(request)
                except (ValueError, RecursionError) as error:
                    return "400 Bad Request", {"error": str(error)}
                return "200 OK", embed(texts).tolist()
        return "404 Not Found", {"error": "there are GET /ready and POST /embed"}

    def application(request, start_response):
        status, content = answer(request)
        start_response(status, [("Content-Type", "application/json")])
        return [json.dumps(content).encode()]

    return application
