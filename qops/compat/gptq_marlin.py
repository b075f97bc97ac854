"""The gptq_marlin calls of SGLang and vLLM."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qops import ops
from qops.compat._shared import check_one_device, pack_sorted, write_result
from qops.formats.fields import fields_per_word, unpack_fields
from qops.formats.gptq_marlin import read_gptq_marlin
from qops.formats.marlin import permute_scales, tile_codes
from qops.scheme import FLOAT_DTYPES, PER_CHANNEL, PlainWeight, expect
from qops.tensor import MarlinQTensor, from_plain

__all__ = [
    "ScalarType",
    "awq_marlin_repack",
    "gptq_marlin_gemm",
    "gptq_marlin_repack",
    "marlin_permute_scales",
    "scalar_types",
    "to_qtensor",
]


@dataclass(frozen=True)
class ScalarType:
    """A type of code, with the fields and the `id` that it has in vLLM and SGLang."""

    exponent: int
    mantissa: int
    signed: bool = False
    bias: int = 0
    finite_values_only: bool = False
    nan_repr: int = 1  # 0: no NaN; 1: as in IEEE 754, and for integers; 2: all ones

    @property
    def size_bits(self) -> int:
        return self.exponent + self.mantissa + self.signed

    @property
    def id(self) -> int:
        low = self.exponent | self.mantissa << 8 | int(self.signed) << 16 | self.bias << 17
        return low | int(self.finite_values_only) << 49 | self.nan_repr << 50


class scalar_types:
    uint4 = ScalarType(0, 4)
    uint4b8 = ScalarType(0, 4, bias=8)
    uint8 = ScalarType(0, 8)
    uint8b128 = ScalarType(0, 8, bias=128)
    float8_e4m3fn = ScalarType(4, 3, signed=True, finite_values_only=True, nan_repr=2)
    float4_e2m1f = ScalarType(2, 1, signed=True, finite_values_only=True, nan_repr=0)


# By id: the weight type, and whether it takes zero points.
_TYPES = {
    scalar_types.uint4.id: ("int4", True),
    scalar_types.uint4b8.id: ("int4", False),
    scalar_types.uint8.id: ("int8", True),
    scalar_types.uint8b128.id: ("int8", False),
    scalar_types.float8_e4m3fn.id: ("fp8", False),
    scalar_types.float4_e2m1f.id: ("fp4", False),
}


def gptq_marlin_gemm(
    a: Tensor,
    c: Tensor | None,
    b_q_weight: Tensor,
    b_scales: Tensor,
    global_scale: Tensor | None,
    b_zeros: Tensor | None,
    g_idx: Tensor | None,
    perm: Tensor | None,
    workspace: Tensor | None,
    b_q_type: Any,
    size_m: int,
    size_n: int,
    size_k: int,
    is_k_full: bool = True,
    use_atomic_add: bool = False,
    use_fp32_reduce: bool = False,
    is_zp_float: bool = False,
) -> Tensor:
    """a [M, K] times the weight, in `c` if that is given. An absent tensor may be None or empty.

    Every call converts the weight; `to_qtensor` does that once. `g_idx` says all that `is_k_full` would, so
    that flag has no effect, and neither have the workspace and the two reduction flags.
    """
    plain, perm = _read(b_q_weight, b_scales, global_scale, b_zeros, g_idx, perm, b_q_type, is_zp_float)
    if c is not None and c.numel() == 0 and c.shape != (size_m, size_n):
        c = None
    check_one_device(a=a, b_q_weight=b_q_weight, c=c)
    expect("a", a, (size_m, size_k), FLOAT_DTYPES)
    n, k = plain.codes.shape
    if (size_n, size_k) != (n, k):
        raise ValueError(f"size_n and size_k are {size_n} and {size_k}, but the weight has {n} and {k}")
    y = ops.linear(a if perm is None else a[:, perm], pack_sorted(plain, a.dtype))
    return y if c is None else write_result("c", c, y)


def to_qtensor(
    b_q_weight: Tensor,
    b_scales: Tensor,
    global_scale: Tensor | None,
    b_zeros: Tensor | None,
    g_idx: Tensor | None,
    perm: Tensor | None,
    b_q_type: Any,
    *,
    dtype: torch.dtype,
    is_zp_float: bool = False,
) -> MarlinQTensor:
    """Converts the weight arguments of `gptq_marlin_gemm` once, for `F.linear` on `dtype` activations."""
    plain, perm = _read(b_q_weight, b_scales, global_scale, b_zeros, g_idx, perm, b_q_type, is_zp_float)
    if perm is not None:
        stored_at = perm.argsort()
        plain = replace(plain, codes=plain.codes[:, stored_at], group_index=plain.input_groups()[stored_at])
    return from_plain(plain, dtype)


def gptq_marlin_repack(
    b_q_weight: Tensor, perm: Tensor | None, size_k: int, size_n: int, num_bits: int
) -> Tensor:
    """GPTQ's `qweight` as Marlin's tiles. With `perm`, stored row i is input `perm[i]`."""
    count = fields_per_word(b_q_weight, num_bits)
    expect("b_q_weight", b_q_weight, (size_k // count, size_n), (torch.int32,))
    codes = unpack_fields(b_q_weight, num_bits, axis=0).t()
    if (perm := _present(perm)) is not None:
        expect("perm", perm, (size_k,), (torch.int32, torch.int64))
        codes = codes[:, perm]
    return tile_codes(codes, num_bits)


def awq_marlin_repack(b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int) -> Tensor:
    """AWQ's `qweight` as Marlin's tiles."""
    count = fields_per_word(b_q_weight, num_bits)
    expect("b_q_weight", b_q_weight, (size_k, size_n // count), (torch.int32,))
    return tile_codes(unpack_fields(b_q_weight, num_bits, axis=1, interleave=True).t(), num_bits)


def marlin_permute_scales(s: Tensor, size_k: int, size_n: int, group_size: int) -> Tensor:
    """Scales [G, N] in Marlin's order of channels."""
    if s.numel() % size_n:
        raise ValueError(f"s has shape {list(s.shape)}, but size_n is {size_n}")
    return permute_scales(s.reshape(-1, size_n), grouped=group_size != PER_CHANNEL and group_size < size_k)


