"""The keys and values of a decode step, and the attention function through which transformers reads them."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, Cache

from qops.ops.attention import attend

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


class Rings(Cache):
    """A ring for each layer. `windows` has None for full attention."""

    def __init__(
        self, spans: Tensor, capacity: int, windows: Sequence[int | None], caps_scores: bool
    ) -> None:
        self.spans = spans
        self.rings = [Ring(spans, min(window or capacity, capacity), caps_scores) for window in windows]
        super().__init__(layers=self.rings)  # type: ignore[arg-type]

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.spans[0, 1]

    @property
    def nbytes(self) -> int:
        return sum(ring.keys.nbytes + ring.values.nbytes for ring in self.rings)


def _attention(
    module: Any,
    query: Tensor,
    key: _Unwritten,
    value: _Unwritten,
    attention_mask: Any = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Any = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if not isinstance(key, _Unwritten):
        raise Declined("its attention reads keys that are not in the cache")
    if attention_mask is not None or any(isinstance(other, Tensor) for other in others.values()):
        raise Declined("its attention has a mask or a bias of its own")
    ring, scale = key.ring, query.shape[-1] ** -0.5 if scaling is None else scaling
    cap = softcap if softcap and ring.caps_scores else 0.0
    q, k, v = (t.to(ring.keys.dtype) for t in (query, key.new, value.new))
    return attend(q, k, v, ring.keys, ring.values, ring.spans, scale, cap, s_aux), None


AttentionInterface.register(ATTENTION, _attention)
