"""The ways in which users call a model. Each gives a function that times the call once more."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import StaticCache

import qops
from qops.bench import answers, llama, timing
from qops.generation.cache import cache_keyword

_STEPS = 32  # that a user's own loop queues before it waits


class Case(NamedTuple):
    batch: int
    tokens: int  # of each sequence: one for a decode step

    def __str__(self) -> str:
        return f"decode-{self.batch}" if self.tokens == 1 else f"prefill-{self.tokens}"


class Sample(NamedTuple):
    ms: float
    logits: Tensor
    expect: Callable[[Any], Tensor]  # gives another model's logits in their place


Timer = Callable[[], Sample]


def _answering(model: Any, case: Case, ours: bool = False, **options: Any) -> Timer:
    prompt = torch.randint(model.config.vocab_size, (case.batch, llama.PROMPT), device=model.device)
    generate = functools.partial(qops.generate, model) if ours else model.generate

    def timer() -> Sample:
        answer = answers.answer(generate, prompt, llama.ANSWER, **options)
        return Sample(
            answer.step_ms, answer.logits, lambda other: answers.last_logits(other, answer.sequences)
        )

    return timer


def _stepping(model: Any, case: Case, mode: str | None = None, captured: bool = False) -> Timer:
    """A step adds the last token to a static cache, which is then wound back."""
    config, device = model.config, model.device
    ids = torch.randint(config.vocab_size, (case.batch, 1), device=device)
    cache: Any = StaticCache(config, max_cache_len=llama.CONTEXT)
    cache.early_initialization(case.batch, config.num_key_value_heads, config.head_dim, model.dtype, device)
    for layer in cache.layers:
        layer.keys.normal_()
        layer.values.normal_()
        layer.cumulative_length.fill_(llama.CONTEXT - 1)
    lengths, arguments = [layer.cumulative_length for layer in cache.layers], {cache_keyword(model): cache}

    def step(network: Any) -> Tensor:
        logits = network(input_ids=ids, use_cache=True, **arguments).logits[:, -1]
        torch._foreach_sub_(lengths, 1)  # the cache counts on the device, and this is one small kernel
        return logits

    compiled = functools.partial(step, torch.compile(model, mode=mode))

    def timer() -> Sample:
        logits = compiled()
        if captured:
            us, logits = timing.measure([compiled], device)
            return Sample(us / 1e3, logits.float(), step)
        logits.cpu()
        start = time.perf_counter()
        for _ in range(_STEPS):
            logits = compiled()
        logits[0, 0].item()
        return Sample((time.perf_counter() - start) * 1e3 / _STEPS, logits.float(), step)

    return timer


def prefilling(model: Any, case: Case, compiled: str | None) -> Timer:
    """A pass over a prompt. `compiled` is "model", "blocks" or None."""
    ids = torch.randint(model.config.vocab_size, (case.batch, case.tokens + 1), device=model.device)
    for block in model.model.layers if compiled == "blocks" else ():
        block.compile()
    network = torch.compile(model) if compiled == "model" else model

    def timer() -> Sample:
        us, logits = timing.wall_clock(lambda: answers.last_logits(network, ids), model.device)
        return Sample(us / 1e3, logits, lambda other: answers.last_logits(other, ids))

    return timer


class Call(NamedTuple):
    label: str
    decoding: Callable[[Any, Case], Timer]
    compiles_all: bool = True


CALLS = {
    "generate": Call("qops.generate", functools.partial(_answering, ours=True), compiles_all=False),
    "compiled": Call("captured by hand", functools.partial(_stepping, captured=True)),
    "reduce-overhead": Call("reduce-overhead", functools.partial(_stepping, mode="reduce-overhead")),
    "static": Call("static generate", functools.partial(_answering, cache_implementation="static")),
    "plain": Call("plain torch.compile", _stepping),
    "eager": Call("eager generate", _answering, compiles_all=False),
}
