"""The Marlin calls of vLLM 0.35, which have a bias and no act-order."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from qops.compat import gptq_marlin
from qops.compat.gptq_marlin import ScalarType, awq_marlin_repack, marlin_permute_scales, scalar_types
from qops.formats.marlin import permute_scales

__all__ = [
    "ScalarType",
    "awq_marlin_repack",
    "gptq_marlin_repack",
    "marlin_gemm",
    "marlin_permute_bias",
    "marlin_permute_scales",
    "scalar_types",
]


def marlin_gemm(
    a: Tensor,
    c: Tensor | None,
    b_q_weight: Tensor,
    b_bias: Tensor | None,
    b_scales: Tensor,
    global_scale: Tensor | None,
    b_zeros: Tensor | None,
    workspace: Tensor | None,
    b_q_type: Any,
    size_m: int,
    size_n: int,
    size_k: int,
    use_atomic_add: bool = False,
    use_fp32_reduce: bool = False,
    is_zp_float: bool = False,
) -> Tensor:
    """a [M, K] times the weight, plus the bias from `marlin_permute_bias`, in `c` if that is given.

    An absent tensor may be None or empty. The workspace and the two reduction flags have no effect.
    """
    tables = b_scales, global_scale, b_zeros, None, None, b_bias
    w = gptq_marlin.weight_of(b_q_type, b_q_weight, *tables, is_zp_float, True, paired_rows=False)
    return gptq_marlin.multiply(a, c, w, size_m, size_n, size_k)


def gptq_marlin_repack(b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int) -> Tensor:
    """GPTQ's `qweight` as Marlin's tiles."""
    return gptq_marlin.gptq_marlin_repack(b_q_weight, None, size_k, size_n, num_bits)


def marlin_permute_bias(s: Tensor) -> Tensor:
    """A bias [..., N] in Marlin's order of channels."""
    return permute_scales(s.reshape(1, -1)).reshape(s.shape)
