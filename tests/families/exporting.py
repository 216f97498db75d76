"""Tiny seeded decoders of each family, as onnxruntime-genai's model builder writes them."""

from unittest import mock

SMALL = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"]}
_LONG_ROPE = {
    "original_max_position_embeddings": 8,
    "rope_parameters": {
        "rope_type": "longrope",
        "type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1.0] * 8,
        "long_factor": [1.0 + n for n in range(8)],
    },
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "mrope_section": [2, 1, 1],
        "partial_rotary_factor": 0.25,
    },
}
_GEMMA4 = _WINDOWS | {"global_head_dim": 32, "hidden_size_per_layer_input": 0}
_GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

FAMILIES = {
    "ernie": ("Ernie4_5ForCausalLM", {}),
    "gemma": ("GemmaForCausalLM", {}),
    "gemma2": ("Gemma2ForCausalLM", _WINDOWS),
    "gemma3": ("Gemma3ForCausalLM", _WINDOWS),
    "gemma4": ("Gemma4UnifiedForConditionalGeneration", _GEMMA4),
    "gemma4-moe": (
        "Gemma4ForConditionalGeneration",
        _GEMMA4 | _EXPERTS | {"enable_moe_block": True, "top_k_experts": 2},
    ),
    "gpt-oss": ("GptOssForCausalLM", _WINDOWS | _LOCAL_EXPERTS),
    "granite": ("GraniteForCausalLM", {}),
    "granite-hybrid": (
        "GraniteMoeHybridForCausalLM",
        {
            "layer_types": ["attention"] * 2,
            "num_local_experts": 0,
            "shared_intermediate_size": 128,
            "position_embedding_type": "rope",
        },
    ),
    "hunyuan": ("HunYuanDenseV1ForCausalLM", {}),
    "lfm2": ("Lfm2ForCausalLM", _CONVOLUTIONS),
    "lfm2-moe": ("Lfm2MoeForCausalLM", _CONVOLUTIONS | _EXPERTS | {"num_dense_layers": 1}),
    "llama": ("LlamaForCausalLM", {}),
    "mistral": ("MistralForCausalLM", {"sliding_window": 4}),
    "nemotron": ("NemotronForCausalLM", {"head_dim": 32}),
    "olmo": ("OlmoForCausalLM", {}),
    "phi2": ("PhiForCausalLM", {"head_dim": 32, "num_attention_heads": 2}),
    "phi3": ("Phi3ForCausalLM", {"original_max_position_embeddings": 64}),
    "phi3-long": ("Phi3ForCausalLM", _LONG_ROPE),
    "qwen2": ("Qwen2ForCausalLM", {}),
    "qwen3": ("Qwen3ForCausalLM", {}),
    "qwen3.5": ("Qwen3_5ForConditionalGeneration", _DELTA_NET),
    "qwen3.5-moe": (
        "Qwen3_5MoeForConditionalGeneration",
        _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 64},
    ),
    "smollm3": ("SmolLM3ForCausalLM", {}),
}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}


def export(family, precision, folder):
    """The folder that holds `model.onnx` and `genai_config.json`."""
    from onnxruntime_genai.models import builder
    from transformers import PreTrainedConfig

    source, target = folder / family, folder / f"{family}-{precision}"
    if not source.exists():
        _save_checkpoint(family, source)
    given = None, str(source), str(target), precision, "cpu", str(folder / "cache")
    # The builder asks Gemma 4's config for settings that differ between its layers.
    with mock.patch.object(PreTrainedConfig, "allow_global_per_layer_attribute_access", True):
        options = builder.parse_extra_options(*given, ["hf_token=false"])
        _as_in_older_transformers(family, options["hf_details"]["hf_config"])
        builder.create_model(*given, **options)
    return target


def _as_in_older_transformers(family, config):
    """The builder reads some of Gemma's settings where transformers no longer keeps them."""
    if family == "gemma3":
        config.rope_parameters = config.rope_parameters["full_attention"]
        config.rope_local_base_freq = 10000.0
    elif family.startswith("gemma4"):
        for name in ("global_head_dim", "num_global_key_value_heads"):
            setattr(config, name, _GEMMA4[name])


def _add_mxfp4_experts(folder):
    """The builder quantises GPT-OSS's experts only from the format of its published weights."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, depth, columns = tensors[name].shape
        grid = experts, columns, depth // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 123, grid, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _save_checkpoint(family, folder):
    import copy

    import tokenizers
    import torch
    import transformers

    architecture, settings = FAMILIES[family]
    kind, settings = getattr(transformers, architecture), copy.deepcopy(SMALL | settings)
    if architecture.endswith("ForConditionalGeneration"):
        vision = {"vision_config": dict(_VISION)} if family.startswith("qwen") else {}
        settings = {"text_config": settings, **vision}
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings))
    for weight in model.parameters():
        if weight.ndim == 1:  # Biases and norms start as zeros or ones, which would hide mistakes.
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    if family == "gpt-oss":
        _add_mxfp4_experts(folder)
    words = {f"w{number}": number for number in range(SMALL["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w2")
    fast.save_pretrained(folder)
