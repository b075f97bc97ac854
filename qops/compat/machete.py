"""FastDeploy's Machete wrappers, on torch tensors.

A prepacked weight is the codes of `qops.layout`, shaped [N, words] so that it remembers N. Machete's [G, N]
scales and zero terms are already in that layout, so a product converts no weight.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qops import ops
from qops.backends import cuda
from qops.compat._shared import check_one_device
from qops.formats.fields import pack_fields, unpack_fields
from qops.formats.marlin import covering_scheme
from qops.layout import BLOCK_K, CHUNK_WORDS, TILE_N, PackedWeight, pack_codes, pack_tokens
from qops.ops import a8
from qops.scheme import ACTIVATION_DTYPES, FLOAT_DTYPES, MIN_GROUP_SIZE, PER_CHANNEL, expect

__all__ = [
    "check_machete_supports_shape",
    "get_pack_factor",
    "machete_mm",
    "machete_prepack_B",
    "machete_quantize_and_pack",
    "machete_supported_schedules",
    "machete_wint_mm",
    "pack_rows",
    "quantize_weights",
    "query_machete_supported_group_size",
]

_BITS = {"uint4b8": 4, "uint4": 4, "uint8b128": 8, "uint8": 8}
_UNBIASED = ("uint4", "uint8")
_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


def quantize_weights(w: Tensor, group_size: int | None, quant_type: str = "uint4b8") -> tuple[Tensor, Tensor]:
    """Rounds w [K, N] to int32 codes [K, N] and scales [G, N]. For every type, w = (code - midpoint) * scale.

    A `group_size` of -1 is per channel. With None, w is rounded as it is and the scales are a single 1.
    """
    midpoint = 1 << (_bits(quant_type) - 1)
    if not w.is_floating_point():
        raise TypeError(f"w has dtype {w.dtype}, expected a float type")
    if w.ndim != 2 or w.numel() == 0:
        raise ValueError(f"w has shape {list(w.shape)}, expected [K, N]")
    if not torch.compiler.is_compiling() and not w.isfinite().all():
        raise ValueError("w is not finite")
    (k, n), w = w.shape, w.detach()

    if group_size is None:
        scales = steps = w.new_ones(1)
    elif group_size > 0 or group_size == PER_CHANNEL:
        size = k if group_size == PER_CHANNEL else min(group_size, k)
        # Repeating the last row fills a short group without changing its extremes.
        low, high = torch.cat([w, w[-1].expand(-k % size, n)]).reshape(-1, size, n).aminmax(dim=1)
        # A GPU would multiply by the reciprocal of a Python number, and round differently.
        scales = torch.maximum(high.abs() / w.new_full((1,), midpoint - 1), low.abs() / midpoint)
        steps = scales.masked_fill(scales == 0, 1).repeat_interleave(size, dim=0)[:k]
    else:
        raise ValueError(f"group_size must be positive, -1 or None, got {group_size}")
    return (w / steps.float()).round().clamp(-midpoint, midpoint - 1).int() + midpoint, scales


def check_machete_supports_shape(in_features: int | None, out_featrues: int | None) -> bool:
    """Every shape runs here. The second name is FastDeploy's spelling."""
    return True


def query_machete_supported_group_size(in_features: int) -> int:
    """The group size that FastDeploy quantizes such a layer with."""
    return next((size for size in (128, 64) if in_features % size == 0), PER_CHANNEL)


def get_pack_factor(num_bits: int) -> int:
    """Codes to an int32 word."""
    if num_bits <= 0 or 32 % num_bits:
        raise ValueError(f"num_bits must divide 32, got {num_bits}")
    return 32 // num_bits


def pack_rows(q_w: Tensor, num_bits: int, size_k: int, size_n: int) -> Tensor:
    """Unsigned codes [K, N] as int32 [K / pack factor, N], which is GPTQ's `qweight`."""
    if num_bits not in (4, 8):
        raise ValueError(f"num_bits must be 4 or 8, got {num_bits}")
    expect("q_w", q_w, (size_k, size_n), (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8))
    if size_k % get_pack_factor(num_bits):
        raise ValueError(f"size_k must be a multiple of {get_pack_factor(num_bits)}, got {size_k}")
    if not torch.compiler.is_compiling() and (q_w.long() >> num_bits).any():
        raise ValueError(f"q_w spans {int(q_w.min())} to {int(q_w.max())}, beyond unsigned {num_bits} bits")
    return pack_fields(q_w, num_bits, axis=0)


