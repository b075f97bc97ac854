"""A block of experts, as the op and its back ends pass it around, and what its activations mean."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.backends import invariance
from qops.layout import PackedWeight

_gelu_backward = torch.ops.aten.gelu_backward


def _silu_slope(v: Tensor, alpha: float) -> Tensor:
    gate = torch.sigmoid(alpha * v)
    return gate * (1 + alpha * v * (1 - gate))


# Each function and its derivative, of the values and alpha.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor, float], Tensor], Callable[[Tensor, float], Tensor]]] = {
    "silu": (lambda v, alpha: F.silu(v) if alpha == 1 else v * torch.sigmoid(alpha * v), _silu_slope),
    "gelu": (lambda v, _: F.gelu(v), lambda v, _: _gelu_backward(torch.ones_like(v), v)),
    "gelu_tanh": (
        lambda v, _: F.gelu(v, approximate="tanh"),
        lambda v, _: _gelu_backward(torch.ones_like(v), v, approximate="tanh"),
    ),
    "relu": (lambda v, _: v.relu(), lambda v, _: v > 0),
    "relu2": (lambda v, _: v.relu().square(), lambda v, _: 2 * v.relu()),
}


class Block(NamedTuple):
    """All that `qops::experts` takes beside the tokens and their routing. `qops.experts` explains each."""

    gate_up: PackedWeight
    gate_up_bias: Tensor | None
    down: PackedWeight
    down_bias: Tensor | None
    activation: str
    alpha: float
    limit: float  # infinite for none
    up_offset: float
    weight_input: bool

    @property
    def num_experts(self) -> int:
        return self.down.extent.shape[0]

    @property
    def width(self) -> int:
        """I, the length of an expert's hidden vector."""
        return self.down.extent.shape[2]

    @property
    def is_gated(self) -> bool:
        return self.gate_up.extent.shape[1] != self.width

    def _factors(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """The activation's argument, and what multiplies its result. Without a gate, the second is empty."""
        gate, up = sums[:, : self.width], sums[:, self.width :]
        if self.limit != math.inf:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate, up + self.up_offset if self.up_offset else up

    def hidden(self, sums: Tensor) -> Tensor:
        """[rows, I] from the results of `gate_up`."""
        if invariance.required and sums.is_cpu and len(sums) > 1:
            # The last elements of a tensor take scalar code, whose exponential rounds in another way.
            return torch.cat([self.hidden(row) for row in sums.split(1)])
        gate, up = self._factors(sums)
        gate = ACTIVATIONS[self.activation][0](gate, self.alpha)
        return gate * up if self.is_gated else gate

    def hidden_backward(self, sums: Tensor, grad: Tensor) -> Tensor:
        """The gradient of `sums`, given that of `hidden(sums)`."""
        (gate, up), (function, slope) = self._factors(sums), ACTIVATIONS[self.activation]
        grad_gate = grad * slope(gate, self.alpha) * (sums[:, : self.width] <= self.limit)
        if not self.is_gated:
            return grad_gate
        grad_up = grad * function(gate, self.alpha) * (sums[:, self.width :].abs() <= self.limit)
        return torch.cat([grad_gate * up, grad_up], dim=1)
