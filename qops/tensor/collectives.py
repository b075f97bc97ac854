"""The two collectives by which DTensor hands out a weight: scatter for shards, and broadcast for replicas.

Shards of one shape need not be packed alike, since a cut through a group or through an act-order weight adds
an `order` and more groups. A receiver thus cannot know what to allocate, and a weight travels as it would be
saved, behind its length.
"""

from __future__ import annotations

import io
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from qops.tensor.core import HANDLERS, MarlinQTensor


def _encode(w: Tensor) -> Tensor:
    file = io.BytesIO()
    torch.save(w.detach().clone(), file)  # a view of some experts would bring the whole stack along
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8).to(w.device)


def _receive(w: Tensor, message: Tensor) -> None:
    sent = torch.load(io.BytesIO(message.cpu().numpy().tobytes()), w.device, weights_only=True)
    is_blank = isinstance(w, MarlinQTensor) and w.is_blank
    if is_blank and (sent.shape, sent.dtype) == (w.shape, w.dtype):
        w.data = sent
    else:
        w.copy_(sent)


def _lengths(messages: list[Tensor], count: int, device: torch.device, group: Any, root: int) -> list[int]:
    """The length of each of the root's `count` messages."""
    lengths = torch.tensor([len(message) for message in messages] or [0] * count, device=device)
    dist.broadcast(lengths, group=group, group_src=root)
    return lengths.tolist()


def _scatter_(outputs: list[Tensor], inputs: list[list[Tensor]], boxed: Any, root: int, *_: Any) -> tuple:
    (w,), group = outputs, dist.ProcessGroup.unbox(boxed)
    messages = [_encode(shard) for shards in inputs for shard in shards]
    lengths = _lengths(messages, group.size(), w.device, group, root)
    padded = [F.pad(message, (0, max(lengths) - len(message))) for message in messages]
    mine = torch.empty(max(lengths), dtype=torch.uint8, device=w.device)
    work: Any = dist.scatter(mine, padded, group=group, group_src=root, async_op=True)
    work.wait()
    _receive(w, mine[: lengths[group.rank()]])
    return outputs, work.boxed()


def _broadcast_(tensors: list[Tensor], boxed: Any, root: int, *_: Any) -> tuple:
    (w,), group = tensors, dist.ProcessGroup.unbox(boxed)
    messages = [_encode(w)] if group.rank() == root else []
    (length,) = _lengths(messages, 1, w.device, group, root)
    message = messages[0] if messages else torch.empty(length, dtype=torch.uint8, device=w.device)
    work: Any = dist.broadcast(message, group=group, group_src=root, async_op=True)
    work.wait()
    if not messages:
        _receive(w, message)
    return tensors, work.boxed()


if dist.is_available():
    HANDLERS |= {torch.ops.c10d.scatter_.default: _scatter_, torch.ops.c10d.broadcast_.default: _broadcast_}
