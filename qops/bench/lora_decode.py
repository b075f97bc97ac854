"""What an `AdapterPool` adds to one decode step of a quantized Llama with random weights."""

from __future__ import annotations

import functools
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import CompileConfig

import qops
from qops.bench import answers, llama
from qops.bench.shapes import Architecture


class Outcome(NamedTuple):
    bare_ms: float  # before the pool is made
    idle_ms: float  # outside `use`
    mixed_ms: float  # with another adapter for each sequence
    pool: str


def build(sizes: Architecture, device: torch.device, dtype: torch.dtype) -> Any:
    model = llama.one_block(sizes, device, dtype)
    qops.quantize_(model, qops.marlin_int4(search=False))
    llama.repeat_block(model, sizes.num_hidden_layers)
    return model


def measure(model: Any, batch: int, rank: int, dora: bool, compiled: bool) -> Outcome:
    """Raises unless each timed answer ends in the logits of an eager pass over it."""
    prompt = torch.randint(model.config.vocab_size, (batch, llama.PROMPT), device=model.device)
    options = {"compile_config": CompileConfig()} if compiled else {"disable_compile": True}

    def timed() -> answers.Answer:
        generate = functools.partial(qops.generate, model)
        answers.answer(generate, prompt, 2, **options)
        return answers.answer(generate, prompt, llama.ANSWER, **options)

    bare = timed()
    expected = [answers.last_logits(model, bare.sequences)]
    pool = qops.lora.AdapterPool(model, slots=batch, max_rank=rank, dora=dora)
    _fill(pool, model, batch, rank)
    idle = timed()
    expected.append(answers.last_logits(model, idle.sequences))
    with pool.use(pool.names):
        mixed = timed()
        expected.append(answers.last_logits(model, mixed.sequences))

    effect = (expected[2] - answers.last_logits(model, mixed.sequences)).norm(dim=-1)
    for answer, logits in zip((bare, idle, mixed), expected, strict=True):
        if not (share := ((answer.logits - logits).norm(dim=-1) / effect).max().item()) < 0.25:
            raise RuntimeError(f"wrong results: a timed step is off by {share:.2g} of an adapter's effect")
    return Outcome(bare.step_ms, idle.step_ms, mixed.step_ms, repr(pool))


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
