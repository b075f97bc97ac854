"""`QuantizedTokens`: activations that are already in 8 bits, in a form that a linear layer takes."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.layout import pack_tokens, unpack_tokens
from qops.ops import a8
from qops.ops.derivatives import is_transformed
from qops.scheme import ACTIVATION_DTYPES, FLOAT_DTYPES
from qops.tensor.core import MarlinQTensor
from qops.tensor.products import operand_of


class QuantizedTokens:
    """int8 or float8_e4m3fn `values` [..., K], each row of which is multiplied by its entry of `scales`.

    `scales` is [...], [..., 1] or a single number for all. Pass the object in place of x to `F.linear`, or to
    any `nn.Linear` with a quantized weight. The values are put into the kernels' order once, here.
    """

    def __init__(self, values: Tensor, scales: Tensor) -> None:
        if values.dtype not in ACTIVATION_DTYPES.values():
            raise TypeError(f"values has dtype {values.dtype}, expected int8 or float8_e4m3fn")
        if scales.dtype not in FLOAT_DTYPES:
            raise TypeError(f"scales has dtype {scales.dtype}, expected float16, bfloat16 or float32")
        tokens = values.shape[:-1]
        if values.ndim == 0 or (scales.numel() != 1 and scales.shape not in (tokens, (*tokens, 1))):
            raise ValueError(
                f"expected values [..., K] and a scale for each row, "
                f"got {list(values.shape)} and {list(scales.shape)}"
            )
        if values.device != scales.device:
            raise ValueError(f"values is on {values.device}, but scales is on {scales.device}")
        self.shape, self._packed = values.shape, pack_tokens(values)
        self.scales = scales.detach().float().flatten().expand(math.prod(tokens)).contiguous().view(tokens)

    @classmethod
    def from_float(cls, x: Tensor, dtype: torch.dtype = torch.int8) -> QuantizedTokens:
        """Rounds each token of `x` [..., K] as a W4A8 layer does. No gradient flows back through it."""
        tokens = object.__new__(cls)
        tokens._packed, tokens.scales = a8.quantize_tokens(x, dtype)
        tokens.shape = x.shape
        return tokens

    @property
    def values(self) -> Tensor:
        """A copy of the 8-bit values, in their natural order."""
        return unpack_tokens(self._packed, self.shape[-1])

    def __repr__(self) -> str:
        packed = self._packed
        return f"QuantizedTokens(shape={list(self.shape)}, dtype={packed.dtype}, device='{packed.device}')"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _linear(*args, **(kwargs or {})) if func is F.linear else NotImplemented


def _linear(input: QuantizedTokens, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not isinstance(input, QuantizedTokens) or not isinstance(weight, MarlinQTensor) or weight.transposed:
        raise TypeError("QuantizedTokens must be the input of a linear layer with a quantized [N, K] weight")
    w, q = operand_of(weight), input._packed
    if input.shape[-1] != (k := w.extent.shape[1]):
        raise ValueError(f"x has shape {list(input.shape)}, but the weight takes {k} inputs")
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        w, bias = w._replace(extent=w.extent.to(dtype)), None if bias is None else bias.to(dtype)
    if bias is not None and is_transformed():
        return a8.linear_quantized(q, input.scales, w, None, weight.scheme.activations) + bias
    return a8.linear_quantized(q, input.scales, w, bias, weight.scheme.activations)
