"""The ops of `torch.ops.qops` for 8-bit activations: schemas, fakes and autograd.

Activations pass from `quantize_tokens`, or from `quantize_scaled` for the other scalings of `Scheme`, to
`linear_a8` in the order of `layout.pack_tokens`. As with `linear`, the CUDA library is the CUDA kernel of
each, and hands back what it cannot serve.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.backends import dispatch
from qops.layout import PackedWeight, pack_tokens, token_width, unpack_tokens
from qops.ops import weight_only
from qops.ops.define import announce_trace, define, explain, skip_autograd
from qops.scheme import (
    ACTIVATION_DTYPES,
    FLOAT_DTYPES,
    TOKEN_GROUP,
    WEIGHT_TYPES,
    check_activations,
    check_exact_sum,
    check_scaling,
    expect,
)

_ACTIVATIONS = {dtype: name for name, dtype in ACTIVATION_DTYPES.items()}


def quantize_tokens(x: Tensor, dtype: torch.dtype, scaling: str | float = "token") -> tuple[Tensor, Tensor]:
    """Float `x` [..., K] as packed int8 or e4m3 values, and a float32 scale for each token or group."""
    options = (
        () if scaling == "token" else (scaling, 0.0) if isinstance(scaling, str) else ("static", scaling)
    )
    op = _scaled_op if options else _quantize_op
    if torch.compiler.is_compiling():
        return op(x, dtype, *options)
    try:
        return op(x, dtype, *options)
    except (RuntimeError, ValueError) as error:
        refusal = error
    explain(refusal, _empty_tokens, x, dtype, *options)


def linear(
    x: Tensor, w: PackedWeight, bias: Tensor | None, dtype: torch.dtype, scaling: str | float = "token"
) -> Tensor:
    """x @ w.T + bias, with each token of a float `x` first rounded to the 8-bit `dtype`."""
    if x.ndim == 0 or x.shape[-1] != w.extent.shape[1]:  # padding would hide it from the op
        raise ValueError(f"x has shape {list(x.shape)}, but the weight takes {w.extent.shape[1]} inputs")
    if w.order is not None:
        x, w = _in_packed_order(x, w)
    if x.requires_grad and torch.is_grad_enabled():
        return _StraightThrough.apply(x, bias, dtype, scaling, *w)
    return _multiply(*quantize_tokens(x, dtype, scaling), w, bias)


def linear_quantized(
    q: Tensor,
    token_scales: Tensor,
    w: PackedWeight,
    bias: Tensor | None = None,
    activations: str | None = None,
) -> Tensor:
    """(q @ w.T) * token_scales + bias in `w.extent`'s dtype, for packed 8-bit `q` and any kind of weight.

    An 8-bit weight meets `q` on 8-bit tensor cores only if it was made for such `activations`.
    """
    k, made_for = w.extent.shape[1], activations is not None and ACTIVATION_DTYPES[activations] == q.dtype
    if not (made_for or w.weight_type in ("int4", "qqq")) or w.zeros is not None or w.offsets is not None:
        # Any float dtype holds int8 and e4m3 values exactly.
        return weight_only.linear(unpack_tokens(q, k).to(w.extent.dtype), w, bias, token_scales)
    if w.order is not None:
        gathered, w = _in_packed_order(unpack_tokens(q.view(torch.int8), k), w)
        q = pack_tokens(gathered).view(q.dtype)
    return _multiply(q, token_scales, w, bias)


def _in_packed_order(x: Tensor, w: PackedWeight) -> tuple[Tensor, PackedWeight]:
    """The same product, with a weight that has no `order`. There, -1 picks the added zero."""
    extent = w.extent.new_empty(w.extent.shape[0], w.columns, 0)
    return F.pad(x, (0, 1))[..., w.order], w._replace(extent=extent, order=None)


def _multiply(q: Tensor, token_scales: Tensor, w: PackedWeight, bias: Tensor | None) -> Tensor:
    """`linear_a8`, with the shortcuts and the late checks of `weight_only.linear`."""
    arguments = q, token_scales, w.extent, w.codes, w.scales, w.channel_scales, w.weight_type, bias
    if torch.compiler.is_compiling():
        return _linear_op(*arguments)
    try:
        if bias is not None and bias.requires_grad and torch.is_grad_enabled():
            return _linear_op(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return _linear_op(*arguments)
    except (RuntimeError, ValueError) as error:
        refusal = error
    explain(refusal, _operands, *arguments)


class _StraightThrough(torch.autograd.Function):
    """`linear`, with the gradients that it would have if x were not rounded. No gradient passes an int8."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, dtype: torch.dtype, scaling: str | float, *weight: Any
    ) -> Tensor:
        *tensors, ctx.weight_type = weight
        ctx.save_for_backward(*tensors)
        return _multiply(*quantize_tokens(x, dtype, scaling), PackedWeight(*weight), bias)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple:
        w = PackedWeight._make([*ctx.saved_tensors, ctx.weight_type])
        grad_bias = grad_y.sum_to_size(grad_y.shape[-1]) if ctx.needs_input_grad[1] else None
        return grad_y @ weight_only.dequantize(w), grad_bias, None, None, *(None for _ in w)


def _scaling(name: str = "token", scale: float = 0.0) -> str | float:
    """The last two arguments of `quantize_scaled`, as `Scheme` has them."""
    return scale if name == "static" else name


def _group_scales(k: int) -> int:
    return token_width(k) // TOKEN_GROUP


