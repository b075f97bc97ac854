"""The packed layout in Triton: what its GEMMs decode with, and a GPU's `dequantize`."""

# Triton takes an annotation on a kernel's parameter as an instruction, so only constants have one.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from qops.layout import BLOCK_K, TILE_N, PackedWeight
from qops.scheme import PER_CHANNEL, WEIGHT_TYPES


@triton.jit
def load_codes(block_ptr, BITS: tl.constexpr):
    """The [64 channels, 64 inputs] codes of one block. The axes are those of `qops.layout`."""
    CHUNKS: tl.constexpr = BITS // 4
    words = tl.load(block_ptr + tl.arange(0, 512 * CHUNKS))
    # (chunk, strip and pair, t, span, row) to (channel, chunk and span, register, t, half)
    words = words.reshape(CHUNKS, 32, 4, 2, 2).permute(1, 4, 0, 3, 2).reshape(64, 2 * CHUNKS, 1, 4, 1)
    shifts = BITS * tl.arange(0, 16 // BITS)[:, None, None] + 16 * tl.arange(0, 2)[None, None, :]
    return ((words >> shifts[None, None, :, :, :]) & ((1 << BITS) - 1)).reshape(64, 64)


@triton.jit
def decode_float(codes, BITS: tl.constexpr):
    """E2M1 or E4M3 as float32, with no fp8 hardware: the fields move into an fp16, and its bias is undone."""
    SIGN: tl.constexpr = 1 << (BITS - 1)
    MANTISSA_BITS: tl.constexpr = 1 if BITS == 4 else 3
    EXPONENT_BIAS: tl.constexpr = 1 if BITS == 4 else 7
    half = (codes & SIGN) << (16 - BITS) | (codes & (SIGN - 1)) << (10 - MANTISSA_BITS)
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (1 << (15 - EXPONENT_BIAS))


@triton.constexpr_function
def _scale_type(weight_type):
    return str(WEIGHT_TYPES[weight_type].byte_scales)


@triton.jit
def decode_scales(stored, WEIGHT_TYPE: tl.constexpr):
    SCALES: tl.constexpr = _scale_type(WEIGHT_TYPE)
    if SCALES == "torch.float8_e4m3fn":
        scales = decode_float(stored.to(tl.int32), 8)
    elif SCALES == "torch.float8_e8m0fnu":  # a bare exponent, of which the lowest is subnormal in float32
        scales = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        scales = stored.to(tl.float32)
    return scales


@triton.jit
def to_int8(values, LOW: tl.constexpr):
    """Saturates, and rounds ties to even: adding 1.5 * 2**23 leaves the integer in a float32's low bits."""
    shifted = tl.minimum(tl.maximum(values, LOW), 127.0) + 12582912.0
    return shifted.to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def decode_block(
    codes,
    scales_ptr,
    zeros_ptr,
    offsets_ptr,
    entries,
    WEIGHT_TYPE: tl.constexpr,
    BITS: tl.constexpr,
    INTEGER: tl.constexpr,
):
    """A block's float32 [64, groups, inputs] weights, before channel scales. `entries` is [64, groups, 1]."""
    codes = codes.reshape(64, entries.shape[1], 64 // entries.shape[1])
    if not INTEGER:
        w = decode_float(codes, BITS)
    elif zeros_ptr is None:
        w = (codes - (1 << (BITS - 1))).to(tl.float32)
    else:
        w = (codes - tl.load(zeros_ptr + entries).to(tl.int32)).to(tl.float32)
    w *= decode_scales(tl.load(scales_ptr + entries), WEIGHT_TYPE)
    if WEIGHT_TYPE == "qqq":
        w = to_int8(w, -128.0).to(tl.float32)
    if offsets_ptr is not None:
        w += tl.load(offsets_ptr + entries).to(tl.float32)
    return w


@triton.jit(do_not_specialize=["n", "groups", "blocks_per_group"])
def _dequantize(
    w_ptr,
    codes_ptr,
    scales_ptr,
    zeros_ptr,
    offsets_ptr,
    channel_scales_ptr,
    n,
    k,
    groups,
    blocks_per_group,
    WEIGHT_TYPE: tl.constexpr,
    BITS: tl.constexpr,
    INTEGER: tl.constexpr,
    GROUPS_PER_BLOCK: tl.constexpr,
):
    """One block of 64 channels by 64 packed columns, by the same steps as `PlainWeight.dequantize`."""
    blocks = tl.cdiv(k, 64)
    tile, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    channels = tile * 64 + tl.arange(0, 64)
    group = tl.minimum(
        block // blocks_per_group * GROUPS_PER_BLOCK + tl.arange(0, GROUPS_PER_BLOCK), groups - 1
    )
    entries = group.to(tl.int64)[None, :, None] * (tl.cdiv(n, 64) * 64) + channels[:, None, None]

    codes = load_codes(codes_ptr + tl.program_id(0).to(tl.int64) * (128 * BITS), BITS)
    w = decode_block(codes, scales_ptr, zeros_ptr, offsets_ptr, entries, WEIGHT_TYPE, BITS, INTEGER)
    if channel_scales_ptr is not None:
        w *= tl.load(channel_scales_ptr + channels)[:, None, None]

    inputs = block * 64 + tl.arange(0, 64)
    mask = (channels < n)[:, None] & (inputs < k)[None, :]
    tl.store(w_ptr + channels.to(tl.int64)[:, None] * k + inputs[None, :], w.reshape(64, 64), mask)


def dequantize(w: PackedWeight, dtype: torch.dtype) -> Tensor:
    (n, k, _), kind, blocks = w.extent.shape, WEIGHT_TYPES[w.weight_type], triton.cdiv(w.columns, BLOCK_K)
    # The interpreter truncates to bf16.
    dense = w.codes.new_empty(n, w.columns, dtype=torch.float32 if w.codes.is_cpu else dtype)
    if dense.numel():
        group_size = blocks * BLOCK_K if w.group_size == PER_CHANNEL else w.group_size
        operands = w.codes, w.scales, w.zeros, w.offsets, w.channel_scales
        with torch.cuda.device_of(dense):
            _dequantize[triton.cdiv(n, TILE_N) * blocks,](
                dense,
                *(None if t is None else t.contiguous() for t in operands),
                n,
                w.columns,
                groups=len(w.scales),
                blocks_per_group=triton.cdiv(group_size, BLOCK_K),
                WEIGHT_TYPE=w.weight_type,
                BITS=kind.bits,
                INTEGER=kind.integer,
                GROUPS_PER_BLOCK=triton.cdiv(BLOCK_K, group_size),
                enable_fp_fusion=False,
            )
    if w.order is not None:  # far faster than if the kernel scattered its results
        dense = dense.gather(1, w.input_columns().expand(n, k))
    return dense.to(dtype)
