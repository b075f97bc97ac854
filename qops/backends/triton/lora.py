"""The LoRA ops as one Triton kernel: a matmul whose weight depends on the row.

It serves whatever the fused CUDA kernel does not take, and GPUs without the CUDA library.
A program has a tile of consecutive rows, and makes one masked pass for each adapter among them. So no sorting
is needed, and a prefill, whose sequences are long, takes one pass nearly everywhere.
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
from qops.backends.routing import Routing

# While there are fewer programs than this, several share the adapters of a tile.
_TARGET_PROGRAMS = 512


@triton.jit
def _slots_of(rows, m, slots_ptr, starts_ptr, ends_ptr, entries, slot_count):
    """The slot of each row, or `slot_count` for none. Without `slots_ptr`, a segment is its own slot."""
    if starts_ptr is None:
        entry = rows // (m // entries)
    else:
        entry = tl.full(rows.shape, -1, tl.int32)
        first = 0
        while first < entries:
            segments = first + tl.arange(0, 16)[None, :]
            starts = tl.load(starts_ptr + segments, segments < entries, other=0)
            ends = tl.load(ends_ptr + segments, segments < entries, other=0)
            inside = (starts <= rows[:, None]) & (rows[:, None] < ends)
            entry = tl.maximum(entry, tl.max(tl.where(inside, segments, -1), axis=1))
            first += 16
    routed = (rows < m) & (entry >= 0)
    slots = entry if slots_ptr is None else tl.load(slots_ptr + entry, routed, other=-1)
    return tl.where(routed & (slots >= 0) & (slots < slot_count), slots, slot_count).to(tl.int32)


@triton.jit
def _product(
    x_ptrs,
    w_ptrs,
    x_mask,
    w_mask,
    x_stride,
    rank,
    W_STRIDE: tl.constexpr,
    K: tl.constexpr,
    RANK_IS_K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    IN_FLOAT32: tl.constexpr,
):
    """The float32 product of rows [M, 1] and columns [1, N], given by their first elements."""
    total = tl.zeros((x_ptrs.shape[0], w_ptrs.shape[1]), tl.float32)
    PRECISION: tl.constexpr = "ieee" if w_ptrs.dtype.element_ty == tl.float32 else "tf32"
    # A mask that could change within 16 bytes would break up the loads, so the exact cut comes later.
    k = tl.minimum((rank + 7) // 8 * 8, K) if RANK_IS_K else K
    for first in range(0, K, BLOCK_K):
        if not RANK_IS_K or first < rank:
            inputs = first + tl.arange(0, BLOCK_K)
            offsets = inputs.to(tl.int64)
            x = tl.load(x_ptrs + offsets[None, :] * x_stride, x_mask & (inputs < k)[None, :], other=0.0)
            w = tl.load(w_ptrs + offsets[:, None] * W_STRIDE, w_mask & (inputs < k)[:, None], other=0.0)
            if IN_FLOAT32:
                x, w = x.to(tl.float32), w.to(tl.float32)
            if RANK_IS_K:
                x = tl.where((inputs < rank)[None, :], x, 0.0)
                w = tl.where((inputs < rank)[:, None], w, 0.0)
            total = tl.dot(x, w, total, input_precision=PRECISION)
    return total


@triton.jit(do_not_specialize=["m", "entries", "slot_count", "w_offset"])
def _routed_matmul(
    y_ptr,
    x_ptr,
    w_ptr,
    bias_ptr,
    ranks_ptr,
    scales_ptr,
    slots_ptr,
    starts_ptr,
    ends_ptr,
    m,
    entries,
    slot_count,
    w_offset,
    y_row_stride,
    y_stride,
    x_row_stride,
    x_stride,
    W_SLOT_STRIDE: tl.constexpr,
    W_ROW_STRIDE: tl.constexpr,
    W_STRIDE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    RANK_IS_K: tl.constexpr,
    ADD: tl.constexpr,
    IN_FLOAT32: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """y[row] (+)= scale * x[row] @ w[slot].T + bias. An int64 `w_ptr` holds the address of each slot's w."""
    if OVERLAP:  # programmatic dependent launch
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    tiles = tl.cdiv(N, BLOCK_N)
    first_column = tl.program_id(0) % tiles * BLOCK_N
    columns = (first_column + tl.arange(0, BLOCK_N)).to(tl.int64)[None, :]
    rows = tl.program_id(0) // tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    slots = _slots_of(rows, m, slots_ptr, starts_ptr, ends_ptr, entries, slot_count)
    x_ptrs = x_ptr + rows.to(tl.int64)[:, None] * x_row_stride
    y_ptrs = y_ptr + rows.to(tl.int64)[:, None] * y_row_stride + columns * y_stride

    slot, turn = tl.min(slots), 0
    while slot < slot_count:
        rank = tl.full((), K if RANK_IS_K else N, tl.int32)
        if ranks_ptr is not None:
            rank = tl.minimum(tl.load(ranks_ptr + slot), rank)
        if w_ptr.dtype.element_ty == tl.int64:
            rank = tl.where(tl.load(w_ptr + slot) == 0, 0, rank)
        if (turn % tl.num_programs(1) == tl.program_id(1)) & (rank > (0 if RANK_IS_K else first_column)):
            x_mask = (slots == slot)[:, None]
            w_mask = columns < (N if RANK_IS_K or ranks_ptr is None else rank)
            old = tl.load(y_ptrs, x_mask & w_mask).to(tl.float32) if ADD else 0.0
            w_offsets = columns * W_ROW_STRIDE
            if w_ptr.dtype.element_ty == tl.int64:
                address = tl.load(w_ptr + slot) + w_offset
                if address % 16 == 0:  # the arithmetic proves it to the compiler
                    w_ptrs = (address // 16 * 16).to(x_ptr.dtype) + w_offsets
                    total = _product(
                        x_ptrs,
                        w_ptrs,
                        x_mask,
                        w_mask,
                        x_stride,
                        rank,
                        W_STRIDE,
                        K,
                        False,
                        BLOCK_K,
                        IN_FLOAT32,
                    )
                else:
                    w_ptrs = address.to(x_ptr.dtype) + w_offsets
                    total = _product(
                        x_ptrs, w_ptrs, x_mask, w_mask, x_stride, rank, W_STRIDE, K, False, 16, IN_FLOAT32
                    )
            else:
                w_ptrs = w_ptr + slot.to(tl.int64) * W_SLOT_STRIDE + w_offsets
                total = _product(
                    x_ptrs,
                    w_ptrs,
                    x_mask,
                    w_mask,
                    x_stride,
                    rank,
                    W_STRIDE,
                    K,
                    RANK_IS_K,
                    BLOCK_K,
                    IN_FLOAT32,
                )
            if scales_ptr is not None:
                total *= tl.load(scales_ptr + slot)
            if bias_ptr is not None:
                total += tl.load(bias_ptr + columns, w_mask).to(tl.float32)
            tl.store(y_ptrs, old + total, x_mask & w_mask)
        slot = tl.min(tl.where(slots > slot, slots, slot_count))
        turn += 1


class _Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int


def _tile(m: int, n: int, k: int, wide: bool) -> _Tile:
    """Each fits the 99 KB of shared memory that some GPUs have, also with `wide` (float32) operands."""

    def block(size: int, limit: int) -> int:
        return min(max(triton.next_power_of_2(size), 16), limit)

    if k <= 256:  # an expand streams y, in tiles small enough that many are in flight
        tall = k > 16 and m > 32
        return _Tile(64 if tall else 32, block(n, 64), block(k, 64), warps=4 if tall else 2, stages=1)
    if n <= 16:  # a shrink streams x, and only short tiles make enough programs
        return _Tile(16, 16, 128, warps=2, stages=4)
    if n <= 256:
        return _Tile(16, block(n, 64), 64 if wide else 256, warps=4, stages=3)
    return _Tile(block(m, 64), 64, 32 if wide else 64, warps=4, stages=3)


def _launch(
    y: Tensor,
    x: Tensor,
    w: Tensor,
    routing: tuple[Tensor | None, Tensor | None, Tensor | None],
    *,
    ranks: Tensor | None = None,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    rank_is_k: bool = False,
    add: bool = True,
    w_strides: tuple[int, ...] | None = None,
    w_offset: int = 0,
) -> None:
    (m, k), n = x.shape, y.shape[1]
    entries = next(t.numel() for t in routing if t is not None)
    # Triton's interpreter cannot multiply bf16.
    in_float32 = x.dtype == torch.float32 or (x.is_cpu and x.dtype == torch.bfloat16)
    overlap = x.is_cuda and torch.version.hip is None and torch.cuda.get_device_capability(x.device) >= (9, 0)
    tile = _tile(invariance.tile_rows(m), n, k, in_float32)
    programs = triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n)
    turns = max(min(_TARGET_PROGRAMS // programs, len(w), entries, tile.m), 1)
    with torch.cuda.device_of(x):
        _routed_matmul[programs, turns](
            y,
            x,
            w,
            *(None if t is None else t.contiguous() for t in (bias, ranks, scales, *routing)),
            m,
            entries,
            len(w),
            w_offset,
            *y.stride(),
            *x.stride(),
            *(w_strides or w.stride()),
            N=n,
            K=k,
            RANK_IS_K=rank_is_k,
            ADD=add,
            IN_FLOAT32=in_float32,
            OVERLAP=overlap,
            BLOCK_M=tile.m,
            BLOCK_N=tile.n,
            BLOCK_K=tile.k,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **({"launch_pdl": True} if overlap else {}),
        )


def shrink(v: Tensor, x: Tensor, a: Tensor, routing: Routing, ranks: Tensor | None) -> None:
    _launch(v, x, a, routing, ranks=ranks)


def expand(
    y: Tensor, v: Tensor, b: Tensor, routing: Routing, ranks: Tensor | None, scales: Tensor | None
) -> None:
    _launch(y, v, b, routing, ranks=ranks, scales=scales, rank_is_k=True)


def lora(
    y: Tensor, x: Tensor, a: Tensor, b: Tensor, routing: Routing, ranks: Tensor | None, scales: Tensor | None
) -> None:
    v = x.new_empty(len(x), a.shape[1])  # the expand uses only what the shrink sets
    _launch(v, x, a, routing, ranks=ranks, add=False)
    expand(y, v, b, routing, ranks, scales)


def segmented_matmul(
    y: Tensor, x: Tensor, weights: list[Tensor], biases: list[Tensor | None], starts: Tensor, ends: Tensor
) -> None:
    # A launch for each weight, because a table of their addresses would have to be copied from the host.
    for i, (w, bias) in enumerate(zip(weights, biases, strict=True)):
        _launch(y, x, w[None], (None, starts[i], ends[i]), bias=bias, add=False)


def segmented_matmul_at(
    y: Tensor, x: Tensor, addresses: Tensor, starts: Tensor, ends: Tensor, layer: int, transposed: bool
) -> None:
    _launch_at(y, x, addresses, (None, starts, ends), layer, transposed)


def indexed_matmul_at(
    y: Tensor, x: Tensor, addresses: Tensor, slots: Tensor, layer: int, transposed: bool
) -> None:
    _launch_at(y, x, addresses, (slots, None, None), layer, transposed)


def _launch_at(y: Tensor, x: Tensor, addresses: Tensor, routing: tuple, layer: int, transposed: bool) -> None:
    n, k = y.shape[1], x.shape[1]
    strides, offset = (0, 1, n) if transposed else (0, k, 1), layer * n * k * x.element_size()
    _launch(y, x, addresses.contiguous(), routing, w_strides=strides, w_offset=offset)
