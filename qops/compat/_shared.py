"""What the adapters share. A GEMM call may be traced or captured, so it must never wait for its device."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from qops.layout import PackedWeight, pack
from qops.scheme import MIN_GROUP_SIZE, PER_CHANNEL, PlainWeight, Scheme


def pack_sorted(plain: PlainWeight, dtype: torch.dtype) -> PackedWeight:
    """`layout.pack` without a wait, for a weight whose `group_index` is sorted.

    Each group is cut into short runs, and its last run is padded. Only the device knows how many runs that
    makes, so there is room for the most that there can be, and the spare ones hold no input.
    """
    (n, k), count = plain.codes.shape, plain.scales.shape[1]
    if plain.group_index is None or plain.scheme.group_size == PER_CHANNEL:
        return pack(replace(plain, group_index=None), dtype)
    size, device = plain.scheme.type.group_size or MIN_GROUP_SIZE, plain.codes.device

    bounds = torch.searchsorted(plain.input_groups().contiguous(), torch.arange(count + 1, device=device))
    starts, ends = bounds[:-1], bounds[1:]
    runs = (ends - starts + size - 1) // size
    run_ends, run = runs.cumsum(0), torch.arange(k // size + count, device=device)
    group = torch.searchsorted(run_ends, run, right=True).clamp(max=count - 1)
    first_input = starts[group] + size * (run - (run_ends - runs)[group])
    inputs = first_input[:, None] + torch.arange(size, device=device)
    order = torch.where(inputs < ends[group, None], inputs, -1).flatten()

    scheme, codes = Scheme(plain.scheme.weight_type, size), plain.codes[:, order]
    padded = pack(
        replace(plain, scheme=scheme, codes=codes, group_index=None, **plain.group_columns(group)), dtype
    )
    return padded._replace(extent=padded.extent.new_empty(n, k, 0), order=order.int())


def check_one_device(**tensors: Tensor | None) -> None:
    (first, device), *others = [(name, t.device) for name, t in tensors.items() if t is not None]
    for name, other in others:
        if other != device:
            raise ValueError(f"{first} is on {device}, but {name} is on {other}")


def write_result(name: str, out: Tensor, y: Tensor) -> Tensor:
    """Copies the product into the caller's tensor, which `copy_` alone would let it broadcast to."""
    if out.shape != y.shape:
        raise ValueError(f"{name} has shape {list(out.shape)}, expected {list(y.shape)}")
    if not out.is_floating_point():
        raise TypeError(f"{name} has dtype {out.dtype}, expected {y.dtype}")
    return out.copy_(y)
