"""Which slot serves each sequence. The answer lives in device buffers that never move."""

from __future__ import annotations

import sys
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

NO_SLOT = -1
MAX_BATCH = 8191


def buffer(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros that can be written in any mode, and that compiled CUDA graphs read in place."""
    with torch.inference_mode(False):
        t = torch.zeros(shape, dtype=dtype, device=device)
    torch._dynamo.mark_static(
        t
    )  # or a batch that happens to have one of its sizes would be tied to that size
    torch._dynamo.mark_static_address(t, guard=False)
    return t


class Routes:
    def __init__(self, devices: Iterable[torch.device]) -> None:
        # A slot for each sequence, NO_SLOT for the rest, and last the number of sequences.
        self.tables = {device: buffer(MAX_BATCH + 1, dtype=torch.int32, device=device) for device in devices}
        self.set(None)

    def set(self, slots: list[int] | None, copies: int = 1) -> None:
        """Gives each slot to `copies` sequences in a row. None lets any batch through, with no adapter."""
        entries = [NO_SLOT] if slots is None else [slot for slot in slots for _ in range(copies)]
        if not 0 < len(entries) <= MAX_BATCH:
            raise ValueError(f"a batch has 1 to {MAX_BATCH} sequences, got {len(entries)}")
        host = torch.full((MAX_BATCH + 1,), NO_SLOT, dtype=torch.int32, device="cpu")
        host[: len(entries)], host[-1] = torch.tensor(entries, device="cpu"), len(entries)
        for table in self.tables.values():
            table.copy_(host, non_blocking=True)
        self.slots, self.copies, self.idle = slots, copies, max(entries) == NO_SLOT
        # Compiled code is guarded on how these compare with its batch, and not on their values.
        self.count = DynamicInt(len(entries))
        self.most = DynamicInt(sys.maxsize // 2 if slots is None else len(entries))

    def check(self, y: Tensor, layer: str) -> None:
        """Refuses a layer's output unless it is [sequences, ..., N], or that with its tokens flattened."""
        rows = y.shape[0] if y.ndim > 1 else 1
        if rows % self.count != 0 or (y.ndim > 2 and rows > self.most):
            raise ValueError(
                f"use() needs one entry for each sequence, but has {int(self.count)} "
                f"where {layer} got a batch of {rows}"
            )

    def of(self, y: Tensor) -> Tensor:
        """A slot for each index of the first dimension of a layer's output."""
        table = self.tables[y.device]
        if y.ndim == 1:
            return table[0]
        rows = y.shape[0]
        if y.ndim > 2 and rows <= MAX_BATCH:
            return table[:rows]  # the usual case, which takes no kernel
        return table[torch.arange(rows, device=y.device) * table[-1:] // rows]
