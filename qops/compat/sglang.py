"""The Marlin calls of SGLang 1.0. They differ from `qops.compat.gptq_marlin` in the order of FP4 scales."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from qops.compat.gptq_marlin import (
    ScalarType,
    awq_marlin_repack,
    gptq_marlin_repack,
    marlin_permute_scales,
    multiply,
    scalar_types,
    weight_of,
)

__all__ = [
    "ScalarType",
    "awq_marlin_repack",
    "gptq_marlin_gemm",
    "gptq_marlin_repack",
    "marlin_permute_scales",
    "scalar_types",
]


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
    """`qops.compat.gptq_marlin.gptq_marlin_gemm`, for FP4 scales whose rows are not interleaved."""
    tables = b_scales, global_scale, b_zeros, g_idx, perm
    w = weight_of(b_q_type, b_q_weight, *tables, None, is_zp_float, is_k_full, paired_rows=False)
    return multiply(a, c, w, size_m, size_n, size_k)
