"""The definition of the LoRA ops in plain PyTorch. It serves the CPU, and reads the routing on the host."""

import ctypes
from collections.abc import Iterator

import torch
from torch import Tensor

from qops.backends.invariance import matmul
from qops.routing import Routing


def _adapters(w: Tensor, routing: Routing, m: int) -> Iterator[tuple[int, Tensor]]:
    """Each slot of `w` that is in use, with its rows."""
    slots = routing.slot_of_rows(m)
    for slot in slots.unique().tolist():
        if 0 <= slot < len(w):
            yield slot, (slots == slot).nonzero()[:, 0]


def _rank(ranks: Tensor | None, slot: int, limit: int) -> int:
    return limit if ranks is None else min(max(int(ranks[slot]), 0), limit)


def shrink(v: Tensor, x: Tensor, a: Tensor, routing: Routing, ranks: Tensor | None) -> None:
    for slot, rows in _adapters(a, routing, len(x)):
        rank = _rank(ranks, slot, a.shape[1])
        v[rows, :rank] = (v[rows, :rank] + matmul(x[rows].float(), a[slot, :rank].float().T)).to(v.dtype)


def expand(
    y: Tensor, v: Tensor, b: Tensor, routing: Routing, ranks: Tensor | None, scales: Tensor | None
) -> None:
    for slot, rows in _adapters(b, routing, len(v)):
        if rank := _rank(ranks, slot, b.shape[2]):
            update = matmul(v[rows, :rank].float(), b[slot, :, :rank].float().T)
            y[rows] = (y[rows] + (update if scales is None else update * scales[slot])).to(y.dtype)


def lora(
    y: Tensor, x: Tensor, a: Tensor, b: Tensor, routing: Routing, ranks: Tensor | None, scales: Tensor | None
) -> None:
    v = x.new_zeros(len(x), a.shape[1], dtype=torch.float32)
    shrink(v, x, a, routing, ranks)
    expand(y, v, b, routing, ranks, scales)


def _rows(starts: Tensor, ends: Tensor) -> list[slice]:
    return [slice(*pair) for pair in zip(starts.clamp(0).tolist(), ends.clamp(0).tolist(), strict=True)]


def segmented_matmul(
    y: Tensor, x: Tensor, weights: list[Tensor], biases: list[Tensor | None], starts: Tensor, ends: Tensor
) -> None:
    for rows, w, bias in zip(_rows(starts, ends), weights, biases, strict=True):
        y[rows] = matmul(x[rows].float(), w.float().T) + (0 if bias is None else bias)


def segmented_matmul_at(
    y: Tensor, x: Tensor, addresses: Tensor, starts: Tensor, ends: Tensor, layer: int, transposed: bool
) -> None:
    if not x.is_cpu:
        raise RuntimeError(f"the reference back end cannot read raw addresses on {x.device}")
    n, k = y.shape[1], x.shape[1]
    size = n * k * x.element_size()
    for rows, address in zip(_rows(starts, ends), addresses.tolist(), strict=True):
        if address and len(x[rows]):
            w = torch.frombuffer((ctypes.c_char * size).from_address(address + layer * size), dtype=x.dtype)
            y[rows] += matmul(x[rows].float(), (w.view(k, n) if transposed else w.view(n, k).T).float())
