"""`qops.experts`: the product that a stack of quantized weights takes part in."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from qops import ops
from qops.backends.experts_block import Block
from qops.layout import PackedWeight
from qops.ops.derivatives import is_transformed
from qops.scheme import FLOAT_DTYPES
from qops.tensor.core import MarlinQTensor
from qops.tensor.products import operand_of


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    weight_input: bool = False,
) -> Tensor:
    """A block of routed experts: each token of `x` [..., H] through its experts, and their weighted sum.

    `gate_up` [E, 2I, H], with the gate first, and `down` [E, H, I] are `MarlinQTensor`s. A `gate_up` of
    [E, I, H] means experts without a gate. `topk_ids` (int32 or int64) and `topk_weights` are [..., k]. An id
    outside 0 to E - 1 contributes nothing. The biases are [E, 2I] and [E, H]. For each slot of a token:

        gate, up = gate_up[id] @ x + gate_up_bias[id]
        hidden = activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
        y += weight * (down[id] @ hidden + down_bias[id])

    `activation` is "silu", which is `v * sigmoid(alpha * v)`, or "gelu", "gelu_tanh", "relu" or "relu2".
    gpt-oss has `alpha=1.702, limit=7, up_offset=1`. With `weight_input`, as in Llama-4, the weight multiplies
    `x` instead of the result. Gradients reach `x`, `topk_weights` and the biases.
    """
    first, second = _stack_of("gate_up", gate_up), _stack_of("down", down)
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    autocast = torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type)
    if autocast and x.dtype in FLOAT_DTYPES:
        x = x.to(torch.get_autocast_dtype(x.device.type))
        gate_up_bias, down_bias = (b if b is None else b.to(x.dtype) for b in (gate_up_bias, down_bias))
    elif not x.dtype == first.extent.dtype == second.extent.dtype:
        dtypes = f"gate_up has {first.extent.dtype} and down has {second.extent.dtype}"
        raise TypeError(f"x has dtype {x.dtype}, but {dtypes}")
    if is_transformed():
        raise NotImplementedError(
            "qops.experts has no forward-mode derivative, and takes no torch.func transform"
        )
    limit = math.inf if limit is None else limit
    block = Block(first, gate_up_bias, second, down_bias, activation, alpha, limit, up_offset, weight_input)
    return ops.experts.experts(x, topk_ids, topk_weights, block)


def _stack_of(name: str, w: Any) -> PackedWeight:
    if not isinstance(w, MarlinQTensor):
        raise TypeError(
            f"{name} must be a MarlinQTensor, as from MarlinQTensor.from_float, got {type(w).__name__}"
        )
    packed = operand_of(w)
    if packed.extent.ndim != 4 or w.transposed:
        kind = "the transpose of one" if packed.extent.ndim == 4 else f"the shape {list(w.shape)}"
        raise ValueError(f"{name} must be a stack of experts that was quantized as [E, N, K], got {kind}")
    return packed
