"""`_qops::marlin_linear`: the product with a weight that lies in Marlin's layout, for `qops.compat`.

The CUDA library reads such a weight where it is. Everywhere else, and for the rare calls that the library
hands back, the weight is converted for that one call. Nothing is kept, and nothing waits for the device.
"""

from __future__ import annotations

import functools
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qops.formats.gptq_marlin import read_gptq_marlin
from qops.formats.marlin import permute_scales
from qops.formats.qqq import read_qqq
from qops.layout import PackedWeight, pack, pack_tokens
from qops.ops import a8, weight_only
from qops.ops.define import define, explain
from qops.scheme import FLOAT_DTYPES, MIN_GROUP_SIZE, PER_CHANNEL, PlainWeight, Scheme, expect


class ForeignWeight(NamedTuple):
    """The tensors that a Marlin kernel takes, all in that kernel's own orders."""

    weight_type: str  # "qqq", or as for `read_gptq_marlin`
    codes: Tensor
    scales: Tensor | None  # QQQ has none per channel
    zeros: Tensor | None = None  # packed integers, or floats
    outer_scales: Tensor | None = None  # NVFP4's global scale, or QQQ's for each channel
    perm: Tensor | None = None  # the input that each stored column holds
    g_idx: Tensor | None = None  # and its group
    bias: Tensor | None = None
    paired_rows: bool = False  # of FP4 scales
    whole_groups: bool = True  # a hint, which decides only the speed

    def read(self, dtype: torch.dtype) -> PlainWeight:
        """The weight, checked, with its inputs in stored order. `dtype` is that of the activations."""
        if self.weight_type == "qqq":
            assert self.outer_scales is not None
            return read_qqq(self.codes, self.outer_scales, self.scales)
        assert self.scales is not None
        tables = self.scales, self.outer_scales, self.zeros, self.g_idx
        plain = read_gptq_marlin(
            self.weight_type, self.codes, *tables, dtype=dtype, paired_rows=self.paired_rows
        )
        expect("perm", self.perm, plain.codes.shape[1:], (torch.int32, torch.int64))
        expect("b_bias", self.bias, plain.codes.shape[:1], FLOAT_DTYPES)
        return plain

    def check_groups(self) -> None:
        """Only on the CPU, since a GPU call must not wait."""
        g_idx, count = self.g_idx, 0 if self.scales is None else len(self.scales)
        if g_idx is None or not g_idx.is_cpu or torch.compiler.is_compiling():
            return
        if g_idx[0] < 0 or g_idx[-1] >= count or (g_idx.diff() < 0).any():
            raise ValueError(f"g_idx must be sorted, and within the {count} rows of b_scales")


def linear_into(y: Tensor, x: Tensor, w: ForeignWeight, token_scales: Tensor | None = None) -> None:
    """Sets y [..., N] to x [..., K] times the weight. For QQQ, x is int8 and has a float32 scale a token."""
    if x.requires_grad and torch.is_grad_enabled():
        return _convert(y, x, token_scales, *w, "" if torch.compiler.is_compiling() else "x needs a gradient")
    if torch.compiler.is_compiling():
        return _linear_op(y, x, token_scales, *w)
    try:
        return _linear_op(y, x, token_scales, *w)
    except (RuntimeError, ValueError) as error:
        refusal = error
    explain(refusal, _read, y, x, token_scales, *w)


def _read(y: Tensor, x: Tensor, token_scales: Tensor | None, *weight: Any) -> PlainWeight:
    """Checks the op's arguments, and returns the weight among them."""
    w = ForeignWeight(*weight)
    for name, t in zip(("y", "token_scales", *w._fields), (y, token_scales, *w), strict=True):
        if isinstance(t, Tensor) and t.device != x.device:
            raise ValueError(f"x is on {x.device}, but {name} is on {t.device}")
    plain = w.read(x.dtype)
    n, k = plain.codes.shape
    if x.ndim == 0 or x.shape[-1] != k:
        raise ValueError(f"x has shape {list(x.shape)}, but the weight takes {k} inputs")
    expect("x", x, x.shape, (torch.int8,) if w.weight_type == "qqq" else FLOAT_DTYPES)
    expect("y", y, (*x.shape[:-1], n), (*FLOAT_DTYPES, torch.float64))
    return plain


