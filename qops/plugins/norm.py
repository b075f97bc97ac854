"""qops's residual add and RMSNorm, as a provider of vLLM's op. The layers on either side overlap with it.

`qops.fuse` does not match vLLM's norm, which never rounds the sum. vLLM picks a provider only after its own
fusions, such as that of a norm with an all-reduce, so those still happen.
"""

from __future__ import annotations

import torch
from torch import Tensor
from vllm import ir

from qops.backends import dispatch
from qops.fuse.setting import is_enabled
from qops.ops.norm import MAX_INPUTS
from qops.plugins.entry import NAME

OP = ir.ops.fused_add_rms_norm


def prefer_our_norm(device: torch.device) -> None:
    """It takes the place of Inductor's kernel alone, and not of a provider that vLLM or the user chose."""
    if is_enabled() and OP.get_priority() == ["native"] and dispatch.obstacle("wgmma", device) is None:
        OP.set_default([NAME, "native"])


def _kernel_takes(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    if weight is None or variance_size is not None or weight.ndim != 1 or x.shape != x_residual.shape:
        return False
    is_plain = all(t.dtype == x.dtype and t.is_contiguous() for t in (x, x_residual, weight))
    k = x.shape[-1]
    return is_plain and x.dtype.itemsize == 2 and len(weight) == k and k % 8 == 0 and k <= MAX_INPUTS


@OP.register_impl(NAME, supports_args=_kernel_takes)
def _add_and_normalize(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    y, total = torch.ops._qops.rms_norm(x, x_residual, weight, epsilon, 0.0)
    return y, total
