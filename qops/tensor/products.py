"""Which op multiplies by a packed weight, under autograd, autocast and `torch.func`.

A weight here is whatever has a `scheme`, a `packed` and the latter's fields: a `MarlinQTensor`, or a part of
an engine's layer.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qops import ops
from qops.backends import dispatch
from qops.layout import PackedWeight
from qops.ops import a8
from qops.ops.derivatives import is_transformed
from qops.scheme import ACTIVATION_DTYPES, FLOAT_DTYPES
from qops.tensor.errors import unsupported


def operand_of(w: Any) -> PackedWeight:
    """`w.packed`, in a form whose tensors a tracer can follow back to `w`."""
    if not torch.compiler.is_dynamo_compiling():
        return w.packed
    return PackedWeight(
        w.extent, w.codes, w.scales, w.zeros, w.offsets, w.channel_scales, w.order, w.weight_type
    )


class _OverChannels(torch.autograd.Function):
    """x @ W, which no kernel computes. W is decoded for each pass, and not kept between them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weight: Any) -> Tensor:
        *tensors, ctx.weight_type = weight
        ctx.save_for_backward(*tensors)
        return x @ ops.dequantize(PackedWeight(*weight))

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple:
        w = PackedWeight._make([*ctx.saved_tensors, ctx.weight_type])
        return F.linear(grad_y, ops.dequantize(w)), *(None for _ in w)


def _transformed(x: Tensor, w: Any, transpose: bool, bias: Tensor | None) -> Tensor:
    """`product` under `torch.func`: the kernel gives the value, and a dense product all derivatives."""
    packed = operand_of(w)
    dense = ops.dequantize(packed._replace(extent=packed.extent.to(x.dtype)))
    value = product(x.detach(), w, True, bias if bias is None else bias.detach(), True) if transpose else None
    y = x @ (dense.t() if transpose else dense)
    y = y if bias is None else y + bias
    return y if value is None else value + (y - y.detach())


def product(
    x: Tensor, w: Any, transpose: bool, bias: Tensor | None = None, is_constant: bool = False
) -> Tensor:
    """x @ W.T + bias, or x @ W + bias without `transpose`, where W is the [N, K] weight that `w` packs."""
    packed = operand_of(w)
    if packed.extent.ndim != 3:
        raise unsupported("a product with a stack of experts, except in qops.experts or as w[e]")
    # Asking about any device first spares most calls the cost of `x.device`.
    autocast = torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type)
    if autocast and x.dtype in FLOAT_DTYPES:
        dtype = torch.get_autocast_dtype(x.device.type)
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    elif x.dtype != packed.extent.dtype:
        hint = "; pass 8-bit values as qops.QuantizedTokens" * (x.dtype in ACTIVATION_DTYPES.values())
        raise TypeError(f"x has dtype {x.dtype}, but the quantized weight has {packed.extent.dtype}{hint}")
    if not is_constant and is_transformed():
        return _transformed(x, w, transpose, bias)
    if not transpose:
        y = _OverChannels.apply(x, *packed._replace(extent=packed.extent.to(x.dtype)))
        return y if bias is None else y + bias
    n = packed.extent.shape[0]
    fused = bias if bias is None or (bias.ndim == 1 and (bias.shape[0] != 1 or n == 1)) else None
    activations = w.scheme.activations
    if activations is None or (
        activations == "fp8" and packed.weight_type == "int4" and not dispatch.fp8_runs(x.device)
    ):
        y = ops.linear(x, packed, fused)
    else:
        if x.dtype != packed.extent.dtype:
            packed = packed._replace(extent=packed.extent.to(x.dtype))
        y = a8.linear(x, packed, fused, ACTIVATION_DTYPES[activations], w.scheme.scaling)
    return y.add_(bias) if fused is None and bias is not None else y  # it broadcasts in another way