def _present(t: Tensor | None) -> Tensor | None:
    return None if t is None or t.numel() == 0 else t


def _read(
    b_q_weight: Tensor,
    b_scales: Tensor,
    global_scale: Tensor | None,
    b_zeros: Tensor | None,
    g_idx: Tensor | None,
    perm: Tensor | None,
    b_q_type: Any,
    is_zp_float: bool,
) -> tuple[PlainWeight, Tensor | None]:
    """The weight in stored order, and the input that each of its columns holds if that is another order."""
    global_scale, b_zeros, g_idx, perm = map(_present, (global_scale, b_zeros, g_idx, perm))
    if g_idx is None or perm is None:
        g_idx = perm = None
    check_one_device(
        b_q_weight=b_q_weight,
        b_scales=b_scales,
        global_scale=global_scale,
        b_zeros=b_zeros,
        g_idx=g_idx,
        perm=perm,
    )
    if getattr(b_q_type, "id", None) not in _TYPES:
        raise ValueError(
            f"b_q_type is {b_q_type!r}: expected the ScalarType uint4, uint4b8, uint8, uint8b128, "
            "float8_e4m3fn or float4_e2m1f"
        )
    weight_type, takes_zeros = _TYPES[b_q_type.id]
    if takes_zeros != (b_zeros is not None):
        raise ValueError(f"uint4 and uint8 weights, and only they, need b_zeros; b_q_type is {b_q_type!r}")
    plain = read_gptq_marlin(
        weight_type, b_q_weight, b_scales, global_scale, b_zeros, g_idx, is_zp_float=is_zp_float
    )
    expect("perm", perm, plain.codes.shape[1:], (torch.int32, torch.int64))
    if g_idx is not None and g_idx.is_cpu and not torch.compiler.is_compiling():  # a GPU call must not wait
        _check_groups(g_idx, len(b_scales))
    return plain, perm


def _check_groups(g_idx: Tensor, count: int) -> None:
    if g_idx[0] < 0 or g_idx[-1] >= count or (g_idx.diff() < 0).any():
        raise ValueError(f"g_idx must be sorted, and within the {count} rows of b_scales")
