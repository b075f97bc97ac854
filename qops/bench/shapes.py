"""The linear layers of real models."""

from __future__ import annotations

import re
from typing import NamedTuple


class Shape(NamedTuple):
    k: int
    n: int

    def __str__(self) -> str:
        return f"{self.k}x{self.n}"


def _block(hidden: int, intermediate: int, heads: int, kv_heads: int, head_size: int) -> list[Shape]:
    """One decoder block as servers run it: q, k and v are one layer, and so are gate and up."""
    return [
        Shape(hidden, (heads + 2 * kv_heads) * head_size),
        Shape(heads * head_size, hidden),
        Shape(hidden, 2 * intermediate),
        Shape(intermediate, hidden),
    ]


MODELS = {
    "llama-3-8b": _block(4096, 14336, 32, 8, 128),
    "llama-3-70b": _block(8192, 28672, 64, 8, 128),
    "qwen2.5-7b": _block(3584, 18944, 28, 4, 128),
    "qwen3-32b": _block(5120, 25600, 64, 8, 128),
    "gemma-2-9b": _block(3584, 14336, 16, 8, 256),
    "phi-3-mini": _block(3072, 8192, 32, 32, 96),
    "smollm2-135m": _block(576, 1536, 9, 3, 64),
}


def shapes_named(name: str) -> list[Shape]:
    """The layers of a model in `MODELS`, or the one layer "KxN"."""
    if name.lower() in MODELS:
        return MODELS[name.lower()]
    if sizes := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", name.lower()):
        return [Shape(int(sizes[1]), int(sizes[2]))]
    raise ValueError(
        f"unknown shape {name!r}: expected KxN (inputs by outputs) or one of {', '.join(MODELS)}"
    )
