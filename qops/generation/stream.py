"""Streams a language model's answer to one prompt, and times it."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import BatchEncoding, StaticCache, TextStreamer

from qops.generation.decoding import GraphDecoder, cache_keyword

# One for the prompt, then a step each to compile, to record the CUDA graph and to replay it.
_WARM_UP_TOKENS = 4


@dataclass(frozen=True)
class Timings:
    """Seconds for each phase of an answer of `tokens` tokens."""

    tokens: int
    warm_up: float
    first_token: float
    later_tokens: float

    @property
    def tokens_per_second(self) -> float | None:
        """The rate after the first token, which also pays for the prompt."""
        return (self.tokens - 1) / self.later_tokens if self.tokens > 1 else None


class _TimedStreamer(TextStreamer):
    """Notes when each token reaches the host."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.arrivals: list[float] = []

    def put(self, value: Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.arrivals.append(time.perf_counter())
        super().put(value)


def encode(tokenizer: Any, prompt: str, chat: bool = True) -> BatchEncoding:
    """The prompt as a user's turn if there is a chat template, and otherwise as text to continue."""
    if chat and tokenizer.chat_template:
        turns = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)


def room_for_answer(config: Any, inputs: BatchEncoding, wanted: int) -> int:
    """As many of the `wanted` tokens as fit behind the prompt in the context of a model with that config."""
    used = inputs["input_ids"].shape[1]
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or used + wanted
    if used == 0:
        raise ValueError("the prompt has no tokens")
    if used >= context:
        raise ValueError(f"the prompt has {used} tokens, and the model takes {context} in all")
    return min(wanted, context - used)


def stream(
    model: Any,
    tokenizer: Any,
    inputs: BatchEncoding,
    max_new_tokens: int,
    temperature: float = 0.0,
    static: bool = False,
) -> Timings:
    """Prints the answer as it comes. With a `static` cache, the decode step is compiled."""
    arguments: dict[str, Any] = {**inputs.to(model.device), "use_cache": True, "cache_implementation": None}
    arguments |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    arguments |= {"num_beams": 1, "pad_token_id": tokenizer.eos_token_id}

    start = time.perf_counter()
    streamer, decoder = _TimedStreamer(tokenizer), None
    if static:
        # Both passes share it: another length would compile again, and another address record a new graph.
        cache = StaticCache(model.config, max_cache_len=inputs["input_ids"].shape[1] + max_new_tokens)
        arguments[cache_keyword(model)] = cache
        arguments["custom_generate"] = decoder = GraphDecoder.if_possible(model, cache)
    warm_up_tokens = min(_WARM_UP_TOKENS if static else 1, max_new_tokens)
    model.generate(**arguments, min_new_tokens=warm_up_tokens, max_new_tokens=warm_up_tokens)
    if static:
        cache.reset()
    if model.device.type == "cuda":
        torch.cuda.synchronize(model.device)
    warm = time.perf_counter()

    if decoder:
        decoder.streamer = streamer  # transformers gives it the prompt, but keeps it from a custom loop
    model.generate(**arguments, max_new_tokens=max_new_tokens, streamer=streamer)
    first, last = streamer.arrivals[0], streamer.arrivals[-1]
    return Timings(len(streamer.arrivals), warm - start, first - warm, last - first)
