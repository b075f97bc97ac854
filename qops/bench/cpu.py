"""Times a language model on the CPU, in float and quantized. Contenders take turns, to share any noise."""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

import qops
from qops.backends import cpu_kernel
from qops.generation.decoding import cache_keyword

STEPS = 8  # of decoding, in a round


@dataclass
class Contender:
    name: str
    model: Any
    path: str
    prefills_ms: list[float] = field(default_factory=list)
    steps_ms: list[float] = field(default_factory=list)
    logits: Tensor = field(init=False)  # of the last round

    @torch.no_grad()
    def run_round(self, ids: Tensor) -> Tensor:
        """Reads a prompt and then the last `STEPS` tokens one by one, as `generate` would."""
        cache = {cache_keyword(self.model): DynamicCache(config=self.model.config)}
        logits: list[Tensor] = []
        with cpu_kernel.forced(self.path):
            for tokens in ids.split([ids.shape[1] - STEPS] + [1] * STEPS, dim=1):
                start = time.perf_counter()
                output = self.model(input_ids=tokens, use_cache=True, logits_to_keep=1, **cache)
                (self.steps_ms if logits else self.prefills_ms).append((time.perf_counter() - start) * 1e3)
                logits.append(output.logits)
        return torch.cat(logits, dim=1).float()


def quantized(model: Any, config: Any) -> Any:
    """A quantized copy, which shares with `model` the weights that stay in float."""
    twin = _sharing_weights(model)
    qops.quantize_(twin, config)
    return twin


def race(contenders: Sequence[Contender], ids: Tensor, rounds: int) -> None:
    for _ in range(rounds):
        for contender in contenders:
            contender.logits = contender.run_round(ids)


def error_of(contender: Contender, ids: Tensor) -> float:
    """The worst timed logits against those of the dequantized model, as a share of their norm."""
    dense = _sharing_weights(contender.model)
    for module in dense.modules():
        if isinstance(weight := getattr(module, "weight", None), qops.MarlinQTensor):
            module.weight = nn.Parameter(weight.dequantize())
    expected = Contender("dense", dense, contender.path).run_round(ids)
    return ((contender.logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def tolerance(dtype: torch.dtype) -> float:
    """The largest `error_of` that rounding explains. The order of summation sets float32's."""
    return max(32 * torch.finfo(dtype).eps, 2**-13)


def _sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(w): nn.Parameter(w.detach(), False) for w in model.parameters()})
