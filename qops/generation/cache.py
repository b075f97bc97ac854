"""The keys and values of a decode step, and the attention function through which transformers reads them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, Cache
from transformers.cache_utils import LinearAttentionLayer

from qops.generation.recurrent import Recurrent
from qops.ops.attention import attend, hidden_slots

ATTENTION = "qops"  # no mask function has this name, so transformers builds no masks


class Declined(Exception):
    """The reason why a call is left to `model.generate`."""


def cache_keyword(model: Any) -> str:
    """The argument by which a model takes its cache. The name depends on the release of transformers."""
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"


class Ring:
    """One layer's cache, in which position p lies at p % capacity. A sliding window is a small one."""

    keys: Tensor  # [rows, key heads, capacity, dim], once the layer has shown its sizes
    values: Tensor
    is_sliding = False  # transformers asks, for the masks that it then leaves out

    def __init__(self, spans: Tensor, capacity: int, caps_scores: bool) -> None:
        self.spans, self.capacity, self.caps_scores, self.is_used = spans, capacity, caps_scores, False

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[_Unwritten, _Unwritten]:
        """What a layer calls before its attention function, whose kernel does the write."""
        if not self.is_used:
            self.keys, self.values = (t.new_zeros(*t.shape[:2], self.capacity, t.shape[3]) for t in (k, v))
            for t in self.keys, self.values:
                torch._dynamo.maybe_mark_dynamic(t, [0, 2])  # so that one compilation serves all sizes
            self.is_used = True
        return _Unwritten(self, k), _Unwritten(self, v)

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self.spans[0, 1]

    def fill(self, keys: Tensor, values: Tensor, end: int) -> None:
        """Replaces all with these, whose positions lead up to `end`. They may have fewer rows."""
        count = min(keys.shape[2], self.capacity)
        slots = self._slots(end - count, end)
        for ring, given in (self.keys, keys), (self.values, values):
            ring.zero_()[: len(given)].index_copy_(2, slots, given[:, :, -count:])

    def read(self, rows: int, start: int, end: int) -> tuple[Tensor, Tensor]:
        """Positions that have left the ring come back as others."""
        slots = self._slots(start, end)
        return self.keys[:rows].index_select(2, slots), self.values[:rows].index_select(2, slots)

    def _slots(self, start: int, end: int) -> Tensor:
        return torch.arange(start, end, device=self.spans.device) % self.capacity


class _Unwritten:
    """Stands for all keys or values. A model that needs them itself fails on it, and cannot go wrong."""

    def __init__(self, ring: Ring, new: Tensor) -> None:
        self.ring, self.new = ring, new


class _Expanded(NamedTuple):
    """The keys or values of a whole ring, and which of them each row sees."""

    whole: Tensor
    seen: Tensor  # [rows, positions]


def expand(stock: Callable, *latents: _Unwritten) -> tuple[_Expanded, ...]:
    """Wraps DeepSeek's `expand_kv`. Its cache holds latents, from which each step makes all keys."""
    ring = latents[0].ring
    first, last = ring.spans.long().unbind(1)
    rows, _, capacity, _ = ring.keys.shape  # which a compiler keeps symbolic
    new = torch.arange(rows, device=last.device), slice(None), last % capacity
    ring.keys[new], ring.values[new] = (latent.new[:, :, 0] for latent in latents)
    asks_freely = last.is_cpu and not torch.compiler.is_compiling()
    filled = min(int(last.max()) + 1, capacity) if asks_freely else capacity
    seen = ~hidden_slots(first, last, filled, capacity)
    return tuple(_Expanded(t, seen) for t in stock(ring.keys[:, :, :filled], ring.values[:, :, :filled]))


class Rings(Cache):
    """A ring, or a recurrent state, for each of the `layers` that transformers' cache has for the model.

    `chunked` says which of them see only the chunk that the new token is in, a window that moves in jumps.
    """

    def __init__(
        self, spans: Tensor, capacity: int, layers: Sequence[Any], chunked: Sequence[bool], caps_scores: bool
    ) -> None:
        self.spans = spans
        self._chunks: dict[int, Tensor] = {}  # the spans for each size of chunk
        self.rings: dict[int, Ring] = {}
        self.states: dict[int, Recurrent] = {}
        for index, layer in enumerate(layers):
            if isinstance(layer, LinearAttentionLayer):
                self.states[index] = Recurrent(layer)
                continue
            window = getattr(layer, "sliding_window", None) or capacity
            own = self._chunks.setdefault(window, spans.clone()) if chunked[index] else spans
            self.rings[index] = Ring(own, min(window, capacity), caps_scores)
        parts: dict[int, Any] = self.rings | {index: state.layer for index, state in self.states.items()}
        super().__init__(layers=[parts[index] for index in range(len(layers))])

    def part(self, index: int) -> Any:
        """All that block `index` needs of the cache."""
        return self.rings[index] if index in self.rings else self.states[index].alone

    def follow_spans(self) -> None:
        """A row's chunks count from its first position."""
        first, last = self.spans.unbind(1)
        for size, spans in self._chunks.items():
            torch.stack([last - (last - first) % size, last], dim=1, out=spans)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.spans[0, 1]

    @property
    def nbytes(self) -> int:
        states = sum(state.nbytes for state in self.states.values())
        return states + sum(ring.keys.nbytes + ring.values.nbytes for ring in self.rings.values())


def _attention(
    module: Any,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Any = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Any = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if not isinstance(key, _Unwritten | _Expanded):
        raise Declined("its attention reads keys that are not in the cache")
    if attention_mask is not None or any(isinstance(other, Tensor) for other in others.values()):
        raise Declined("its attention has a mask or a bias of its own")
    if isinstance(key, _Expanded):
        if softcap or s_aux is not None:
            raise Declined("its attention has latent keys and a soft cap or sinks")
        seen = key.seen[:, None, None]
        y = F.scaled_dot_product_attention(query, key.whole, value.whole, seen, scale=scaling)
        return y.transpose(1, 2), None
    ring, scale = key.ring, query.shape[-1] ** -0.5 if scaling is None else scaling
    cap = softcap if softcap and ring.caps_scores else 0.0
    q, k, v = (t.to(ring.keys.dtype) for t in (query, key.new, value.new))
    return attend(q, k, v, ring.keys, ring.values, ring.spans, scale, cap, s_aux), None


AttentionInterface.register(ATTENTION, _attention)
