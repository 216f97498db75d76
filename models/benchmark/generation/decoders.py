"""Two language models with 4-bit weights, for onnxruntime-genai and Mortise and for llama.cpp."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from models import catalog, recipes

_SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BILLION = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
"""The layers of Llama 3.2 1B. With SmolLM2's vocabulary they have 1.07 billion parameters."""
DECODERS: dict[str, dict[str, int]] = {"smollm2-135m": {}, "seeded-1b": _BILLION}
_Q4_0_BLOCK = 32


def fetch(name: str) -> Path:
    """A folder with the builder's export, and `model.gguf`."""
    folder = catalog.model_path(name).with_suffix("")
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            source, made = Path(work, "source"), Path(work, "made")
            shutil.copytree(recipes.checkpoint(_SMALL), source)
            if sizes := DECODERS[name]:
                _seed(source, sizes)
            # Like llama.cpp, the model then computes only the last token's logits for a prompt.
            recipes.build_decoder(source, made, "int4", "prune_lm_head=true")
            _write_gguf(made / "model.gguf", json.loads((source / "config.json").read_text()))
            made.rename(folder)
    return folder


def _seed(source: Path, sizes: dict[str, int]) -> None:
    """Other sizes and random weights, in bfloat16 as such models are published."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(source, **sizes, initializer_range=0.02)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    (source / "model.safetensors").unlink()
    model.save_pretrained(source)


def _write_gguf(path: Path, config: dict[str, Any]) -> None:
    """The same shapes in Q4_0. Its weights are random, since `llama-bench` only measures time."""
    import gguf

    width, inner, heads = (
        config[x] for x in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")

    def add_matrix(name: str, rows: int, columns: int) -> None:
        """A block is a float16 scale and 16 bytes."""
        blocks = random.integers(0, 256, (rows, columns // _Q4_0_BLOCK, 18), np.uint8)
        blocks[..., :2] = np.array([0.004], np.float16).view(np.uint8)
        kind = gguf.GGMLQuantizationType.Q4_0
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)

    add_matrix("token_embd", config["vocab_size"], width)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    shared = width // heads * config["num_key_value_heads"]
    for layer in (f"blk.{n}" for n in range(config["num_hidden_layers"])):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"{layer}.{name}.weight", np.ones(width, np.float32))
        rows = {"attn_q": width, "attn_k": shared, "attn_v": shared, "attn_output": width}
        for name, count in (rows | {"ffn_gate": inner, "ffn_up": inner}).items():
            add_matrix(f"{layer}.{name}", count, width)
        add_matrix(f"{layer}.ffn_down", width, inner)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
