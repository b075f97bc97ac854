"""The model's side of one call of `generate`: the prompt, then a step for each token."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from qops.generation.cache import Declined, Rings, cache_keyword
from qops.generation.decoder import Decoder
from qops.generation.recurrent import copy_rows
from qops.generation.shelf import shelf_of, state_of
from qops.generation.step import Bucket, Step
from qops.generation.turns import Turns, Use
from qops.lora.pool import routing_of

_MIN_CAPACITY = 512
_ROOM_AT_FIRST = 256  # tokens after the prompt. Most answers end long before their limit


class Session:
    """The prompt runs on the model's own attention and `cache`, whose contents then move into a step's rings.

    If the constructor raises `Declined`, nothing has changed.
    """

    def __init__(
        self,
        model: Any,
        turns: Turns,
        prompt: dict[str, Any],
        starts: Tensor,
        length: int,
        end: int,
        compiles: bool,
    ) -> None:
        """`prompt` has the model's arguments. It fills `length` positions, and the answer up to `end`."""
        self.model, self.prompt, self.starts, self.compiles = model, prompt, starts, compiles
        self.cache, self.prompt_length, self.length = prompt[cache_keyword(model)], length, length
        self.turns, self.shelf, self.routing = turns, shelf_of(model), routing_of(model)
        layers = DynamicCache(config=model.config).layers
        with self._turn(Use.READ):
            self.decoder, self.state = Decoder(model, len(layers)), state_of(model)
            self.make_rings = _rings_for(model.config.get_text_config(decoder=True), layers)
        try:
            self.step = self._step_for(min(end, length + _ROOM_AT_FIRST))
        except Declined:
            raise
        except Exception as error:  # whatever the cause, transformers' own loop may serve
            cause = f"{type(error).__name__}: {str(error).strip().splitlines()[0] if str(error) else ''}"
            raise Declined(f"its step failed with qops's cache and attention ({cause})") from error

    @contextlib.contextmanager
    def _turn(self, use: Use) -> Iterator[None]:
        """These must not nest, since a thread that waits for its turn may hold no lock."""
        with self.turns(use), self.routing() if self.routing else contextlib.nullcontext(), self.shelf.lock:
            yield

    def _step_for(self, length: int) -> Step:
        rows = len(self.starts)
        # A pool's routing names each row, and a CPU would pay for spare ones.
        if self.starts.is_cuda and not self.routing:
            rows = 1 << (rows - 1).bit_length() if rows <= 8 else -(-rows // 8) * 8
        capacity = max(_MIN_CAPACITY, 1 << (length - 1).bit_length())
        bucket = Bucket(rows, capacity, tuple(self.prompt["position_ids"].shape[:-2]), self.compiles)
        if step := self.shelf.take(bucket, self.state):
            return step
        with self._turn(Use.CHANGE):
            compiled = self.shelf.compiled() if self.compiles else None
            return Step(self.decoder, bucket, self.make_rings, compiled, self.starts.device)

    @property
    def is_recurrent(self) -> bool:
        """Whether a step cannot be taken back."""
        return bool(self.step.cache.states)

    def read_prompt(self, keeps_cache: bool) -> Tensor:
        """The logits of the first new token."""
        with self._turn(Use.READ):
            logits = self.model(**self.prompt, return_dict=True).logits[:, -1].float()
        for index, state in self.step.cache.states.items():
            state.fill(self.cache.layers[index], len(self.starts))
        for index, ring in self.step.cache.rings.items():
            layer = self.cache.layers[index]
            ring.fill(layer.keys, layer.values, self.length)
            if not keeps_cache:
                layer.keys = layer.values = None
        self.step.seek(self.starts, self.length, self.prompt["position_ids"][..., -1:] + 1)
        return logits

    def advance(self, tokens: Tensor) -> Tensor:
        """The logits that follow `tokens`, until the next call."""
        if self.length == self.step.bucket.capacity:
            self._grow()
        self.length += 1
        with self._turn(Use.CHANGE if self.step.graph is None else Use.NONE):
            return self.step(self.decoder, tokens)

    def _grow(self) -> None:
        old, new, rows = self.step, self._step_for(self.length + 1), len(self.starts)
        for index, source in old.cache.rings.items():
            held = source.read(rows, self.length - source.capacity, self.length)
            new.cache.rings[index].fill(*held, self.length)
        for index, state in old.cache.states.items():
            new.cache.states[index].fill(state.layer, rows)
        new.seek(self.starts, self.length, old.positions[..., :rows, :])
        self.step = new
        self._shelve(old)

    def close(self, tokens_to_cache: int) -> None:
        """Adds that many of the new tokens to the prompt's cache, as transformers' loop would have."""
        start, rows = self.prompt_length, len(self.starts)
        if tokens_to_cache:
            for index, ring in self.step.cache.rings.items():
                self.cache.update(*ring.read(rows, start, start + tokens_to_cache), index)
            for index, state in self.step.cache.states.items():
                copy_rows(state.layer, self.cache.layers[index], rows)
        self._shelve(self.step)

    def _shelve(self, step: Step) -> None:
        if self.starts.is_cuda:  # the next call may be on another stream
            torch.cuda.current_stream(self.starts.device).synchronize()
        self.shelf.put(step, self.state)


def _rings_for(config: Any, layers: Sequence[Any]) -> Callable[[Tensor, int], Rings]:
    # Where transformers lets SDPA serve a model with a soft cap, it drops the cap. So does the prompt.
    caps_scores = config._attn_implementation != "sdpa"
    kinds = getattr(config, "layer_types", None) or [None] * len(layers)
    chunked = [kind == "chunked_attention" for kind in kinds]
    return functools.partial(Rings, layers=layers, chunked=chunked, caps_scores=caps_scores)