def machete_prepack_B(
    B: Tensor, atype: torch.dtype, quant_type: str = "uint4b8", scale_type: str = ""
) -> Tensor:
    """Prepacks `pack_rows(...).T`, [N, K / pack factor]. One layout serves every `atype` and `scale_type`."""
    _check_activations("atype", atype)
    if B.ndim != 2:
        raise ValueError(f"B has shape {list(B.shape)}, expected [N, K / pack factor]")
    expect("B", B, B.shape, (torch.int32,))
    return _prepack(unpack_fields(B, _bits(quant_type), axis=1), _bits(quant_type))


def machete_quantize_and_pack(
    w: Tensor,
    atype: torch.dtype,
    quant_type: str = "uint4b8",
    scale_type: str = "",
    group_size: int | None = -1,
) -> tuple[Tensor, Tensor]:
    """The prepacked weight and the scales, in w's dtype, for w [K, N]."""
    _check_activations("atype", atype)
    codes, scales = quantize_weights(w, group_size, quant_type)
    if group_size is not None and scales.shape[0] > 1:
        _check_group_size(group_size)
    return _prepack(codes.t().to(torch.uint8), _bits(quant_type)), scales


def machete_supported_schedules() -> tuple[str, ...]:
    """The names that `scheduler` may take: the CUDA library's tiles, and none without that library."""
    return cuda.tile_names()