def _convert(y: Tensor, x: Tensor, token_scales: Tensor | None, *rest: Any) -> None:
    *weight, reason = rest
    w, plain = ForeignWeight(*weight), _read(y, x, token_scales, *weight)
    w.check_groups()
    if reason and x.is_cuda:
        _warn(reason.removeprefix("qops: "))
    if token_scales is not None:
        packed = _pack_sorted(plain, torch.float16)
        y.copy_(a8.linear_quantized(pack_tokens(x), token_scales.flatten(), packed))
    else:
        bias = None if w.bias is None else permute_scales(w.bias[None])[0].to(x.dtype)
        y.copy_(
            weight_only.linear(x if w.perm is None else x[..., w.perm], _pack_sorted(plain, x.dtype), bias)
        )


@functools.cache
def _warn(reason: str) -> None:
    warnings.warn(
        f"qops converts this weight from Marlin's layout in every call, which is slow, since {reason}. "
        "Convert it once instead, with MarlinLinear, to_qtensor or MarlinQTensor.from_qqq",
        stacklevel=2,
    )


def _pack_sorted(plain: PlainWeight, dtype: torch.dtype) -> PackedWeight:
    """`layout.pack` without a wait, for a weight whose `group_index` is sorted.

    Each group is cut into short runs, and its last run is padded. Only the device knows how many runs that
    makes, so there is room for the most that there can be, and the spare ones hold no input.
    """
    (n, k), count = plain.codes.shape, plain.scales.shape[1]
    if plain.group_index is None or plain.scheme.group_size == PER_CHANNEL:
        return pack(replace(plain, group_index=None), dtype)
    size, device = plain.scheme.type.group_size or MIN_GROUP_SIZE, plain.codes.device

    bounds = torch.searchsorted(plain.input_groups().contiguous(), torch.arange(count + 1, device=device))
    starts, ends = bounds[:-1], bounds[1:]
    runs = (ends - starts + size - 1) // size
    run_ends, run = runs.cumsum(0), torch.arange(k // size + count, device=device)
    group = torch.searchsorted(run_ends, run, right=True).clamp(max=count - 1)
    first_input = starts[group] + size * (run - (run_ends - runs)[group])
    inputs = first_input[:, None] + torch.arange(size, device=device)
    order = torch.where(inputs < ends[group, None], inputs, -1).flatten()

    scheme, codes = Scheme(plain.scheme.weight_type, size), plain.codes[:, order]
    padded = pack(
        replace(plain, scheme=scheme, codes=codes, group_index=None, **plain.group_columns(group)), dtype
    )
    return padded._replace(extent=padded.extent.new_empty(n, k, 0), order=order.int())


def _linear_in_python(y: Tensor, x: Tensor, token_scales: Tensor | None, *weight: Any) -> None:
    _convert(y, x, token_scales, *weight, "no CUDA kernel is loaded for it")


def _linear_fake(*arguments: Any) -> None:
    _read(*arguments)


_ARGUMENTS = (
    "Tensor(a!) y, Tensor x, Tensor? token_scales, str weight_type, Tensor codes, Tensor? scales, "
    "Tensor? zeros, Tensor? outer_scales, Tensor? perm, Tensor? g_idx, Tensor? bias, bool paired_rows, "
    "bool whole_groups"
)
_linear_op = define(f"_qops::marlin_linear({_ARGUMENTS}) -> ()", _linear_in_python, _linear_fake)
define(f"_qops::marlin_linear_in_python({_ARGUMENTS}, str reason) -> ()", _convert)
