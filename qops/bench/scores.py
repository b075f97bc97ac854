"""How well language models predict a text, and how far they stray from a reference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

_ROWS = 64  # of logits at a time, as float32


class Scores(NamedTuple):
    """Sums over each window, in nats."""

    predictions: Tensor  # [windows]
    losses: Tensor  # [models, windows]
    divergences: Tensor  # [models, windows]: KL(first model || model)


class Estimate(NamedTuple):
    value: float
    error: float  # the standard error. NaN for a single window

    def exp(self) -> Estimate:
        return Estimate(math.exp(self.value), math.exp(self.value) * self.error)


@torch.no_grad()
def score(models: Sequence[Any], windows: Sequence[Tensor]) -> Scores:
    """Each [1, tokens] window is a sequence of its own, and all but its first token are predicted."""
    losses, divergences = torch.zeros(2, len(models), len(windows), dtype=torch.float64)
    for j, window in enumerate(tqdm(windows, "Evaluating", unit="window", delay=2, leave=False)):
        window = window.to(models[0].device)
        references: list[Tensor] = []
        for i, model in enumerate(models):
            logits = model(window, use_cache=False).logits[0, :-1].split(_ROWS)
            for part, targets in enumerate(window[0, 1:].split(_ROWS)):
                logs = logits[part].float().log_softmax(-1)
                losses[i, j] += F.nll_loss(logs, targets, reduction="sum").item()
                if i > 0:
                    divergences[i, j] += F.kl_div(
                        logs, references[part], reduction="sum", log_target=True
                    ).item()
                elif len(models) > 1:
                    references.append(logs)
    if not losses.isfinite().all():
        raise ValueError("the logits are not finite on this text: if the dtype is float16, try a wider one")
    return Scores(torch.tensor([window.numel() - 1 for window in windows]), losses, divergences)


def per_token(sums: Tensor, predictions: Tensor) -> Estimate:
    """The mean. Tokens of one window go together, so its error comes from the spread between windows."""
    count, total = len(sums), predictions.sum()
    mean = sums.sum() / total
    variance = (sums - mean * predictions).square().sum() * count / (count - 1) if count > 1 else math.nan
    return Estimate(mean.item(), math.sqrt(variance) / total.item())
