"""Triton kernels on the packed layout, for a GPU that the CUDA library does not serve.

Tensor cores multiply x by the codes' own values, which every dtype holds exactly. Scales and offsets then act
on the float32 sums, so that none of them is rounded, whatever its size. Float32 x is multiplied as tf32.
The schemes that are one int32 sum have a kernel of their own, on int8 tensor cores.
"""

# Triton takes an annotation on a kernel's parameter as an instruction, so only constants have one.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from qops.backends import invariance
from qops.backends.triton.decode import decode_float, decode_scales, load_codes, to_int8
from qops.layout import BLOCK_K, TILE_N, PackedWeight, pack_tokens, token_width, unpack_tokens
from qops.scheme import PER_CHANNEL, TOKEN_GROUP, WEIGHT_TYPES, round_tokens, sums_exactly

# K is split until there are about this many programs, a few for each SM of a large GPU.
_TARGET_PROGRAMS = 512
_MIN_BLOCKS_PER_SPLIT = 8


@triton.jit
def _clear(ptr):
    tl.store(ptr, 0)


def build_a_kernel(device: torch.device) -> None:
    """Raises if Triton cannot compile for `device`: it may not know the GPU, or find no C compiler."""
    with torch.cuda.device(device):
        _clear.warmup(torch.int32, grid=(1,))


