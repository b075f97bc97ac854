"""The definition of the LoRA ops in plain PyTorch. It serves the CPU, and reads the routing on the host."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from qops.backends.invariance import matmul
from qops.backends.routing import Routing


def _adapters(w: Tensor, routing: Routing, m: int) -> Iterator[tuple[int, Tensor | slice]]:
    """Each slot of `w` that is in use, with its rows. Neighbouring rows are a slice, which copies nothing."""
    rows_of = defaultdict(list)
    for row, slot in enumerate(routing.slot_of_rows(m).tolist()):
        rows_of[slot].append(row)
    for slot, rows in rows_of.items():
        if 0 <= slot < len(w):
            is_run = rows[-1] - rows[0] == len(rows) - 1
            yield slot, slice(rows[0], rows[-1] + 1) if is_run else torch.tensor(rows, device=w.device)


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
            _update(
                y, rows, v[rows, :rank].float(), b[slot, :, :rank], None if scales is None else scales[slot]
            )


def lora(
    y: Tensor, x: Tensor, a: Tensor, b: Tensor, routing: Routing, ranks: Tensor | None, scales: Tensor | None
) -> None:
    for slot, rows in _adapters(a, routing, len(x)):
        if rank := _rank(ranks, slot, a.shape[1]):
            v = matmul(x[rows].float(), a[slot, :rank].float().T)
            _update(y, rows, v, b[slot, :, :rank], None if scales is None else scales[slot])


def _update(y: Tensor, rows: Tensor | slice, v: Tensor, b: Tensor, scale: Tensor | None) -> None:
    update = matmul(v, b.float().T)
    y[rows] = (y[rows] + (update if scale is None else update * scale)).to(y.dtype)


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
    _add_at(y, x, zip(_rows(starts, ends), addresses.tolist(), strict=True), layer, transposed)


def indexed_matmul_at(
    y: Tensor, x: Tensor, addresses: Tensor, slots: Tensor, layer: int, transposed: bool
) -> None:
    used = _adapters(addresses, Routing(slots), len(x))
    _add_at(y, x, ((rows, int(addresses[slot])) for slot, rows in used), layer, transposed)


def _add_at(
    y: Tensor, x: Tensor, weights: Iterator[tuple[Tensor | slice, int]], layer: int, transposed: bool
) -> None:
    if not x.is_cpu:
        raise RuntimeError(f"the reference back end cannot read raw addresses on {x.device}")
    n, k = y.shape[1], x.shape[1]
    size = n * k * x.element_size()
    for rows, address in weights:
        if address and len(x[rows]):
            w = torch.frombuffer((ctypes.c_char * size).from_address(address + layer * size), dtype=x.dtype)
            y[rows] += matmul(x[rows].float(), (w.view(k, n) if transposed else w.view(n, k).T).float())
