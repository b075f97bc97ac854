"""`torch.ops._qops.attend`: one decode step of attention, which also writes the new token to the cache.

    q [rows, heads, 1, dim], k and v [rows, key heads, 1, dim]    the new token
    keys and values [rows, key heads, capacity, dim]              rings: position p lies at p % capacity
    spans [rows, 2], int32                                        the first position seen, and the new token's
    the result [rows, 1, heads, dim]

A row sees no more than its ring holds, so a sliding window is a ring of that size. With `softcap`, a score s
becomes softcap * tanh(s / softcap). `sinks` [heads] are scores without a value.

`qops.fuse` fills in the rest. q and k first pass an RMSNorm with `q_norm` or `k_norm` [dim] plus `offset` as
its weight, and then the rotary embedding by halves with `cos` and `sin` [rows or 1, 1, 1, dim].
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qops.ops.define import define
from qops.scheme import expect

_SCHEMA = (
    "(Tensor q, Tensor k, Tensor v, Tensor(a!) keys, Tensor(b!) values, Tensor spans, Tensor? sinks, "
    "Tensor? cos, Tensor? sin, Tensor? q_norm, Tensor? k_norm, float scale, float softcap, float epsilon, "
    "float offset) -> Tensor"
)


class _Step(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    keys: Tensor
    values: Tensor
    spans: Tensor
    sinks: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    q_norm: Tensor | None
    k_norm: Tensor | None
    scale: float
    softcap: float
    epsilon: float
    offset: float

    def prepared(self, x: Tensor, norm: Tensor | None) -> Tensor:
        h = _widened(x)
        if norm is not None:
            h = h * (h.square().mean(-1, keepdim=True) + self.epsilon).rsqrt() * (norm.to(h) + self.offset)
        if self.cos is not None and self.sin is not None:
            low, high = h.chunk(2, dim=-1)
            h = h * self.cos + torch.cat([-high, low], dim=-1) * self.sin
        return h.to(x.dtype)


def _widened(x: Tensor) -> Tensor:
    """As `scheme.sum_dtype`, but on a GPU too, where nothing rounds float32 heads to 16 bits."""
    return x.float() if x.itemsize == 2 else x.double()


def _product(a: Tensor, b: Tensor) -> Tensor:
    """PyTorch itself widens the sums of 16-bit operands."""
    return _widened(a.to(b.dtype) @ b) if b.itemsize == 2 else _widened(a) @ _widened(b)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    spans: Tensor,
    scale: float,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    return _attend_op(q, k, v, keys, values, spans, sinks, None, None, None, None, scale, softcap, 0.0, 0.0)


def hidden_slots(first: Tensor, last: Tensor, count: int, capacity: int) -> Tensor:
    """[rows, count]: which of a ring's first slots lie outside each row's span."""
    ages = (last[:, None] - torch.arange(count, device=last.device)) % capacity
    return ages > (last - first).clamp(min=0)[:, None]


def _empty_result(*operands: Any) -> Tensor:
    s = _Step(*operands)
    (rows, key_heads, capacity, dim), heads, dtypes = s.keys.shape, s.q.shape[1], (s.keys.dtype,)
    if heads % key_heads != 0:
        raise ValueError(f"{heads} query heads cannot share {key_heads} key heads evenly")
    expect("q", s.q, (rows, heads, 1, dim), dtypes)
    expect("k", s.k, (rows, key_heads, 1, dim), dtypes)
    expect("v", s.v, (rows, key_heads, 1, s.values.shape[-1]), dtypes)
    expect("values", s.values, (rows, key_heads, capacity, s.v.shape[-1]), dtypes)
    expect("spans", s.spans, (rows, 2), (torch.int32,))
    return s.q.new_empty(rows, 1, heads, s.v.shape[-1])


def _attend(*operands: Any) -> Tensor:
    """Each group's query heads are the rows of one product, so K and V are not repeated."""
    s, y = _Step(*operands), _empty_result(*operands)
    rows, key_heads, capacity, dim = s.keys.shape
    first, last = s.spans.long().unbind(1)
    new = torch.arange(rows, device=y.device), slice(None), last % capacity
    s.keys[new], s.values[new] = s.prepared(s.k, s.k_norm)[:, :, 0], s.v[:, :, 0]

    # Only on a CPU does it cost no wait to know how much is filled.
    filled = min(int(last.max()) + 1, capacity) if y.is_cpu else capacity
    hidden = hidden_slots(first, last, filled, capacity)
    q = s.prepared(s.q, s.q_norm).reshape(rows, key_heads, -1, dim)
    scores = _product(q, s.keys[:, :, :filled].mT) * s.scale
    if s.softcap:
        scores = (scores / s.softcap).tanh() * s.softcap
    scores.masked_fill_(hidden[:, None, None], -math.inf)
    if s.sinks is not None:
        scores = torch.cat([scores, s.sinks.view(key_heads, -1, 1).expand(rows, -1, -1, -1)], dim=-1)
    weights = scores.softmax(-1)[..., :filled]
    return y.copy_(_product(weights, s.values[:, :, :filled]).view(y.shape))


_attend_op = define(
    f"_qops::attend{_SCHEMA}", _attend, _empty_result, hands_back=True, strides=torch.Tag.flexible_layout
)
