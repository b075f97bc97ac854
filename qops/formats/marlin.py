"""The layouts of Marlin, which vLLM's gptq_marlin extends to 8 bits.

Marlin's codes are int32 [K / 16, N * bits / 2]. From the outermost axis in, and within a word from the top:

    4 bits:   step, tile, quad: 8, t: 4, strip: 4, | half: 2, row: 2, register: 2
    8 bits:   step, tile, quad: 8, t: 4, strip: 4, row: 2, | half: 2, register: 2
    channel = 64 * tile + 16 * strip + 8 * row + quad
    input   = 16 * step + 8 * register + 2 * t + half

Nothing here reads a tensor's values on the host, so all of it can be traced or captured in a CUDA graph.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qops.formats.fields import pack_fields, unpack_fields
from qops.scheme import FLOAT_DTYPES, MIN_GROUP_SIZE, PER_CHANNEL, PlainWeight, Scheme, expect

STEP_K = 16
TILE_N = 64

# The stored axes to (tile, strip, row, quad, step, register, t, half), by bits, and back.
_TO_PLAIN = {4: (1, 4, 6, 2, 0, 7, 3, 5), 8: (1, 4, 5, 2, 0, 7, 3, 6)}
_TO_STORED = {bits: tuple(map(axes.index, range(8))) for bits, axes in _TO_PLAIN.items()}


def read_marlin(B: Tensor, s: Tensor) -> PlainWeight:
    """The symmetric int4 weight that Marlin's `B` [K / 16, 2N] and `s` [G, N] hold."""
    check_marlin(B, s)
    scheme, group_index = infer_groups("int4", STEP_K * B.shape[0], s)
    return PlainWeight(scheme, untile_codes(B, 4), permute_scales(s).t(), group_index=group_index)


def check_marlin(B: Tensor, s: Tensor) -> None:
    if B.ndim != 2 or s.ndim != 2:
        raise ValueError(f"B and s must be matrices, got {list(B.shape)} and {list(s.shape)}")
    expect("B", B, (B.shape[0], 2 * s.shape[1]), (torch.int32,))
    expect("s", s, s.shape, FLOAT_DTYPES)
    if B.device != s.device:
        raise ValueError(f"B is on {B.device}, but s is on {s.device}")


def infer_groups(weight_type: str, k: int, scales: Tensor) -> tuple[Scheme, Tensor | None]:
    """The scheme and the group index for `k` consecutive inputs under [G, N] `scales`.

    Groups are the power of two that makes G of them, the last perhaps short; failing that, they are K / G.
    """
    count = scales.shape[0]
    scheme = covering_scheme(weight_type, k, count)
    if scheme.groups(k) == count:
        return scheme, None
    if k % count:
        raise ValueError(f"{count} rows of scales cannot share out {k} inputs")
    return scheme, torch.arange(k, device=scales.device) // (k // count)


def covering_scheme(weight_type: str, k: int, count: int) -> Scheme:
    """The scheme with the smallest groups of which `count` hold `k` inputs."""
    if count == 0:
        raise ValueError("the scales have no rows")
    size = MIN_GROUP_SIZE
    while size * count < k:
        size *= 2
    return Scheme(weight_type, size if count > 1 else PER_CHANNEL)


def untile_codes(words: Tensor, bits: int) -> Tensor:
    """Marlin's int32 tiles to uint8 [N, K]."""
    k, n = STEP_K * words.shape[0], 2 * words.shape[1] // bits
    _check_whole_tiles(n, k)
    fields = unpack_fields(words, bits, axis=1).view(k // STEP_K, n // TILE_N, 8, 4, 4, 2, 2, 2)
    return fields.permute(_TO_PLAIN[bits]).reshape(n, k)


def tile_codes(codes: Tensor, bits: int) -> Tensor:
    """The inverse of `untile_codes`."""
    n, k = codes.shape
    _check_whole_tiles(n, k)
    fields = codes.reshape(n // TILE_N, 4, 2, 8, k // STEP_K, 2, 4, 2).permute(_TO_STORED[bits])
    return pack_fields(fields.reshape(k // STEP_K, n * STEP_K), bits, axis=1)


def permute_scales(table: Tensor, grouped: bool | None = None) -> Tensor:
    """A [G, N] table into Marlin's order of channels, or back: each permutation is its own inverse.

    Marlin has one order for grouped tables and another for a single row. By default G chooses.
    """
    rows, n = table.shape
    if grouped is None:
        grouped = rows > 1
    side, unit = (8, 1) if grouped else (4, 2)
    if n % (run := side * side * unit):
        raise ValueError(f"Marlin's scales come in runs of {run} channels, got {n}")
    return table.reshape(rows, n // run, side, side, unit).transpose(2, 3).reshape(rows, n)


def _check_whole_tiles(n: int, k: int) -> None:
    if n % TILE_N or k % STEP_K:
        raise ValueError(f"Marlin's tiles are {STEP_K} inputs by {TILE_N} channels, got K = {k} and N = {n}")
