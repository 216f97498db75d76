"""A transformer whose feed-forward layers are mixtures of experts, in the manner of Mixtral."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from models.inputs import VOCABULARY
from models.recipes import export

_LAYERS, _WIDTH, _HEADS = 2, 384, 6
_EXPERTS, _CHOSEN, _EXPERT_WIDTH = 8, 2, 768


class _Expert(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(_WIDTH, _EXPERT_WIDTH, bias=False)
        self.up = nn.Linear(_WIDTH, _EXPERT_WIDTH, bias=False)
        self.down = nn.Linear(_EXPERT_WIDTH, _WIDTH, bias=False)

    def forward(self, x: Any) -> Any:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class _Mixture(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(_WIDTH, _EXPERTS, bias=False)
        self.experts = nn.ModuleList(_Expert() for _ in range(_EXPERTS))

    def forward(self, x: Any) -> Any:
        tokens = x.flatten(0, 1)
        shares, choices = self.router(tokens).softmax(-1).topk(_CHOSEN)
        shares = shares / shares.sum(-1, keepdim=True)
        total = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(choices == number)
            total = total.index_add(0, rows, expert(tokens[rows]) * shares[rows, ranks, None])
        return total.reshape(x.shape)


class _Layer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mixture_norm = nn.RMSNorm(_WIDTH), nn.RMSNorm(_WIDTH)
        self.projections = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in "qkv")
        self.output = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.mixture = _Mixture()

    def forward(self, x: Any) -> Any:
        normed = self.attention_norm(x)
        q, k, v = (p(normed).unflatten(2, (_HEADS, -1)).transpose(1, 2) for p in self.projections)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.mixture(self.mixture_norm(x))


class _Transformer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        layers = (_Layer() for _ in range(_LAYERS))
        self.layers = nn.Sequential(nn.Embedding(VOCABULARY, _WIDTH), *layers, nn.RMSNorm(_WIDTH))

    def forward(self, tokens: Any) -> Any:
        return self.layers(tokens)


def transformer(target: Path) -> None:
    torch.manual_seed(0)
    model = _Transformer()
    # With torch's smaller defaults, the experts would add little to the embeddings.
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    inputs = {"tokens": torch.randint(VOCABULARY, (2, 16), dtype=torch.int32)}
    export(model, inputs, {0: "batch", 1: "length"}, target, output="last_hidden_state")
