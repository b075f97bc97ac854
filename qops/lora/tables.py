"""Which slot serves each sequence, on the host and in device buffers that never move."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Collection, Iterable

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

NO_SLOT = -1
MAX_BATCH = 8191
ANY_BATCH = sys.maxsize // 2
_ROW = MAX_BATCH + 1


def buffer(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros that can be written in any mode, and that compiled CUDA graphs read in place."""
    with torch.inference_mode(False):
        t = torch.zeros(shape, dtype=dtype, device=device)
    # Otherwise a batch that happens to have one of its sizes would be tied to that size.
    torch._dynamo.mark_static(t)
    torch._dynamo.mark_static_address(t, guard=False)
    return t


class Mix:
    """Gives each slot to `copies` sequences in a row. None lets any batch through, with no adapter.

    `in_towers` is the slots whose adapters reach a tower: see `qops.lora.towers`.
    """

    def __init__(self, slots: list[int] | None, in_towers: Collection[int] = (), copies: int = 1) -> None:
        entries = [NO_SLOT] if slots is None else [slot for slot in slots for _ in range(copies)]
        if not 0 < len(entries) <= MAX_BATCH:
            raise ValueError(f"a batch has 1 to {MAX_BATCH} sequences, got {len(entries)}")
        self.slots, self.in_towers, self.idle = slots, frozenset(in_towers), max(entries) == NO_SLOT
        tower_slots = {slot if slot in self.in_towers else NO_SLOT for slot in set(entries)}
        agree = len(tower_slots) == 1
        # Compiled code is guarded on how these compare with its batch, and not on their values.
        self.count = DynamicInt(len(entries))
        self.most = DynamicInt(ANY_BATCH if slots is None else len(entries))
        self.tower_count = DynamicInt(1 if agree else len(entries))
        self.tower_most = DynamicInt(ANY_BATCH if agree else len(entries))
        # A slot for each sequence, NO_SLOT for the rest, and last the number of sequences. Then the same for
        # towers, where any row gets the one slot if the sequences agree on it.
        none, count = array("i", [NO_SLOT]), array("i", [len(entries)])
        row = array("i", entries) + none * (MAX_BATCH - len(entries)) + count
        towers = array("i", tower_slots) * MAX_BATCH + count if agree else row
        self.rows = torch.frombuffer(row + towers, dtype=torch.int32)

    def repeated(self, copies: int) -> Mix:
        return self if self.slots is None else Mix(self.slots, self.in_towers, copies)

    def check(self, y: Tensor, layer: str) -> None:
        """Refuses a layer's output unless it is [sequences, ..., N], or that with its tokens flattened."""
        rows = y.shape[0] if y.ndim > 1 else 1
        if rows % self.count != 0 or (y.ndim > 2 and rows > self.most):
            raise ValueError(
                f"use() needs one entry for each sequence, but has {int(self.count)} "
                f"where {layer} got a batch of {rows}"
            )


class Table:
    """A `Mix` on each device of a model."""

    def __init__(self, devices: Iterable[torch.device], has_towers: bool, mix: Mix) -> None:
        self.size = _ROW * (1 + has_towers)
        self.buffers = {device: buffer(self.size, dtype=torch.int32, device=device) for device in devices}
        self.streams = {d: torch.cuda.current_stream(d) for d in self.buffers if d.type == "cuda"}
        self.reader: int | None = None  # the thread that may be running the model on it
        self.written: Mix | None = None
        self.write(mix)

    def write(self, mix: Mix) -> None:
        """Takes effect on the current stream, after whatever the last writer's stream still has to read."""
        self.mix = mix
        if self.streams and torch.cuda.is_current_stream_capturing():
            return  # the graph would repeat the copy
        for device, last in self.streams.items():
            if (stream := torch.cuda.current_stream(device)) != last:
                stream.wait_stream(last)
                self.streams[device] = stream
        if mix is not self.written:
            self.written = None
            for t in self.buffers.values():
                t.copy_(mix.rows[: self.size], non_blocking=True)
            self.written = mix

    def of(self, y: Tensor, in_tower: bool) -> Tensor:
        """A slot for each index of the first dimension of a layer's output."""
        table = self.buffers[y.device]
        if in_tower:
            table = table[_ROW:]
        if y.ndim == 1:
            return table[0]
        rows = y.shape[0]
        if y.ndim > 2 and rows <= MAX_BATCH:
            return table[:rows]  # the usual case, which takes no kernel
        return table[torch.arange(rows, device=y.device) * table[-1:] // rows]
