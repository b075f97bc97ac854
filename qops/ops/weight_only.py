"""The ops of `torch.ops.qops` for float activations: schemas, fakes and autograd.

A weight is the eight arguments of `PackedWeight`. Where the CUDA and CPU libraries are loaded, they are the
kernels of `linear`, so an eager call runs no Python below this file. They hand back what they do not serve.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from qops.backends import dispatch
from qops.layout import PackedWeight
from qops.ops.define import announce_trace, define, explain
from qops.scheme import FLOAT_DTYPES, expect

WEIGHT = (
    "Tensor extent, Tensor codes, Tensor scales, Tensor? zeros, Tensor? offsets, Tensor? channel_scales, "
    "Tensor? order, str weight_type"
)


def linear(
    x: Tensor, w: PackedWeight, bias: Tensor | None = None, token_scales: Tensor | None = None
) -> Tensor:
    """(x @ w.T) * token_scales + bias, for `x` [..., K] of any float dtype, which the result has too."""
    if torch.compiler.is_compiling():
        return _linear_op(x, *w, bias, token_scales)
    try:
        if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            return _linear_op(x, *w, bias, token_scales)
        # The autograd kernel is Python, and would double the cost of a call that has nothing to record.
        with torch._C._AutoDispatchBelowAutograd():
            return _linear_op(x, *w, bias, token_scales)
    except (RuntimeError, ValueError) as error:
        refusal = error
    explain(refusal, _operands, x, *w, bias, token_scales)


def dequantize(w: PackedWeight) -> Tensor:
    """The dense [N, K] weight, or [E, N, K] stack, in the dtype of `w.extent`."""
    return _dequantize_op(*w)


def _operands(x: Tensor, *rest: Any) -> tuple[PackedWeight, Tensor | None, Tensor | None]:
    """The arguments of `linear` after `x`, checked."""
    w, (bias, token_scales) = PackedWeight(*rest[:-2]), rest[-2:]
    w.check()
    n, k, _ = w.extent.shape
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"x has dtype {x.dtype}, expected float16, bfloat16 or float32")
    if w.weight_type == "qqq":
        raise ValueError("qqq weights take int8 activations: call qops::linear_a8")
    if x.ndim == 0 or x.shape[-1] != k:
        raise ValueError(f"x has shape {list(x.shape)}, but the weight takes {k} inputs")
    expect("bias", bias, (n,), (x.dtype,))
    expect("token_scales", token_scales, tuple(x.shape[:-1]), (torch.float32,))
    for name, t in zip((*w._fields, "bias", "token_scales"), rest, strict=True):
        if isinstance(t, Tensor) and t.device != x.device:
            raise ValueError(f"x is on {x.device}, but {name} is on {t.device}")
    return w, bias, token_scales


def _linear_in_python(x: Tensor, *rest: Any) -> Tensor:
    w, bias, token_scales = _operands(x, *rest)
    n, k, _ = w.extent.shape
    m = math.prod(x.shape[:-1])
    if m * n * k == 0:
        y = x.new_zeros(*x.shape[:-1], n)
        return y if bias is None else y.add_(bias)
    token_scales = None if token_scales is None else token_scales.reshape(m)
    with torch.autocast(x.device.type, enabled=False):
        y = dispatch.python_backend(x.device).linear(x.reshape(m, k), w, bias, token_scales)
    return y.view(*x.shape[:-1], n).detach()


def _linear_fake(x: Tensor, *rest: Any) -> Tensor:
    announce_trace()
    w, _, _ = _operands(x, *rest)
    return x.new_empty(*x.shape[:-1], w.extent.shape[0])


def _dequantize(*weight: Any) -> Tensor:
    w = PackedWeight(*weight)
    w.check(stacked := w.extent.ndim == 4)
    decode = dispatch.dequantize_backend(w.codes.device).dequantize
    if not stacked:
        return decode(w, w.extent.dtype)
    dense = _dequantize_fake(w.extent)
    for index in range(len(dense)):
        dense[index] = decode(w.expert(index), dense.dtype)
    return dense


def _dequantize_fake(extent: Tensor, *_: Any) -> Tensor:
    return extent.new_empty(extent.shape[:-1])


def _save_for_backward(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _, *tensors, ctx.weight_type, _, token_scales = inputs
    ctx.save_for_backward(*tensors, token_scales)


def _linear_backward(ctx: Any, grad_y: Tensor) -> tuple:
    """Gradients for x and the bias. Only the packed weight was kept, so it is decoded again here."""
    extent, *tensors, token_scales = ctx.saved_tensors
    grad_x = grad_bias = None
    if any(ctx.needs_input_grad[1:-2]) or ctx.needs_input_grad[-1]:
        raise NotImplementedError("qops::linear has gradients for x and the bias alone, and none for a scale")
    if ctx.needs_input_grad[0]:
        grad_x = grad_y @ _dequantize_op(extent.to(grad_y.dtype), *tensors, ctx.weight_type)
        if token_scales is not None:
            grad_x = (grad_x * token_scales[..., None]).to(grad_y.dtype)
    if ctx.needs_input_grad[-2]:
        grad_bias = grad_y.sum_to_size(extent.shape[0])
    return grad_x, *(None for _ in PackedWeight._fields), grad_bias, None


_linear_op = define(
    f"qops::linear(Tensor x, {WEIGHT}, Tensor? bias, Tensor? token_scales) -> Tensor",
    _linear_in_python,
    _linear_fake,
    hands_back=True,
    backward=_linear_backward,
    setup_context=_save_for_backward,
)
_dequantize_op = define(f"qops::dequantize({WEIGHT}) -> Tensor", _dequantize, _dequantize_fake)
