"""The `marlin_qqq` calls that torchao used to have."""

from __future__ import annotations

import torch
from torch import Tensor

from qops.compat._shared import check_one_device, present
from qops.formats.groups import group_count
from qops.formats.marlin import STEP_K, permute_scales
from qops.formats.qqq import tile_fields, untile_fields
from qops.ops.marlin import ForeignWeight, linear_into
from qops.scheme import FLOAT_DTYPES, PER_CHANNEL, expect

__all__ = ["marlin_qqq_gemm", "marlin_qqq_workspace", "pack_to_marlin_qqq", "unpack_from_marlin_qqq"]


def pack_to_marlin_qqq(
    q_w: Tensor, s_group: Tensor, s_channel: Tensor, num_bits: int, group_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Codes [K, N], `s_group` [G, N] and `s_channel` [1, N] in QQQ's layouts.

    Codes are 0 to 15. With a `group_size` of -1 or K they are signed (or the low four bits of that), and
    `s_group` is not used.
    """
    if q_w.ndim != 2:
        raise ValueError(f"q_w has shape {list(q_w.shape)}, expected [K, N]")
    expect("q_w", q_w, q_w.shape, (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8))
    k, n = q_w.shape
    grouped = _is_grouped(k, num_bits, group_size)
    if not torch.compiler.is_compiling() and q_w.numel():
        low, high = map(int, q_w.aminmax())
        if low < (0 if grouped else -8) or high > 15:
            raise ValueError(f"q_w spans {low} to {high}, beyond {'unsigned ' * grouped}4 bits")
    return tile_fields(q_w.t() & 15, grouped), *_permuted(s_group, s_channel, k, n, group_size)


def unpack_from_marlin_qqq(
    q_w: Tensor,
    s_group: Tensor,
    s_channel: Tensor,
    original_shape: tuple[int, int],
    num_bits: int,
    group_size: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The inverse of `pack_to_marlin_qqq` for the shape (K, N). Per-channel codes come back as 0 to 15."""
    k, n = original_shape
    grouped = _is_grouped(k, num_bits, group_size)
    _check_packed("q_w", q_w, k, n)
    codes = untile_fields(q_w, grouped).t().int().contiguous()
    return codes, *_permuted(s_group, s_channel, k, n, group_size)


def marlin_qqq_workspace(out_features: int, min_thread_n: int = 64, max_parallel: int = 16) -> Tensor:
    """The zeros that the old kernel kept its locks in, on the GPU if there is one. qops does not use them."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.zeros(out_features // min_thread_n * max_parallel, dtype=torch.int32, device=device)


def marlin_qqq_gemm(
    x: Tensor,
    weight_marlin: Tensor,
    s_tok: Tensor,
    s_ch: Tensor,
    s_group: Tensor | None,
    workspace: Tensor | None,
    size_m: int,
    size_n: int,
    size_k: int,
) -> Tensor:
    """int8 x [M, K] times the weight, and times `s_tok` [M, 1], as float16. `workspace` has no effect."""
    s_group = present(s_group)
    check_one_device(x=x, weight_marlin=weight_marlin, s_tok=s_tok, s_ch=s_ch, s_group=s_group)
    expect("x", x, (size_m, size_k), (torch.int8,))
    expect("s_tok", s_tok, (size_m,) if s_tok.ndim == 1 else (size_m, 1), FLOAT_DTYPES)
    _check_packed("weight_marlin", weight_marlin, size_k, size_n)
    y = x.new_empty((size_m, size_n), dtype=torch.float16)
    linear_into(y, x, ForeignWeight("qqq", weight_marlin, s_group, None, s_ch), s_tok.float())
    return y


def _is_grouped(k: int, num_bits: int, group_size: int) -> bool:
    if num_bits != 4:
        raise ValueError(f"QQQ has 4 bits, got num_bits = {num_bits}")
    if group_size < 1 and group_size != PER_CHANNEL:
        raise ValueError(f"group_size must be positive or -1, got {group_size}")
    return group_count(k, group_size) > 1


def _check_packed(name: str, words: Tensor, k: int, n: int) -> None:
    if k % STEP_K:
        raise ValueError(f"K must be a multiple of {STEP_K}, got {k}")
    expect(f"{name} (for K = {k} and N = {n})", words, (k // STEP_K, 2 * n), (torch.int32,))


def _permuted(s_group: Tensor, s_channel: Tensor, k: int, n: int, group_size: int) -> tuple[Tensor, Tensor]:
    """Both tables into QQQ's order of channels, or back."""
    expect("s_channel", s_channel, (n,) if s_channel.ndim == 1 else (1, n), FLOAT_DTYPES)
    if (groups := group_count(k, group_size)) > 1:
        expect("s_group", s_group, (groups, n), FLOAT_DTYPES)
        s_group = permute_scales(s_group)
    return s_group, permute_scales(s_channel.reshape(1, n))
