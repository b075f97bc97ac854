"""A decoding loop for transformers' `generate` that keeps the GPU busy.

transformers' own loop prepares each step in Python and waits for each token, and meanwhile the GPU idles.
Here a step is one replay of a CUDA graph, launched before the host has seen the token that it reads.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import StaticLayer


def cache_keyword(model: Any) -> str:
    """The argument by which a model takes its cache. The name depends on the release of transformers."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class GraphDecoder:
    """A `custom_generate` for one sequence. The cache must be empty, with room for the prompt and answer."""

    def __init__(self, model: Any, cache: Any) -> None:
        self.model, self.arguments = model, {cache_keyword(model): cache, "use_cache": True}
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            self.arguments["logits_to_keep"] = 1
        self.token = torch.zeros(1, 1, dtype=torch.long, device=model.device)  # what a step reads
        self.step: Callable[[], Tensor] = lambda: self._logits(self.token)
        self.streamer: Any = None

    @classmethod
    @torch.no_grad()
    def if_possible(cls, model: Any, cache: Any) -> GraphDecoder | None:
        """Compiles the step. A graph cannot replay one that depends on the host, as a sliding window does."""
        if any(type(layer) is not StaticLayer for layer in cache.layers):
            return None
        decoder, on_gpu = cls(model, cache), model.device.type == "cuda"
        decoder.step()  # allocates the cache
        waits = on_gpu and _waits_for_gpu(decoder.step)
        cache.reset()
        if waits:
            return None
        decoder.step = torch.compile(decoder.step)
        decoder.step()
        if on_gpu:
            decoder.step = _captured(decoder.step)
        cache.reset()
        return decoder

    def _logits(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, **self.arguments).logits[:, -1].float()

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **_: Any,
    ) -> Tensor:
        chosen = torch.get_device_module(model.device).Event()
        logits, finished = self._logits(input_ids), False
        while not finished:
            scores = logits_processor(input_ids, logits)
            if generation_config.do_sample:
                self.token.copy_(scores.softmax(-1).multinomial(1))
            else:
                self.token.copy_(scores.argmax(-1, keepdim=True))
            input_ids = torch.cat([input_ids, self.token], dim=1)
            news = torch.cat([self.token[0], stopping_criteria(input_ids, scores)]).to(
                "cpu", non_blocking=True
            )
            chosen.record()
            logits = self.step()
            chosen.synchronize()
            finished = bool(news[1])
            if self.streamer:
                self.streamer.put(news[:1])
        if self.streamer:
            self.streamer.end()
        return input_ids


def _waits_for_gpu(step: Callable[[], Tensor]) -> bool:
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(previous)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def _captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay
