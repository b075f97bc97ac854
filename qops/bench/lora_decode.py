"""What an `AdapterPool` adds to one decode step of a quantized Llama with random weights."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import qops
from qops.bench import llama, timing
from qops.bench.llama import CONTEXT
from qops.bench.shapes import Architecture
from qops.generation.decoding import cache_keyword


class Outcome(NamedTuple):
    bare_us: float  # before the pool is made
    idle_us: float  # outside `use`
    mixed_us: float  # with another adapter for each sequence
    pool: str


class _Cache:
    """One block's static cache, full but for its last place. It never advances, so a step can repeat."""

    def __init__(self, config: Any, batch: int, like: Tensor) -> None:
        shape = batch, config.num_key_value_heads, CONTEXT, config.head_dim
        self.keys, self.values = like.new_empty(shape).normal_(), like.new_empty(shape).normal_()
        self.last = torch.tensor([CONTEXT - 1], device=like.device)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self.last, keys), self.values.index_copy_(2, self.last, values)


def build(sizes: Architecture, device: torch.device, dtype: torch.dtype) -> Any:
    model = llama.one_block(sizes, device, dtype)
    qops.quantize_(model, qops.marlin_int4(search=False))
    llama.repeat_block(model, sizes.num_hidden_layers)
    return model


@torch.no_grad()
def measure(model: Any, batch: int, rank: int, dora: bool, compiled: bool) -> Outcome:
    """Raises unless each timed step gives the logits of an eager one."""
    body, device = model.model, model.device
    ids = torch.randint(model.config.vocab_size, (batch, 1), device=device)
    position = torch.full((1, 1), CONTEXT - 1, device=device)
    caches = [_Cache(model.config, batch, body.norm.weight) for _ in body.layers]
    keyword = cache_keyword(model)

    def block(layer: nn.Module, h: Tensor, rotation: tuple[Tensor, Tensor], cache: _Cache) -> Tensor:
        return layer(h, position_embeddings=rotation, **{keyword: cache})

    def step(run: Callable[..., Tensor]) -> Tensor:
        h = body.embed_tokens(ids)
        rotation = body.rotary_emb(h, position)
        for layer, cache in zip(body.layers, caches, strict=True):
            h = run(layer, h, rotation, cache)
        return model.lm_head(body.norm(h))

    fast = torch.compile(block, fullgraph=True, dynamic=False) if compiled else block

    def timed() -> tuple[float, Tensor, Tensor]:
        us, logits = timing.measure([lambda: step(fast)], device)
        return us, logits.float(), step(block).float()

    bare = timed()
    pool = qops.lora.AdapterPool(model, slots=batch, max_rank=rank, dora=dora)
    _fill(pool, model, batch, rank)
    idle = timed()
    with pool.use(pool.names):
        mixed = timed()

    effect = (mixed[2] - bare[2]).norm(dim=-1)
    for logits, expected in (bare[1:], (idle[1], bare[2]), mixed[1:]):
        if not (share := ((logits - expected).norm(dim=-1) / effect).max().item()) < 0.25:
            raise RuntimeError(f"wrong results: a timed step is off by {share:.2g} of an adapter's effect")
    return Outcome(bare[0], idle[0], mixed[0], repr(pool))


def _fill(pool: qops.lora.AdapterPool, model: Any, count: int, rank: int) -> None:
    """Adapters on every projection. They share one file, and differ in their scale."""
    tensors = {}
    for name, module in model.model.layers.named_modules(prefix="base_model.model.model.layers"):
        if isinstance(module, nn.Linear):
            like, (n, k) = model.model.norm.weight, module.weight.shape
            tensors[f"{name}.lora_A.weight"] = like.new_empty(rank, k).normal_(std=rank**-0.5)
            tensors[f"{name}.lora_B.weight"] = like.new_empty(n, rank).normal_(std=0.005)
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, Path(folder, "adapter_model.safetensors"))
        for i in range(count):
            alpha = (-1) ** i * rank * (1 + i / count)
            Path(folder, "adapter_config.json").write_text(json.dumps({"lora_alpha": alpha}))
            pool.load(str(i), folder)
