"""The linear layers of real models."""

from __future__ import annotations

import re
from typing import NamedTuple


class Shape(NamedTuple):
    k: int
    n: int

    def __str__(self) -> str:
        return f"{self.k}x{self.n}"


class Architecture(NamedTuple):
    """A decoder's sizes, under the names of transformers' configs."""

    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    num_hidden_layers: int
    vocab_size: int
    model_type: str = "llama"  # whose code runs them
    num_experts: int = 0  # if there are any, `intermediate_size` is the width of one
    num_experts_per_tok: int = 0

    @property
    def layers(self) -> list[Shape]:
        """One block as servers run it: q, k and v are one layer, and so are gate and up."""
        hidden, intermediate, heads, kv_heads, head_dim = self[:5]
        return [
            Shape(hidden, (heads + 2 * kv_heads) * head_dim),
            Shape(heads * head_dim, hidden),
            Shape(hidden, 2 * intermediate),
            Shape(intermediate, hidden),
        ]


MODELS = {
    "llama-3-8b": Architecture(4096, 14336, 32, 8, 128, 32, 128256),
    "llama-3-70b": Architecture(8192, 28672, 64, 8, 128, 80, 128256),
    "qwen2.5-7b": Architecture(3584, 18944, 28, 4, 128, 28, 152064),
    "qwen3-8b": Architecture(4096, 12288, 32, 8, 128, 36, 151936, "qwen3"),
    "qwen3-32b": Architecture(5120, 25600, 64, 8, 128, 64, 151936, "qwen3"),
    "qwen3-30b-a3b": Architecture(2048, 768, 32, 4, 128, 48, 151936, "qwen3_moe", 128, 8),
    "gemma-2-9b": Architecture(3584, 14336, 16, 8, 256, 42, 256000),
    "phi-3-mini": Architecture(3072, 8192, 32, 32, 96, 32, 32064),
    "smollm2-135m": Architecture(576, 1536, 9, 3, 64, 30, 49152),
}


def model_named(name: str, blocks: int | None = None) -> Architecture:
    """A model in `MODELS`, with that many blocks or else its own number."""
    if (sizes := MODELS.get(name.lower())) is None:
        raise ValueError(f"unknown model {name!r}: expected one of {', '.join(MODELS)}")
    return sizes._replace(num_hidden_layers=blocks or sizes.num_hidden_layers)


def shapes_named(name: str) -> list[Shape]:
    """The layers of a model in `MODELS`, or the one layer "KxN"."""
    if name.lower() in MODELS:
        return model_named(name).layers
    if sizes := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", name.lower()):
        return [Shape(int(sizes[1]), int(sizes[2]))]
    raise ValueError(
        f"unknown shape {name!r}: expected KxN (inputs by outputs) or one of {', '.join(MODELS)}"
    )
