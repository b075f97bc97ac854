"""`torch.ops._qops.linear_many`: two or three like layers on one input, in one call.

Only `qops.fuse` and the engines' plugins use this op, and it is private so that no exported program holds it.
The CUDA library is its CUDA kernel, and hands back what it cannot serve in one launch.

Each of `zeros`, `channel_scales` and `biases` is empty or has a tensor for each weight, and float `zeros` are
offsets. Without `token_scales` each result is that of `qops::linear`, and with them that of
`qops::linear_a8`. With a `gate`, two weights give the one result gate(first) * second.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.ops.define import define

GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
MAX_WEIGHTS = 3
_SCHEMA = (
    "(Tensor x, Tensor? token_scales, Tensor[] extents, Tensor[] codes, Tensor[] scales, Tensor[] zeros, "
    "Tensor[] channel_scales, Tensor[] biases, str weight_type, str gate) -> Tensor[]"
)


def _one_by_one(
    x: Tensor,
    token_scales: Tensor | None,
    extents: list[Tensor],
    codes: list[Tensor],
    scales: list[Tensor],
    zeros: list[Tensor],
    channel_scales: list[Tensor],
    biases: list[Tensor],
    weight_type: str,
    gate: str,
) -> list[Tensor]:
    """The ordinary ops check each weight, so this serves as the fake too."""
    count = len(extents)
    if not 2 <= count <= MAX_WEIGHTS:
        raise ValueError(f"linear_many takes 2 or {MAX_WEIGHTS} weights, got {count}")
    absent: list = [None] * count
    tables = codes, scales, *(given or absent for given in (zeros, channel_scales, biases))
    if any(len(table) != count for table in tables):
        raise ValueError(f"{count} weights came with lists of {[len(table) for table in tables]} tensors")
    if zeros and token_scales is not None:
        raise ValueError("weights that take 8-bit activations have no zero points")
    if gate and gate not in GATES:
        raise ValueError(f"unknown gate {gate!r}: expected one of {', '.join(GATES)}")
    if gate and (count != 2 or extents[0].shape[0] != extents[1].shape[0]):
        raise ValueError(
            f"a gate takes two weights of one size, got {[e.shape[0] for e in extents]} channels"
        )

    results = []
    for *weight, zero, channel, bias in zip(extents, *tables, strict=True):
        if token_scales is None:
            shifts = (None, zero) if zero is not None and zero.is_floating_point() else (zero, None)
            y = torch.ops.qops.linear(x, *weight, *shifts, channel, None, weight_type, bias, None)
        else:
            y = torch.ops.qops.linear_a8(x, token_scales, *weight, channel, weight_type, bias)
        results.append(y)
    if not gate:
        return results
    first, second = results
    return [(GATES[gate](first.float()) * second).to(first.dtype)]


define(f"_qops::linear_many{_SCHEMA}", _one_by_one, _one_by_one, hands_back=True)
