"""Answers a question with SmolLM2, token by token, with a cache that is updated in place.

Run it from the repository's root:

    python -m examples.generate_text "What is a mortise?"
"""

import argparse
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

import mortise

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD_SIZE = 64
END_OF_TURN = "<|im_end|>"


def greedy_tokens(
    session: Any, prompt: Sequence[int], room: int, head_size: int, device: str = "cpu"
) -> Iterator[int]:
    """The likeliest next token, again and again, until a cache of `room` tokens is full."""
    binding = session.io_binding()
    binding.bind_output("logits")
    for past in session.get_inputs():
        if past.name.startswith("past_key_values."):
            shape = [1, past.shape[1], room, head_size]
            cache = mortise.OrtValue.ortvalue_from_shape_and_type(shape, np.float32, device)
            binding.bind_ortvalue_input(past.name, cache)
            binding.bind_ortvalue_output(past.name.replace("past_key_values", "present"), cache)
    new = list(prompt)
    for length in range(len(prompt), room + 1):
        binding.bind_cpu_input("input_ids", np.array([new], np.int64))
        # The mask's length tells the model how much of the cache is in use.
        binding.bind_cpu_input("attention_mask", np.ones((1, length), np.int64))
        session.run_with_iobinding(binding)
        new = [int(binding.get_outputs()[0].numpy()[0, -1].argmax())]
        yield new[0]


def main(arguments: Sequence[str] | None = None) -> None:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    from models.catalog import fetch

    parser = argparse.ArgumentParser(description="Answer a question with SmolLM2.")
    parser.add_argument("question")
    parser.add_argument("--model", choices=["smollm2", "smollm2-int4"], default="smollm2")
    parser.add_argument("--device", choices=["cpu", "opencl"], default="cpu")
    parser.add_argument("--tokens", type=int, default=200, help="the longest answer")
    given = parser.parse_args(arguments)

    provider = {"cpu": "SimdExecutionProvider", "opencl": "OpenCLExecutionProvider"}[given.device]
    session = mortise.InferenceSession(fetch(given.model), providers=[provider])
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    chat = f"<|im_start|>user\n{given.question}{END_OF_TURN}\n<|im_start|>assistant\n"
    prompt, end = tokenizer.encode(chat).ids, tokenizer.token_to_id(END_OF_TURN)
    answer = greedy_tokens(session, prompt, len(prompt) + given.tokens - 1, HEAD_SIZE, given.device)
    text = DecodeStream(skip_special_tokens=True)  # One character can take several tokens.
    for token in takewhile(lambda token: token != end, answer):
        print(text.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
