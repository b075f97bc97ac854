"""The definition of the ops in plain PyTorch, on any device: unpack, dequantize, multiply."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from qops.backends.invariance import matmul
from qops.layout import PackedWeight, pack_tokens, unpack, unpack_tokens
from qops.scheme import round_tokens, scale_groups, sum_dtype


def dequantize(w: PackedWeight, dtype: torch.dtype) -> Tensor:
    return unpack(w).dequantize(dtype).contiguous()


def epilogue(
    y: Tensor,
    token_scales: Tensor | None,
    channel_scales: Iterable[Tensor | None],
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Scales the [M, N] sums `y` in place, by token and then by each table of channels, and adds the bias."""
    if token_scales is not None:
        y *= token_scales[:, None]
    for table in channel_scales:
        if table is not None:
            y *= table[: y.shape[1]]
    if bias is not None:
        y += bias
    return y.to(dtype)


def linear(x: Tensor, w: PackedWeight, bias: Tensor | None, token_scales: Tensor | None) -> Tensor:
    y = matmul(x.to(sum_dtype(x)), dequantize(w, torch.float32).t().to(sum_dtype(x)))
    return epilogue(y, token_scales, (), bias, x.dtype)


def quantize_tokens(x: Tensor, dtype: torch.dtype, scaling: str | float = "token") -> tuple[Tensor, Tensor]:
    q, scales = round_tokens(x, dtype, scaling)
    return pack_tokens(q), scales


def take_group_scales(q: Tensor, token_scales: Tensor) -> tuple[Tensor, Tensor | None]:
    """The inputs to multiply, and the scales that are left for the epilogue."""
    return (q, token_scales) if token_scales.ndim == 1 else (scale_groups(q, token_scales), None)


def linear_a8(x: Tensor, token_scales: Tensor, w: PackedWeight, bias: Tensor | None) -> Tensor:
    plain = unpack(w)
    row_scales = ones = torch.ones(len(plain.codes), device=x.device)
    if w.weight_type != "qqq" and len(w.scales) == 1:
        plain, row_scales = replace(plain, scales=ones[:, None]), plain.scales[:, 0]
    inner = replace(plain, channel_scales=ones).dequantize()
    # Float64 holds every int32, so integer sums are exact.
    inputs, by_token = take_group_scales(unpack_tokens(x, w.columns).double(), token_scales)
    y = matmul(inputs, inner.double().t()).float()
    return epilogue(y, by_token, (row_scales, plain.channel_scales), bias, w.extent.dtype)
