"""Runs a prompt and a few tokens through an exported decoder, on onnxruntime and on our kernels."""

import json

import numpy as np
import onnxruntime

import mortise

STEPS = [5, 9, 33, 7, 21, 60], [11], [40], [3], [77, 8], [19]
"""They pass the sliding windows' size, and the length at which long RoPE changes its tables."""


def logits_of(session, decoder):
    """`decoder` is that part of `genai_config.json`."""
    lengths = {"batch_size": 1, "past_sequence_length": 0, "kv_cache_dim": decoder["head_size"]}
    lengths["past_sliding_length"] = decoder.get("sliding_window", {}).get("window_size", 0) + 1
    names, results, logits, seen = [x.name for x in session.get_outputs()], {}, [], 0
    for tokens in STEPS:
        positions = np.arange(seen, seen := seen + len(tokens))
        feeds = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, seen), np.int64)}
        for x in session.get_inputs():
            if x.name == "position_ids":
                feeds[x.name] = np.tile(positions, (3, 1, 1)[-len(x.shape) :])
            elif x.name not in feeds:
                first = np.zeros([lengths.get(n, n) for n in x.shape], np.float32)
                present = x.name.replace("past_key_values", "past").replace("past", "present")
                feeds[x.name] = results[present] if results else first
        results = dict(zip(names, session.run(None, feeds), strict=True))
        logits.append(results["logits"][0])
    return np.concatenate(logits)


def error_of(folder, provider):
    """The largest difference from onnxruntime's logits, relative to the largest of those."""
    decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    options, path = mortise.SessionOptions(), str(folder / "model.onnx")
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    found = logits_of(mortise.InferenceSession(path, options, [provider]), decoder)
    wanted = logits_of(onnxruntime.InferenceSession(path), decoder)
    return abs(found - wanted).max() / abs(wanted).max()