@triton.jit(do_not_specialize=["m", "groups", "blocks_per_group", "blocks_per_split"])
def _gemm(
    y_ptr,
    x_ptr,
    codes_ptr,
    scales_ptr,
    zeros_ptr,
    offsets_ptr,
    channel_scales_ptr,
    bias_ptr,
    token_scales_ptr,
    m,
    n,
    k,
    groups,
    blocks_per_group,
    blocks_per_split,
    WEIGHT_TYPE: tl.constexpr,
    BITS: tl.constexpr,
    INTEGER: tl.constexpr,
    GROUPS_PER_BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TOKEN_GROUP: tl.constexpr,
):
    """One split's share of 64 channels by BLOCK_M tokens, into y [splits, M, N].

    With a TOKEN_GROUP, a token has a scale for each run of that many inputs.
    """
    tiles, blocks, split = tl.cdiv(n, 64), tl.cdiv(k, 64), tl.program_id(1)
    tile = tl.program_id(0) % tiles
    tokens = (tl.program_id(0) // tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    channels = tile * 64 + tl.arange(0, 64)
    columns = tl.arange(0, 64)
    codes_ptr += tile.to(tl.int64) * blocks * (128 * BITS)

    total = tl.zeros((64, BLOCK_M), tl.float32)
    for step in range(blocks_per_split):
        # A block or a group past the last one meets only zeros in x, so it may read any that exists.
        block = split * blocks_per_split + step
        inputs = block * 64 + columns
        x_mask = (tokens < m)[None, :] & (inputs < k)[:, None]
        x = tl.load(x_ptr + tokens[None, :] * k + inputs[:, None], x_mask, other=0.0)
        codes = load_codes(codes_ptr + tl.minimum(block, blocks - 1) * (128 * BITS), BITS)
        for part in tl.static_range(GROUPS_PER_BLOCK):
            group = tl.minimum(block // blocks_per_group * GROUPS_PER_BLOCK + part, groups - 1)
            entries = group.to(tl.int64) * tiles * 64 + channels
            in_group = columns // (64 // GROUPS_PER_BLOCK) == part
            if not INTEGER:
                values = decode_float(codes, BITS)
            elif zeros_ptr is None:
                values = (codes - (1 << (BITS - 1))).to(tl.float32)
            else:
                values = (codes - tl.load(zeros_ptr + entries).to(tl.int32)[:, None]).to(tl.float32)
            values = tl.where(in_group[None, :], values, 0.0).to(x.dtype)
            scales = decode_scales(tl.load(scales_ptr + entries), WEIGHT_TYPE)
            sums = tl.dot(values, x, input_precision="tf32")
            if TOKEN_GROUP > 0:
                run = tl.minimum(block, blocks - 1) * 64 // TOKEN_GROUP
                sums *= tl.load(token_scales_ptr + tokens * tl.cdiv(k, TOKEN_GROUP) + run, tokens < m)[
                    None, :
                ]
            total += sums * scales[:, None]
            if offsets_ptr is not None:
                x_sums = tl.sum(tl.where(in_group[:, None], x.to(tl.float32), 0.0), axis=0)
                total += tl.load(offsets_ptr + entries).to(tl.float32)[:, None] * x_sums[None, :]

    if channel_scales_ptr is not None:
        total *= tl.load(channel_scales_ptr + channels)[:, None]
    if token_scales_ptr is not None and TOKEN_GROUP == 0:
        total *= tl.load(token_scales_ptr + tokens, tokens < m)[None, :]
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + channels, channels < n).to(tl.float32)
        total += tl.where(split == 0, bias, 0.0)[:, None]
    rows = split.to(tl.int64) * m + tokens
    y_mask = (tokens < m)[None, :] & (channels < n)[:, None]
    tl.store(y_ptr + rows[None, :] * n + channels[:, None], total, y_mask)


def linear(x: Tensor, w: PackedWeight, bias: Tensor | None, token_scales: Tensor | None) -> Tensor:
    if x.is_cpu and x.dtype == torch.bfloat16:  # Triton's interpreter cannot multiply bf16
        return linear(x.float(), w, bias, token_scales).to(x.dtype)
    if w.order is not None:
        x = F.pad(x, (0, 1))[:, w.order]  # -1 picks the added zero
    (m, k), n, kind = x.shape, w.extent.shape[0], WEIGHT_TYPES[w.weight_type]

    # 128 tokens of float32 would not fit in the 99 KB of shared memory that some GPUs have.
    rows = invariance.tile_rows(m)
    block_m = 16 if rows <= 32 else 64 if rows <= 256 or x.dtype == torch.float32 else 128
    programs, blocks = triton.cdiv(m, block_m) * triton.cdiv(n, TILE_N), triton.cdiv(k, BLOCK_K)
    most_splits = 1 if invariance.required else _TARGET_PROGRAMS // programs
    splits = max(min(most_splits, blocks // _MIN_BLOCKS_PER_SPLIT), 1)
    steps = triton.cdiv(blocks, splits)
    group_size = blocks * BLOCK_K if w.group_size == PER_CHANNEL else w.group_size

    y = x.new_empty(splits, m, n, dtype=x.dtype if splits == 1 else torch.float32)
    operands = x, w.codes, w.scales, w.zeros, w.offsets, w.channel_scales, bias, token_scales
    with torch.cuda.device_of(x):
        _gemm[programs, splits](
            y,
            *(None if t is None else t.contiguous() for t in operands),
            m,
            n,
            k,
            groups=w.scales.shape[0],
            blocks_per_group=triton.cdiv(group_size, BLOCK_K),
            # Under NumPy 2.4, the interpreter of Triton 3.6 can loop over a constant range only.
            blocks_per_split=tl.constexpr(steps) if x.is_cpu else steps,
            WEIGHT_TYPE=w.weight_type,
            BITS=kind.bits,
            INTEGER=kind.integer,
            GROUPS_PER_BLOCK=triton.cdiv(BLOCK_K, group_size),
            BLOCK_M=block_m,
            TOKEN_GROUP=TOKEN_GROUP if token_scales is not None and token_scales.ndim == 2 else 0,
        )
    return y[0] if splits == 1 else y.sum(0).to(x.dtype)


@triton.jit
def _quantize_int8(q_ptr, scales_ptr, x_ptr, K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """One token, from K floats to WIDTH packed int8 values."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x_ptr += token * K
    # Magnitudes order as their bits do, and there a NaN comes out on top instead of being passed over.
    peaks = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, K, BLOCK):
        x = tl.load(x_ptr + start + columns, start + columns < K, other=0.0).to(tl.float32)
        peaks = tl.maximum(peaks, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    scale = tl.div_rn(tl.max(peaks).to(tl.float32, bitcast=True), 127.0)
    tl.store(scales_ptr + token, scale)

    divisor = tl.where(scale == 0, 1.0, scale)
    for start in range(0, WIDTH, BLOCK):
        x = tl.load(x_ptr + start + columns, start + columns < K, other=0.0).to(tl.float32)
        q = to_int8(tl.div_rn(x, divisor), -127.0)
        packed = q.reshape(BLOCK // 32, 2, 16).permute(0, 2, 1).reshape(BLOCK)
        tl.store(q_ptr + token * WIDTH + start + columns, packed, start + columns < WIDTH)


@triton.jit(do_not_specialize=["m"])
def _gemm_int8(
    y_ptr,
    x_ptr,
    token_scales_ptr,
    codes_ptr,
    scales_ptr,
    channel_scales_ptr,
    bias_ptr,
    m,
    n,
    K: tl.constexpr,
    BITS: tl.constexpr,
    QQQ_GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    """64 channels by BLOCK_M tokens, summed in int32. A QQQ_GROUP of 0 means one scale a channel."""
    BLOCKS: tl.constexpr = (K + 63) // 64
    WIDTH: tl.constexpr = (K + 127) // 128 * 128
    tiles = tl.cdiv(n, 64)
    tile = tl.program_id(0) % tiles
    tokens = (tl.program_id(0) // tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    channels = tile * 64 + tl.arange(0, 64)
    columns = tl.arange(0, 64)
    codes_ptr += tile.to(tl.int64) * BLOCKS * (128 * BITS)

    sums = tl.zeros((64, BLOCK_M), tl.int32)
    for block in range(BLOCKS):
        x_ptrs = x_ptr + tokens[None, :] * WIDTH + (block * 64 + columns)[:, None]
        x = tl.load(x_ptrs, (tokens < m)[None, :], other=0)
        values = (load_codes(codes_ptr + block * (128 * BITS), BITS) - (1 << (BITS - 1))).reshape(64, 2, 32)
        if QQQ_GROUP > 0:
            groups = tl.minimum(block * 64 + 32 * tl.arange(0, 2), K - 1) // QQQ_GROUP
            scales = tl.load(scales_ptr + groups[None, :] * (tiles * 64) + channels[:, None])
            values = to_int8(values.to(tl.float32) * scales.to(tl.float32)[:, :, None], -128.0)
        in_x_order = values.to(tl.int8).reshape(64, 2, 2, 16).permute(0, 1, 3, 2).reshape(64, 64)
        sums = tl.dot(in_x_order, x, sums, out_dtype=tl.int32)

    total = sums.to(tl.float32) * tl.load(token_scales_ptr + tokens, tokens < m)[None, :]
    if QQQ_GROUP == 0:
        total *= tl.load(scales_ptr + channels).to(tl.float32)[:, None]
    if channel_scales_ptr is not None:
        total *= tl.load(channel_scales_ptr + channels)[:, None]
    if bias_ptr is not None:
        total += tl.load(bias_ptr + channels, channels < n).to(tl.float32)[:, None]
    y_mask = (tokens < m)[None, :] & (channels < n)[:, None]
    tl.store(y_ptr + tokens[None, :] * n + channels[:, None], total, y_mask)


def quantize_tokens(x: Tensor, dtype: torch.dtype, scaling: str | float = "token") -> tuple[Tensor, Tensor]:
    if dtype != torch.int8 or scaling != "token":  # Triton has no e4m3 before sm_89
        q, scales = round_tokens(x, dtype, scaling)
        return pack_tokens(q), scales
    (m, k), width = x.shape, token_width(x.shape[1])
    q, scales = x.new_empty(m, width, dtype=dtype), x.new_empty(m, dtype=torch.float32)
    with torch.cuda.device_of(x):
        _quantize_int8[m,](q, scales, x.contiguous(), K=k, WIDTH=width, BLOCK=1024)
    return q, scales


def linear_a8(x: Tensor, token_scales: Tensor, w: PackedWeight, bias: Tensor | None) -> Tensor:
    m, (n, k, _), dtype = len(x), w.extent.shape, w.extent.dtype
    if x.dtype != torch.int8 or token_scales.ndim == 2 or not sums_exactly(w.weight_type, len(w.scales)):
        return linear(unpack_tokens(x, k).to(dtype), w, bias, token_scales)  # any float dtype holds x exactly

    block_m = 16 if m <= 32 else 64 if m <= 256 else 128
    group_size = k if w.group_size == PER_CHANNEL else w.group_size
    y = x.new_empty(m, n, dtype=torch.float32 if x.is_cpu else dtype)  # the interpreter truncates to bf16
    operands = x, token_scales, w.codes, w.scales, w.channel_scales, bias
    with torch.cuda.device_of(x):
        _gemm_int8[triton.cdiv(m, block_m) * triton.cdiv(n, TILE_N),](
            y,
            *(None if t is None else t.contiguous() for t in operands),
            m,
            n,
            K=k,
            BITS=WEIGHT_TYPES[w.weight_type].bits,
            QQQ_GROUP=group_size if w.weight_type == "qqq" else 0,
            BLOCK_M=block_m,
            enable_fp_fusion=False,
        )
    return y.to(dtype)