def machete_wint_mm(
    x: Tensor,
    w_prepack: Tensor,
    w_g_s: Tensor | None,
    w_g_zp: Tensor | None = None,
    w_ch_s: Tensor | None = None,
    w_tok_s: Tensor | None = None,
    weight_dtype: str = "uint4b8",
    group_size: int | None = -1,
    out_dtype: str = "",
    scheduler: str = "",
) -> Tensor:
    """x [..., K] times the weight (value * w_g_s + w_g_zp), and then times w_ch_s [N] and w_tok_s [M].

    "uint4" and "uint8" without a zero term subtract the midpoint, as their `quantize_weights` codes need.
    A `group_size` of -1 follows the shape of `w_g_s`. For int8 or fp8 `x`, the result is in the dtype of
    `w_g_s` (float16 without it) unless `out_dtype` names another.
    """
    _check_activations("x", x.dtype)
    check_one_device(x=x, w_prepack=w_prepack, w_g_s=w_g_s, w_g_zp=w_g_zp, w_ch_s=w_ch_s, w_tok_s=w_tok_s)
    if out_dtype and out_dtype not in _DTYPES:
        raise ValueError(f"unknown out_dtype {out_dtype!r}: expected one of {', '.join(_DTYPES)}")
    if x.ndim == 0 or w_prepack.ndim != 2:
        raise ValueError(
            f"expected x [..., K] and a prepacked weight, got {list(x.shape)} and {list(w_prepack.shape)}"
        )
    bits, n, k = _bits(weight_dtype), w_prepack.shape[0], x.shape[-1]

    eight_bit = x.dtype not in FLOAT_DTYPES
    scales = x.new_ones(1, dtype=torch.float16 if eight_bit else x.dtype) if w_g_s is None else w_g_s
    if scales.ndim == 1:
        scales = scales.expand(1, n) if scales.shape == (1,) else scales[None]
    expect("w_g_s", scales, (*scales.shape[:1], n), FLOAT_DTYPES)
    expect("w_g_zp", w_g_zp, scales.shape, FLOAT_DTYPES)
    if w_g_zp is not None and weight_dtype in _UNBIASED:  # the op subtracts the midpoint from every code
        w_g_zp = w_g_zp.float().add(scales, alpha=1 << (bits - 1))
    repeats = _runs_per_group(k, scales.shape[0], group_size)

    def table(t: Tensor) -> Tensor:
        return _pad_channels(
            t if repeats == 1 else t.repeat_interleave(repeats, 0)[: -(-k // MIN_GROUP_SIZE)]
        )

    w = PackedWeight(
        extent=x.new_empty(n, k, 0, dtype=_DTYPES.get(out_dtype, scales.dtype) if eight_bit else x.dtype),
        codes=_prepacked_codes(w_prepack, k, bits),
        scales=table(scales),
        zeros=None,
        offsets=None if w_g_zp is None else table(w_g_zp),
        channel_scales=None if w_ch_s is None else _pad_channels(_multipliers("w_ch_s", w_ch_s, (n,))),
        order=None,
        weight_type=f"int{bits}",
    )
    token_scales = None if w_tok_s is None else _multipliers("w_tok_s", w_tok_s, x.shape[:-1])
    scheduled = scheduler and not torch.compiler.is_compiling()  # compiled code runs outside any `with`
    if scheduled and scheduler not in (names := machete_supported_schedules()):
        raise ValueError(f"unknown scheduler {scheduler!r}: expected '' or one of {list(names)}")
    if eight_bit:
        if token_scales is None:
            token_scales = x.new_ones(x.shape[:-1], dtype=torch.float32)
        y = a8.linear_quantized(pack_tokens(x), token_scales, w)
    elif scheduled:
        with cuda.tuning(tile=scheduler):
            y = ops.linear(x, w, token_scales=token_scales)
    else:
        y = ops.linear(x, w, token_scales=token_scales)
    return y.to(_DTYPES[out_dtype]) if out_dtype else y


def machete_mm(
    x: Tensor,
    w_prepack: Tensor,
    w_g_s: Tensor | None = None,
    w_g_zp: Tensor | None = None,
    w_ch_s: Tensor | None = None,
    w_tok_s: Tensor | None = None,
    weight_dtype: str = "uint4b8",
    out_dtype: str = "",
    group_size: int | None = -1,
    scheduler: str = "",
) -> Tensor:
    """`machete_wint_mm`, with `out_dtype` before `group_size` as in FastDeploy's op."""
    return machete_wint_mm(
        x, w_prepack, w_g_s, w_g_zp, w_ch_s, w_tok_s, weight_dtype, group_size, out_dtype, scheduler
    )


def _bits(quant_type: str) -> int:
    if quant_type not in _BITS:
        raise ValueError(f"unknown weight type {quant_type!r}: expected one of {', '.join(_BITS)}")
    return _BITS[quant_type]


def _check_activations(name: str, dtype: torch.dtype) -> None:
    if dtype not in (*FLOAT_DTYPES, *ACTIVATION_DTYPES.values()):
        raise TypeError(f"{name} is {dtype}: expected float16, bfloat16, float32, int8 or float8_e4m3fn")


def _check_group_size(size: int) -> None:
    if size % MIN_GROUP_SIZE:
        raise ValueError(f"group_size must be -1 or a multiple of {MIN_GROUP_SIZE}, got {size}")


def _runs_per_group(k: int, groups: int, group_size: int | None) -> int:
    """1 if the op can take the groups as they are. Otherwise each goes in as this many of the smallest."""
    native = covering_scheme("int4", k, groups)
    if group_size is None or group_size == PER_CHANNEL:
        if native.groups(k) == groups:
            return 1
        group_size = k // groups
    if group_size <= 0 or -(-k // group_size) != groups:
        raise ValueError(f"w_g_s has {groups} rows, which does not fit K = {k} with group_size {group_size}")
    if native.group_size in (group_size, PER_CHANNEL):
        return 1
    _check_group_size(group_size)
    return group_size // MIN_GROUP_SIZE


def _prepack(codes: Tensor, bits: int) -> Tensor:
    n, words = codes.shape[0], pack_codes(codes, bits).flatten()
    return F.pad(words, (0, -words.shape[0] % n)).view(n, -1)


def _prepacked_codes(w_prepack: Tensor, k: int, bits: int) -> Tensor:
    """The inverse of `_prepack`'s change of shape."""
    n = w_prepack.shape[0]
    tiles, chunks = -(-n // TILE_N), -(-k // BLOCK_K) * bits // 4
    words = tiles * chunks * CHUNK_WORDS
    expect(f"w_prepack (for {bits} bits and x's {k} inputs)", w_prepack, (n, -(-words // n)), (torch.int32,))
    return w_prepack.flatten()[:words].view(tiles, chunks, CHUNK_WORDS)


def _pad_channels(t: Tensor) -> Tensor:
    padding = -t.shape[-1] % TILE_N
    return (F.pad(t, (0, padding)) if padding else t).contiguous()


def _multipliers(name: str, t: Tensor, shape: tuple[int, ...]) -> Tensor:
    if t.numel() != math.prod(shape):
        raise ValueError(f"{name} has shape {list(t.shape)}, expected {list(shape)}")
    return t.reshape(shape).float()
