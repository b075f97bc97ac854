"""Streams a language model's answer to one prompt, and times it."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import BatchEncoding, TextStreamer

from qops.generation.loop import generate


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
    """Notes when the prompt is about to be read, and when each token reaches the host."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.arrivals: list[float] = []

    def put(self, value: Tensor) -> None:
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
    compile: bool = True,
) -> Timings:
    """Prints the answer as it comes."""
    streamer = _TimedStreamer(tokenizer)
    arguments: dict[str, Any] = {**inputs.to(model.device), "use_cache": True, "cache_implementation": None}
    arguments |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    arguments |= {"num_beams": 1, "pad_token_id": tokenizer.eos_token_id, "max_new_tokens": max_new_tokens}
    start = time.perf_counter()
    generate(model, None, arguments | {"streamer": streamer, "disable_compile": not compile})
    warm, *tokens = streamer.arrivals
    return Timings(len(tokens), warm - start, tokens[0] - warm, tokens[-1] - tokens[0])
