"""The ops of `torch.ops.qops` for 8-bit activations: schemas, fakes and autograd.

Activations pass from `quantize_tokens` to `linear_a8` in the order of `layout.pack_tokens`. As with `linear`,
the CUDA library is the CUDA kernel of both, and hands back what it cannot serve.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from qops import dispatch
from qops.layout import PackedWeight, token_width
from qops.scheme import ACTIVATION_DTYPES, FLOAT_DTYPES, check_activations, check_exact_sum, expect

_SCHEMAS = {
    "quantize_tokens": "(Tensor x, ScalarType dtype) -> (Tensor, Tensor)",
    "linear_a8": "(Tensor x, Tensor token_scales, Tensor extent, Tensor codes, Tensor scales, "
    "Tensor? channel_scales, str weight_type, Tensor? bias) -> Tensor",
}
_ACTIVATIONS = {dtype: name for name, dtype in ACTIVATION_DTYPES.items()}

_library = torch.library.Library("qops", "FRAGMENT")
_private = torch.library.Library("_qops", "FRAGMENT")
for _name, _schema in _SCHEMAS.items():
    _library.define(_name + _schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _private.define(f"{_name}_in_python{_schema}")


def _quantize_fake(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"x has dtype {x.dtype}, expected float16, bfloat16 or float32")
    if dtype not in _ACTIVATIONS:
        raise TypeError(f"tokens are quantized to torch.int8 or torch.float8_e4m3fn, not {dtype}")
    if x.ndim == 0:
        raise ValueError("x has shape [], expected [..., K]")
    *tokens, k = x.shape
    return x.new_empty(*tokens, token_width(k), dtype=dtype), x.new_empty(tokens, dtype=torch.float32)


def _quantize_in_python(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    q, scales = _quantize_fake(x, dtype)
    if x.numel() == 0:
        return q, scales.zero_()
    flat_q, flat_scales = dispatch.a8_backend(x.device).quantize_tokens(x.reshape(-1, x.shape[-1]), dtype)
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
    expect("token_scales", token_scales, tuple(x.shape[:-1]), (torch.float32,))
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
    with torch.autocast(x.device.type, enabled=False):
        y = dispatch.a8_backend(x.device).linear_a8(x.reshape(m, -1), token_scales.reshape(m), w, bias)
    return y.view(*x.shape[:-1], n).detach()


def _linear_fake(x: Tensor, *rest: Any) -> Tensor:
    extent = _operands(x, *rest).extent
    return extent.new_empty(*x.shape[:-1], extent.shape[0])


for _name, _real, _fake in (
    ("quantize_tokens", _quantize_in_python, _quantize_fake),
    ("linear_a8", _linear_in_python, _linear_fake),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    _private.impl(f"{_name}_in_python", _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qops::{_name}", _fake, lib=_library)
