"""A block of experts in Triton, for what the CUDA library does not take. Only the device reads the routing.

A *row* is one slot of one token. The rows' numbers are sorted by expert and cut into *jobs*, each of one
expert's rows, while the intermediates stay in the rows' own order. The host launches as many jobs as there
can be. As in the CUDA loops, an operand is the weight rounded once to the type of x.
"""

# Triton takes an annotation on a kernel's parameter as an instruction, so only constants have one.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qops.backends import invariance
from qops.backends.experts_block import Block
from qops.backends.triton.decode import decode_block, load_codes
from qops.layout import BLOCK_K, TILE_N, PackedWeight
from qops.scheme import PER_CHANNEL, WEIGHT_TYPES

_SUM_BLOCK = 1024


class _Jobs(NamedTuple):
    rows: Tensor  # sorted by their ids, so those without an expert lie at the two ends
    starts: Tensor  # [E + 1]: where in `rows` each expert's begin
    job_ends: Tensor  # [E]: the jobs of each expert and those before it
    experts: Tensor  # of each job, or E for one that is not needed
    height: int  # the most rows in a job


@triton.jit
def _grouped_gemm(
    y_ptr,
    x_ptr,
    codes_ptr,
    scales_ptr,
    zeros_ptr,
    offsets_ptr,
    channel_scales_ptr,
    order_ptr,
    bias_ptr,
    weights_ptr,
    rows_ptr,
    starts_ptr,
    job_ends_ptr,
    experts_ptr,
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ROWS_PER_INPUT: tl.constexpr,
    WEIGHT_TYPE: tl.constexpr,
    BITS: tl.constexpr,
    INTEGER: tl.constexpr,
    WEIGHS_BIAS: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    """64 channels of one job's rows, into the float32 y [rows, N]. Other rows of y are left as they are."""
    TILES: tl.constexpr = (N + 63) // 64
    BLOCKS: tl.constexpr = (COLUMNS + 63) // 64
    GROUPS: tl.constexpr = (COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE
    GROUPS_PER_BLOCK: tl.constexpr = (63 + GROUP_SIZE) // GROUP_SIZE
    job, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    expert = tl.load(experts_ptr + job)
    if expert == E:
        return
    start, end = tl.load(starts_ptr + expert), tl.load(starts_ptr + expert + 1)
    first_job = tl.load(job_ends_ptr + expert) - tl.cdiv(end - start, BLOCK_M)
    places = start + (job - first_job) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_row = places < end
    rows = tl.load(rows_ptr + places, is_row, other=0)
    channels = tile * 64 + tl.arange(0, 64)
    x_ptrs = x_ptr + (rows // ROWS_PER_INPUT)[None, :] * K
    codes_ptr += (expert * TILES + tile) * BLOCKS * (128 * BITS)

    total = tl.zeros((64, BLOCK_M), tl.float32)
    for block in range(BLOCKS):
        inputs = block * 64 + tl.arange(0, 64)
        is_input = inputs < COLUMNS
        if order_ptr is not None:
            inputs = tl.load(order_ptr + expert * COLUMNS + inputs, is_input, other=-1)
            is_input = (inputs >= 0) & (inputs < K)
        x = tl.load(x_ptrs + inputs[:, None], is_input[:, None] & is_row[None, :], other=0.0)
        # A group past the last one meets only zeros in x, so it may read any that exists.
        groups = tl.minimum(block * 64 // GROUP_SIZE + tl.arange(0, GROUPS_PER_BLOCK), GROUPS - 1)
        entries = (expert * GROUPS + groups)[None, :, None] * (TILES * 64) + channels[:, None, None]
        codes = load_codes(codes_ptr + block * (128 * BITS), BITS)
        w = decode_block(codes, scales_ptr, zeros_ptr, offsets_ptr, entries, WEIGHT_TYPE, BITS, INTEGER)
        total = tl.dot(w.reshape(64, 64).to(x.dtype), x, total, input_precision="tf32")

    if channel_scales_ptr is not None:
        total *= tl.load(channel_scales_ptr + expert * (TILES * 64) + channels)[:, None]
    if weights_ptr is not None and not WEIGHS_BIAS:
        total *= tl.load(weights_ptr + rows).to(tl.float32)[None, :]
    if bias_ptr is not None:
        total += tl.load(bias_ptr + expert * N + channels, channels < N).to(tl.float32)[:, None]
    if weights_ptr is not None and WEIGHS_BIAS:
        total *= tl.load(weights_ptr + rows).to(tl.float32)[None, :]
    tl.store(y_ptr + rows[None, :] * N + channels[:, None], total, is_row[None, :] & (channels < N)[:, None])


@triton.jit
def _sum_slots(
    y_ptr, results_ptr, ids_ptr, E: tl.constexpr, N: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr
):
    """BLOCK channels of one token. A row without an expert was never written."""
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in range(SLOTS):
        row = token * SLOTS + slot
        expert = tl.load(ids_ptr + row)
        total += tl.load(
            results_ptr + row * N + channels, (channels < N) & (expert >= 0) & (expert < E), other=0.0
        )
    tl.store(y_ptr + token * N + channels, total, channels < N)


def _plan(ids: Tensor, count: int) -> _Jobs:
    total = ids.numel()
    height = 16 if invariance.tile_rows(total // count) <= 16 else 64
    keys, rows = ids.flatten().sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(count + 1, dtype=keys.dtype, device=keys.device))
    job_ends = ((starts.diff() + (height - 1)) // height).cumsum(0)
    jobs = torch.arange(
        min(total, total // height + count), device=keys.device
    )  # an expert's last may be short
    return _Jobs(rows, starts, job_ends, torch.searchsorted(job_ends, jobs, right=True), height)


def _multiply(
    x: Tensor, w: PackedWeight, bias: Tensor | None, weights: Tensor | None, weighs_bias: bool, jobs: _Jobs
) -> Tensor:
    """Each row's float32 product with its expert. `x` has a vector for each token, or for each row."""
    if x.is_cpu and x.dtype == torch.bfloat16:  # Triton's interpreter cannot multiply bf16
        x = x.float()
    (count, n, k, _), kind = w.extent.shape, WEIGHT_TYPES[w.weight_type]
    y = x.new_empty(len(jobs.rows), n, dtype=torch.float32)
    operands = x, w.codes, w.scales, w.zeros, w.offsets, w.channel_scales, w.order, bias, weights, *jobs[:-1]
    _grouped_gemm[len(jobs.experts) * triton.cdiv(n, TILE_N),](
        y,
        *(None if t is None else t.contiguous() for t in operands),
        E=count,
        N=n,
        K=k,
        COLUMNS=w.columns,
        GROUP_SIZE=max(w.columns, BLOCK_K) if w.group_size == PER_CHANNEL else w.group_size,
        ROWS_PER_INPUT=len(y) // len(x),
        WEIGHT_TYPE=w.weight_type,
        BITS=kind.bits,
        INTEGER=kind.integer,
        WEIGHS_BIAS=weighs_bias,
        BLOCK_M=jobs.height,
    )
    return y


def experts(x: Tensor, ids: Tensor, weights: Tensor, block: Block) -> Tensor:
    (tokens, size), ids = x.shape, ids.contiguous()
    before, after = (weights, None) if block.weight_input else (None, weights)
    y = x.new_empty(
        tokens, size, dtype=torch.float32 if x.is_cpu else x.dtype
    )  # the interpreter truncates to bf16
    with torch.cuda.device_of(x):
        jobs = _plan(ids, block.num_experts)
        hidden = block.hidden(_multiply(x, block.gate_up, block.gate_up_bias, before, False, jobs)).to(
            x.dtype
        )
        results = _multiply(hidden, block.down, block.down_bias, after, True, jobs)
        _sum_slots[tokens, triton.cdiv(size, _SUM_BLOCK)](
            y, results, ids, E=block.num_experts, N=size, SLOTS=ids.shape[1], BLOCK=_SUM_BLOCK
        )
    return y.to(x.dtype)
