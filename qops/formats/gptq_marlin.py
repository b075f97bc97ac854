"""gptq_marlin, the layout in which vLLM and SGLang hold weights: Marlin's tiles, with more types of code."""

from __future__ import annotations

import torch
from torch import Tensor

from qops.formats.fields import unpack_fields
from qops.formats.marlin import STEP_K, covering_scheme, infer_groups, permute_scales, untile_codes
from qops.scheme import FLOAT_DTYPES, WEIGHT_TYPES, PlainWeight, Scheme, expect

# That kernel moves a small float's fields into a 16-bit float and leaves the difference of their exponent
# biases to the scales, which the caller has multiplied by two to these powers.
_FP8_EXPONENTS = {torch.float16: 8, torch.bfloat16: 120}
_NVFP4_EXPONENTS = {torch.float16: 7, torch.bfloat16: 119}
_MX_GROUP = 32


def read_gptq_marlin(
    weight_type: str,
    b_q_weight: Tensor,
    b_scales: Tensor,
    global_scale: Tensor | None = None,
    b_zeros: Tensor | None = None,
    g_idx: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    paired_rows: bool = True,
) -> PlainWeight:
    """The weight with its inputs in stored order, which is sorted by group. It reads no value on the host.

    `weight_type` is "int4", "int8", "fp8" or "fp4"; the group size tells the two FP4 standards apart.
    `dtype`, that of the activations, says how a float32 `global_scale` was multiplied. `paired_rows` is the
    order of FP4 scales that vLLM 0.11 has.
    """
    if b_q_weight.ndim != 2 or b_scales.ndim != 2:
        raise ValueError(
            f"expected matrices, got b_q_weight {list(b_q_weight.shape)} and b_scales {list(b_scales.shape)}"
        )
    k, (groups, n) = STEP_K * b_q_weight.shape[0], b_scales.shape
    if weight_type == "fp4":
        weight_type = _fp4_standard(k, groups)
    kind = WEIGHT_TYPES[weight_type]
    expect("b_q_weight", b_q_weight, (k // STEP_K, n * kind.bits // 2), (torch.int32,))
    expect("g_idx", g_idx, (k,), (torch.int32, torch.int64))
    if (global_scale is not None) != (weight_type == "nvfp4"):
        raise ValueError(f"nvfp4 weights, and only they, need a global_scale; these are {weight_type}")
    codes = untile_codes(b_q_weight, kind.bits)

    if kind.group_size:
        scheme, scales = Scheme(weight_type, kind.group_size), _fp4_scales(weight_type, b_scales, paired_rows)
    elif weight_type == "fp8" and b_scales.element_size() == 1:  # MXFP8
        expect("b_scales", b_scales, (k // _MX_GROUP, n), (torch.uint8, torch.float8_e8m0fnu))
        scheme, scales = Scheme("fp8", _MX_GROUP), _scale_bytes(b_scales).view(torch.float8_e8m0fnu).float()
    else:
        expect("b_scales", b_scales, (groups, n), FLOAT_DTYPES)
        scheme, scales = covering_scheme(weight_type, k, groups), permute_scales(b_scales)
        if g_idx is None:
            scheme, g_idx = infer_groups(weight_type, k, scales)
        if weight_type == "fp8":
            scales = _undo_exponent("b_scales", scales, scales.dtype, _FP8_EXPONENTS)

    zeros = offsets = channel_scales = None
    if global_scale is not None:
        expect("global_scale", global_scale.flatten(), (1,), FLOAT_DTYPES)
        made_for = dtype if global_scale.dtype == torch.float32 else global_scale.dtype
        channel_scales = _undo_exponent("global_scale", global_scale.flatten(), made_for, _NVFP4_EXPONENTS)
        channel_scales = channel_scales.expand(n)
    if b_zeros is not None and b_zeros.is_floating_point():
        expect("b_zeros", b_zeros, (groups, n), FLOAT_DTYPES)
        offsets = ((kind.midpoint - permute_scales(b_zeros).float()) * scales).t()
    elif b_zeros is not None:
        expect("b_zeros", b_zeros, (groups, n * kind.bits // 32), (torch.int32,))
        # Unlike scales, a single row of integer zeros is in the grouped order too.
        zeros = permute_scales(unpack_fields(b_zeros, kind.bits, axis=1, interleave=True), grouped=True).t()
    return PlainWeight(scheme, codes, scales.t(), zeros, offsets, channel_scales, g_idx)


def _fp4_standard(k: int, groups: int) -> str:
    if k not in (16 * groups, 32 * groups):
        raise ValueError(f"FP4 groups are 16 or 32 inputs, but b_scales has {groups} rows for K = {k}")
    return "nvfp4" if k == 16 * groups else "mxfp4"


def _scale_bytes(b_scales: Tensor, paired_rows: bool = False) -> Tensor:
    """Byte scales [G, N] in the plain order. Of every four, the middle two are stored swapped.

    With `paired_rows`, each two rows are also interleaved in runs of 8.
    """
    (groups, n), rows = b_scales.shape, 1 + paired_rows
    if groups % rows:
        raise ValueError(f"FP4 scales are stored in pairs of rows, but b_scales has {groups}")
    stored = b_scales.view(torch.uint8).reshape(groups // rows, n // 8, rows, 2, 2, 2)
    return permute_scales(stored.permute(0, 2, 1, 3, 5, 4).reshape(groups, n), grouped=True)


def _fp4_scales(weight_type: str, b_scales: Tensor, paired_rows: bool) -> Tensor:
    """The standard's scale bytes [G, N]."""
    expect("b_scales", b_scales, b_scales.shape, (torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu))
    scales = _scale_bytes(b_scales, paired_rows)
    if weight_type == "mxfp4":
        return scales
    # A byte is the exponent and the top 3 mantissa bits of fp16(128 * scale): its exponent is E4M3's plus 15.
    exponent = (scales >> 3).int() - 15
    subnormal = (scales & 7 | 8) >> (1 - exponent).clamp(min=0)
    return torch.where(exponent > 0, scales - (15 << 3), subnormal.to(torch.uint8))


def _undo_exponent(name: str, scales: Tensor, dtype: torch.dtype | None, exponents: dict) -> Tensor:
    if dtype not in exponents:
        raise TypeError(f"{name} has dtype {scales.dtype}, which leaves open whether it is for fp16 or bf16")
    return scales.float() * 2.0 ** -exponents[dtype]
