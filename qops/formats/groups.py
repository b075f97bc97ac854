"""Files group their inputs in more ways than a `Scheme` can name. This translates them exactly."""

from __future__ import annotations

import torch
from torch import Tensor

from qops.limits import check_features
from qops.scheme import MIN_GROUP_SIZE, PER_CHANNEL, PlainWeight, Scheme, expect


def group_count(k: int, size: int) -> int:
    return 1 if size == PER_CHANNEL else -(-k // size)


def check_group_index(name: str, index: Tensor, k: int, groups: int) -> None:
    expect(name, index, (k,), (torch.int32, torch.int64))
    low, high = map(int, index.aminmax())
    if low < 0 or high >= groups:
        raise ValueError(f"{name} spans {low} to {high}, out of range for {groups} groups")


def read_grouping(
    weight_type: str, k: int, scales: Tensor, size: int | None, g_idx: Tensor | None = None
) -> tuple[Scheme, Tensor | None]:
    """The scheme and `group_index` for `k` inputs and `scales` [N, G]. A `size` of None is inferred."""
    check_features("the weight", len(scales), k)
    groups = scales.shape[1]
    if g_idx is not None:
        check_group_index("g_idx", g_idx, k, groups)
    if size is None and groups == 1:
        size = PER_CHANNEL
    elif size is None:
        size = _infer_size(k, groups) if g_idx is None else int(g_idx.bincount().max())
    elif size < 1 and size != PER_CHANNEL:
        raise ValueError(f"group_size must be positive or -1, got {size}")
    elif group_count(k, size) != groups:
        raise ValueError(
            f"scales has {groups} groups, but {k} inputs with group_size {size} make {group_count(k, size)}"
        )
    if groups == 1:
        is_scheme = size >= MIN_GROUP_SIZE and size.bit_count() == 1
        return Scheme(weight_type, size if is_scheme else PER_CHANNEL), None

    # The packer cuts a long group into several runs (96 into three of 32) and pads a short one (48 to 64).
    run = size & -size if size % MIN_GROUP_SIZE == 0 else max(MIN_GROUP_SIZE, 1 << size.bit_length())
    inputs = torch.arange(k, device=scales.device)
    index = inputs // size if g_idx is None else g_idx.to(inputs)
    regular = group_count(k, run) == groups and torch.equal(index, inputs // run)
    return Scheme(weight_type, run), None if regular else index


def stored_grouping(plain: PlainWeight) -> tuple[int | None, bool]:
    """The group size that a file gives for `plain` (None if none fits), and whether it needs a `g_idx`."""
    k, groups = plain.codes.shape[1], plain.scales.shape[1]
    if plain.group_index is None:
        return plain.scheme.group_size, False
    index = plain.input_groups()
    longest = int(index.bincount().max())
    if torch.equal(index, torch.arange(k, device=index.device) // longest):
        return longest, False
    return next((s for s in (longest, plain.scheme.group_size) if group_count(k, s) == groups), None), True


def _infer_size(k: int, groups: int) -> int:
    """Either the groups are all alike, or their size is a power of two and the last one is short."""
    candidates = (k // max(groups, 1), *(1 << power for power in range(k.bit_length())))
    sizes = {s for s in candidates if s and group_count(k, s) == groups and (k % s == 0 or s & (s - 1) == 0)}
    if len(sizes) != 1:
        raise ValueError(f"cannot tell how {k} inputs fall into the scales' {groups} groups: give group_size")
    return sizes.pop()