def _empty_tokens(x: Tensor, dtype: torch.dtype, *options: Any) -> tuple[Tensor, Tensor]:
    """Checks the arguments of either quantizer, and allocates its results."""
    check_scaling(scaling := _scaling(*options))
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"x has dtype {x.dtype}, expected float16, bfloat16 or float32")
    if dtype not in _ACTIVATIONS:
        raise TypeError(f"tokens are quantized to torch.int8 or torch.float8_e4m3fn, not {dtype}")
    if x.ndim == 0:
        raise ValueError("x has shape [], expected [..., K]")
    *tokens, k = x.shape
    scales = x.new_empty([*tokens, _group_scales(k)] if scaling == "group" else tokens, dtype=torch.float32)
    return x.new_empty(*tokens, token_width(k), dtype=dtype), scales


def _quantize_fake(x: Tensor, dtype: torch.dtype, *options: Any) -> tuple[Tensor, Tensor]:
    announce_trace()
    return _empty_tokens(x, dtype, *options)


def _quantize_in_python(x: Tensor, dtype: torch.dtype, *options: Any) -> tuple[Tensor, Tensor]:
    q, scales = _empty_tokens(x, dtype, *options)
    if x.numel() == 0:
        return q, scales.zero_()
    rows = x.detach().reshape(-1, x.shape[-1])
    flat_q, flat_scales = dispatch.a8_backend(x.device).quantize_tokens(rows, dtype, _scaling(*options))
    return flat_q.view(q.shape).detach(), flat_scales.view(scales.shape).detach()


def _operands(
    x: Tensor,
    token_scales: Tensor,
    extent: Tensor,
    codes: Tensor,
    scales: Tensor,
    channel_scales: Tensor | None,
    weight_type: str,
    bias: Tensor | None,
) -> PackedWeight:
    """Checks the arguments of `linear_a8`, and returns the weight among them."""
    w = PackedWeight(extent, codes, scales, None, None, channel_scales, None, weight_type)
    w.check()
    n, k, _ = extent.shape
    if x.dtype not in _ACTIVATIONS:
        raise TypeError(f"x has dtype {x.dtype}, expected int8 or float8_e4m3fn")
    check_activations(weight_type, _ACTIVATIONS[x.dtype])
    if x.dtype == torch.int8:
        check_exact_sum(weight_type, scales.shape[0], k)
    if x.ndim == 0 or x.shape[-1] != token_width(k):
        raise ValueError(
            f"x has shape {list(x.shape)}, but the weight takes {k} inputs, packed as {token_width(k)}"
        )
    expect("extent", extent, (n, k, 0), FLOAT_DTYPES)
    expect("bias", bias, (n,), (extent.dtype,))
    in_groups = token_scales.ndim == x.ndim and WEIGHT_TYPES[weight_type].bits == 8
    expect("token_scales", token_scales, (*x.shape[:-1], *[_group_scales(k)] * in_groups), (torch.float32,))
    for name, t in zip((*w._fields, "bias", "token_scales"), (*w, bias, token_scales), strict=True):
        if isinstance(t, Tensor) and t.device != x.device:
            raise ValueError(f"x is on {x.device}, but {name} is on {t.device}")
    return w


def _linear_in_python(x: Tensor, token_scales: Tensor, *rest: Any) -> Tensor:
    w, bias = _operands(x, token_scales, *rest), rest[-1]
    n, k, _ = w.extent.shape
    m = math.prod(x.shape[:-1])
    if m * n * k == 0:
        y = w.extent.new_zeros(*x.shape[:-1], n)
        return y if bias is None else y.add_(bias)
    backend = dispatch.w8a8_backend if WEIGHT_TYPES[w.weight_type].bits == 8 else dispatch.a8_backend
    token_scales = token_scales.reshape(m, *token_scales.shape[x.ndim - 1 :])
    with torch.autocast(x.device.type, enabled=False):
        y = backend(x.device).linear_a8(x.reshape(m, -1), token_scales, w, bias)
    return y.view(*x.shape[:-1], n).detach()


def _linear_fake(x: Tensor, *rest: Any) -> Tensor:
    announce_trace()
    extent = _operands(x, *rest).extent
    return extent.new_empty(*x.shape[:-1], extent.shape[0])


def _linear_backward(ctx: Any, grad_y: Tensor) -> tuple:
    """Only the bias has a gradient."""
    *others, bias = ctx.needs_input_grad
    if any(others):
        raise NotImplementedError("qops::linear_a8 has a gradient for the bias alone, and none for a scale")
    return *(None for _ in others), grad_y.sum_to_size(grad_y.shape[-1]) if bias else None


_quantize_op = define(
    "qops::quantize_tokens(Tensor x, ScalarType dtype) -> (Tensor, Tensor)",
    _quantize_in_python,
    _quantize_fake,
    hands_back=True,
)
_scaled_op = define(
    "qops::quantize_scaled(Tensor x, ScalarType dtype, str scaling, float scale) -> (Tensor, Tensor)",
    _quantize_in_python,
    _quantize_fake,
    hands_back=True,
)
skip_autograd("quantize_tokens")
skip_autograd("quantize_scaled")
_linear_op = define(
    "qops::linear_a8(Tensor x, Tensor token_scales, Tensor extent, Tensor codes, Tensor scales, "
    "Tensor? channel_scales, str weight_type, Tensor? bias) -> Tensor",
    _linear_in_python,
    _linear_fake,
    hands_back=True,
    backward=_linear_backward,
)
