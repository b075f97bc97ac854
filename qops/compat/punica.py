"""LoRAX's `sgmv` module: Punica's multi-LoRA calls. See docs/reference/compat.md.

Segment i is rows `s_start[i]` to `s_end[i]`. `wa_ptr` and `wb_ptr` hold a raw address for each segment, or 0
for no adapter. B is [layers, R, out], and A is [layers, in, R] as `orient_for_rank` then turns it.
The BGMV calls take an index for each row, and addresses of A as [layers, R, in] and B as [layers, out, R].
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from qops.ops.lora_at import Addressed, lora_at

MIN_SGMV_RANK = 8
MIN_RANK_CUSTOM = 16
MAX_RANK_CUSTOM = 128
SGMV_BLOCK_SIZE = 16
BGMV_MAX_RANK = 128

__all__ = [
    "BGMV_MAX_RANK",
    "MAX_RANK_CUSTOM",
    "MIN_RANK_CUSTOM",
    "MIN_SGMV_RANK",
    "SGMV_BLOCK_SIZE",
    "add_lora_a_bgmv",
    "add_lora_b_bgmv",
    "add_lora_sgmv_cutlass",
    "get_tmp_expand_size",
    "get_tmp_tensor",
    "get_tmp_tensor_for_size",
    "get_tmp_tensors",
    "has_sgmv",
    "lora_a_sgmv_cutlass",
    "lora_b_sgmv_cutlass",
    "orient_for_rank",
    "pad_rank",
    "pad_to_min_rank",
    "segmented_matmul",
    "use_cutlass_shrink",
]


def add_lora_sgmv_cutlass(
    y: Tensor,
    x: Tensor,
    wa_ptr: Tensor,
    wb_ptr: Tensor,
    s_start: Tensor,
    s_end: Tensor,
    layer_idx: int,
    lora_rank: int,
) -> None:
    """Adds x A B to each segment of y."""
    lora_at(y, x, _segments(wa_ptr, wb_ptr, s_start, s_end, layer_idx, lora_rank))


def lora_a_sgmv_cutlass(
    x: Tensor,
    tmp: Tensor | None,
    wa_ptr: Tensor,
    s_start: Tensor,
    s_end: Tensor,
    layer_idx: int,
    lora_rank: int,
) -> Tensor:
    """x A for each segment, and zeros elsewhere."""
    call = _segments(wa_ptr, None, s_start, s_end, layer_idx, lora_rank)
    v = x.new_zeros(*x.shape[:-1], lora_rank)
    lora_at(v, x, call)
    return v


def lora_b_sgmv_cutlass(
    y: Tensor, v: Tensor, tmp: Tensor | None, wb_ptr: Tensor, s_start: Tensor, s_end: Tensor, layer_idx: int
) -> None:
    """Adds v B to each segment of y."""
    lora_at(y, v, _segments(None, wb_ptr, s_start, s_end, layer_idx, v.shape[-1]))


def add_lora_a_bgmv(v: Tensor, x: Tensor, wa_T_all: Tensor, indicies: Tensor, layer_idx: int) -> None:
    """Adds `x[i] @ A[layer_idx].T` to row i of v, with the A of `indicies[i]`, unless that is negative.

    `wa_T_all` is a vector of addresses, or the stack [adapters, layers, R, in] itself.
    """
    if wa_T_all.ndim == 1:
        lora_at(v, x, Addressed(wa_T_all, None, indicies, None, None, layer_idx, v.shape[-1]))
    else:
        torch.ops.qops.lora_shrink([v], x, [_layer("wa_T_all", wa_T_all, layer_idx)], indicies)


def add_lora_b_bgmv(y: Tensor, v: Tensor, wb_T_all: Tensor, indicies: Tensor, layer_idx: int) -> None:
    """Adds `v[i] @ B[layer_idx].T` to row i of y, as `add_lora_a_bgmv` does for A."""
    if wb_T_all.ndim == 1:
        lora_at(y, v, Addressed(None, wb_T_all, indicies, None, None, layer_idx, v.shape[-1]))
    else:
        torch.ops.qops.lora_expand([y], [v], [_layer("wb_T_all", wb_T_all, layer_idx)], indicies)


def segmented_matmul(
    y: Tensor, x: Tensor, w: Sequence[Tensor], b: Sequence[Tensor | None], s_start: Tensor, s_end: Tensor
) -> None:
    """Sets segment i of y to `F.linear(x, w[i], b[i])`."""
    starts, ends = (torch.as_tensor(s, dtype=torch.int32, device=x.device) for s in (s_start, s_end))
    torch.ops.qops.segmented_matmul(y, x, list(w), list(b), starts, ends)


def _segments(
    a: Tensor | None, b: Tensor | None, starts: Tensor, ends: Tensor, layer: int, rank: int
) -> Addressed:
    if a is not None and rank < 1:
        raise ValueError(f"lora_rank is {rank}, expected 1 or more")
    return Addressed(a, b, None, starts, ends, layer, rank, a_turned=not _is_oriented(rank), b_turned=True)


def _layer(name: str, stack: Tensor, layer_idx: int) -> Tensor:
    if stack.ndim != 4:
        raise ValueError(f"{name} has shape {list(stack.shape)}, expected addresses or four dimensions")
    if not 0 <= layer_idx < stack.shape[1]:
        raise ValueError(f"layer_idx is {layer_idx}, but {name} has {stack.shape[1]} layers")
    return stack[:, layer_idx]


def _is_oriented(rank: int) -> bool:
    return MIN_RANK_CUSTOM <= rank <= MAX_RANK_CUSTOM


def orient_for_rank(t: Tensor, rank: int) -> Tensor:
    """Turns one layer's A from [in, R] to [R, in], for the ranks that the SGMV calls expect so."""
    return t.transpose(0, 1) if _is_oriented(rank) else t


def pad_rank(t: Tensor, dim: int, world_size: int) -> Tensor:
    """Pads `dim` with zeros up to 8 * world_size, and above that to a multiple of 16."""
    return pad_to_min_rank(t, dim, MIN_SGMV_RANK * world_size)


def pad_to_min_rank(t: Tensor, dim: int, min_rank: int) -> Tensor:
    """Pads `dim` with zeros up to `min_rank`, and above that to a multiple of 16."""
    rank = t.shape[dim]
    missing = min_rank - rank if rank <= min_rank else -rank % SGMV_BLOCK_SIZE
    if missing == 0:
        return t
    shape = list(t.shape)
    shape[dim] = missing
    return torch.cat([t, t.new_zeros(shape)], dim)


def use_cutlass_shrink(lora_rank: int) -> bool:
    return lora_rank < MIN_RANK_CUSTOM


def has_sgmv() -> bool:
    return True


def get_tmp_expand_size(size: int) -> int:
    """The bytes of scratch that `size` segments need. The ops use none, and take any `tmp`."""
    return 0


def get_tmp_tensor(device: torch.device | str) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=device)


def get_tmp_tensor_for_size(size: int, device: torch.device | str) -> Tensor:
    return get_tmp_tensor(device)


def get_tmp_tensors(nsegments: int, lora_rank: int, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """Scratch for the shrink and for the expand."""
    return get_tmp_tensor(device), get_tmp_tensor(device)
