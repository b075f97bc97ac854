"""The definition of the ops in plain PyTorch, on any device: unpack, dequantize, multiply in float32."""

import torch
from torch import Tensor

from qops.layout import PackedWeight, unpack


def dequantize(w: PackedWeight, dtype: torch.dtype) -> Tensor:
    return unpack(w).dequantize(dtype).contiguous()


def linear(x: Tensor, w: PackedWeight, bias: Tensor | None, token_scales: Tensor | None) -> Tensor:
    y = x.float() @ dequantize(w, torch.float32).t()
    if token_scales is not None:
        y *= token_scales[:, None]
    if bias is not None:
        y += bias
    return y.to(x.dtype)
