"""The gptq_marlin calls of vLLM 0.11. `qops.compat.vllm` and `qops.compat.sglang` have today's."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qops.compat._shared import check_one_device, check_result, present
from qops.formats.fields import fields_per_word, unpack_fields
from qops.formats.marlin import STEP_K, permute_scales, tile_codes
from qops.ops.marlin import ForeignWeight, linear_into
from qops.scheme import FLOAT_DTYPES, PER_CHANNEL, expect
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
_TYPES: dict[int | None, tuple[str, bool]] = {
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

    `is_k_full=False` says that act-order groups are ragged, and changes only the speed. The workspace and
    the two reduction flags have no effect.
    """
    tables = b_scales, global_scale, b_zeros, g_idx, perm
    w = weight_of(b_q_type, b_q_weight, *tables, None, is_zp_float, is_k_full, paired_rows=True)
    return multiply(a, c, w, size_m, size_n, size_k)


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
    tables = b_scales, global_scale, b_zeros, g_idx, perm
    w = weight_of(b_q_type, b_q_weight, *tables, None, is_zp_float, False, paired_rows=True)
    check_one_device(
        b_q_weight=b_q_weight,
        b_scales=b_scales,
        global_scale=w.outer_scales,
        b_zeros=w.zeros,
        g_idx=w.g_idx,
        perm=w.perm,
    )
    plain = w.read(dtype)
    w.check_groups()
    if w.perm is not None:
        stored_at = w.perm.argsort()
        plain = replace(plain, codes=plain.codes[:, stored_at], group_index=plain.input_groups()[stored_at])
    return from_plain(plain, dtype)


def gptq_marlin_repack(
    b_q_weight: Tensor, perm: Tensor | None, size_k: int, size_n: int, num_bits: int
) -> Tensor:
    """GPTQ's `qweight` as Marlin's tiles. With `perm`, stored row i is input `perm[i]`."""
    count = fields_per_word(b_q_weight, num_bits)
    expect("b_q_weight", b_q_weight, (size_k // count, size_n), (torch.int32,))
    codes = unpack_fields(b_q_weight, num_bits, axis=0).t()
    if (perm := present(perm)) is not None:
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


def weight_of(
    b_q_type: Any,
    b_q_weight: Tensor,
    b_scales: Tensor,
    global_scale: Tensor | None,
    b_zeros: Tensor | None,
    g_idx: Tensor | None,
    perm: Tensor | None,
    b_bias: Tensor | None,
    is_zp_float: bool,
    is_k_full: bool,
    *,
    paired_rows: bool,
) -> ForeignWeight:
    """The weight among the arguments of any engine's call. The op checks its tensors."""
    kind = _TYPES.get(getattr(b_q_type, "id", None))
    if kind is None:
        raise ValueError(
            f"b_q_type is {b_q_type!r}: expected the ScalarType uint4, uint4b8, uint8, uint8b128, "
            "float8_e4m3fn or float4_e2m1f"
        )
    weight_type, takes_zeros = kind
    global_scale, b_zeros, g_idx, perm, b_bias = map(present, (global_scale, b_zeros, g_idx, perm, b_bias))
    if takes_zeros != (b_zeros is not None):
        raise ValueError(f"uint4 and uint8 weights, and only they, need b_zeros; b_q_type is {b_q_type!r}")
    if b_zeros is not None and b_zeros.is_floating_point() != bool(is_zp_float):
        raise TypeError(f"b_zeros has dtype {b_zeros.dtype}, but is_zp_float is {is_zp_float}")
    if g_idx is None or perm is None:
        g_idx = perm = None
    tables = b_scales, b_zeros, global_scale, perm, g_idx, b_bias
    return ForeignWeight(weight_type, b_q_weight, *tables, paired_rows, bool(is_k_full))


def multiply(a: Tensor, c: Tensor | None, w: ForeignWeight, size_m: int, size_n: int, size_k: int) -> Tensor:
    """The rest of any engine's call."""
    check_one_device(a=a, b_q_weight=w.codes, b_scales=w.scales)
    expect("a", a, (size_m, size_k), FLOAT_DTYPES)
    if w.scales is not None and w.codes.ndim == w.scales.ndim == 2:
        n, k = w.scales.shape[1], STEP_K * w.codes.shape[0]
        if (size_n, size_k) != (n, k):
            raise ValueError(f"size_n and size_k are {size_n} and {size_k}, but the weight has {n} and {k}")
    if c is None or (c.numel() == 0 and c.shape != (size_m, size_n)):
        c = a.new_empty((size_m, size_n))
    else:
        check_one_device(a=a, c=c)
        check_result("c", c, (size_m, size_n))
    linear_into(c, a, w)
    return c
