"""`torch.ops._qops.rms_norm`: the residual add and RMSNorm between two layers.

Only `qops.fuse` writes this op into a graph. Its CUDA kernel takes part in dependent launch, which Inductor's
own does not, so the layers on either side overlap.

With h = x + residual in the dtype of x, it returns [h / rms(h) * (weight + offset), h], computed in float32.
Without a residual it returns only the first.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qops.ops.define import define
from qops.scheme import expect

MAX_INPUTS = 16384  # of the CUDA kernel, which also wants a multiple of 8, and 16 bits
_SCHEMA = "(Tensor x, Tensor? residual, Tensor weight, float epsilon, float offset) -> Tensor[]"


def _rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float, offset: float
) -> list[Tensor]:
    expect("residual", residual, tuple(x.shape), (x.dtype,))
    expect("weight", weight, (x.shape[-1],), (x.dtype,))
    sums = [] if residual is None else [(x + residual).contiguous()]
    h = (sums[0] if sums else x).float().contiguous()
    y = h * (h.square().mean(-1, keepdim=True) + epsilon).rsqrt() * (weight.float() + offset)
    return [y.to(x.dtype), *sums]


define(
    f"_qops::rms_norm{_SCHEMA}",
    _rms_norm,
    _rms_norm,
    hands_back=True,
    strides=torch.Tag.needs_contiguous_strides,
)
