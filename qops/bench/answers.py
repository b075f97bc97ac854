"""Times an answer of a language model token by token, and checks its logits."""

from __future__ import annotations

import copy
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Answer(NamedTuple):
    prompt_ms: float  # up to the first token
    steps_ms: list[float]  # from each token to the next
    sequences: Tensor
    logits: Tensor  # from which the last token was chosen

    @property
    def step_ms(self) -> float:
        return statistics.fmean(self.steps_ms)


class _Clock:
    """A streamer. It is given the prompt, and then each token as it reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def answer(generate: Callable[..., Any], prompt: Tensor, tokens: int, **options: Any) -> Answer:
    """`generate` takes the arguments of `model.generate`. The answer is greedy, and has no early end."""
    clock = _Clock()
    options |= {
        "do_sample": False,
        "eos_token_id": None,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    result = generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, streamer=clock, **options
    )
    first, *steps = ((end - start) * 1e3 for start, end in itertools.pairwise(clock.times))
    return Answer(first, steps, result.sequences, result.logits[-1])


@torch.no_grad()
def last_logits(model: Any, sequences: Tensor) -> Tensor:
    """What an `Answer` should have, from one pass over all of it."""
    return model(input_ids=sequences[:, :-1], use_cache=False, logits_to_keep=1).logits[:, -1].float()


def error_of(logits: Tensor, expected: Tensor) -> float:
    """That of the worst sequence, as a share of its logits' norm."""
    return ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def sharing_weights(model: Any) -> Any:
    """A copy whose parameters are its own, but not their memory."""
    return copy.deepcopy(model, {id(w): nn.Parameter(w.detach(), False) for w in model.parameters()})
