"""How well a language model predicts a text, and how far it strays from another model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

_ROWS = 256  # of logits at a time, as float32


class Quality(NamedTuple):
    predictions: int
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None  # KL(reference || model) in nats, as the mean over predictions


@torch.no_grad()
def evaluate(model: Any, windows: Sequence[Tensor], reference: Any = None) -> Quality:
    """Each [1, tokens] window is a sequence of its own, and all but its first token are predicted."""
    models = [model] if reference is None else [model, reference]
    losses, kl, count = [0.0] * len(models), 0.0, 0
    for window in tqdm(windows, "Evaluating", unit="window", delay=2, leave=False):
        window = window.to(model.device)
        logits = [each(window, use_cache=False).logits[0, :-1].split(_ROWS) for each in models]
        for targets, *parts in zip(window[0, 1:].split(_ROWS), *logits, strict=True):
            logs = [part.float().log_softmax(-1) for part in parts]
            for i, log in enumerate(logs):
                losses[i] += F.nll_loss(log, targets, reduction="sum").item()
            if reference is not None:
                kl += F.kl_div(logs[0], logs[1], reduction="sum", log_target=True).item()
            count += len(targets)
    if not math.isfinite(sum(losses)):
        raise ValueError("the logits are not finite on this text: if the dtype is float16, try a wider one")
    perplexities = [math.exp(loss / count) for loss in losses]
    if reference is None:
        return Quality(count, perplexities[0])
    return Quality(count, perplexities[0], perplexities[1], kl / count)
