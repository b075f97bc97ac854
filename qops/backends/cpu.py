"""The PyTorch path: decodes a few inputs at a time to float32, and multiplies them while they are in cache.

A block is decoded transposed, as [inputs, channels]. Only whole words then change places, and every later
pass runs along channels, as the scales do. `dequantize` runs on any device, and never waits for one.
`linear` is for installs that lack the library of `cpu_kernel`.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.backends import invariance
from qops.backends.reference import epilogue, take_group_scales
from qops.backends.reference import quantize_tokens as quantize_tokens
from qops.layout import BLOCK_K, PackedWeight, unpack_tokens
from qops.scheme import PER_CHANNEL, WEIGHT_TYPES, saturate_, scale_values, sum_dtype, sums_exactly

# Weights decoded at a time: few enough for a CPU's cache, and enough on a GPU to hide the launches.
_CPU_BLOCK, _GPU_BLOCK = 1 << 20, 1 << 24
_EXACT_COLUMNS = 1024  # float32 sums this many products of int8 values without rounding


def linear(x: Tensor, w: PackedWeight, bias: Tensor | None, token_scales: Tensor | None) -> Tensor:
    wide = sum_dtype(x)
    inputs = x.to(wide) if w.order is None else F.pad(x.to(wide), (0, 1))[:, w.order]
    y = inputs.new_zeros(len(x), w.extent.shape[0])
    # Each block is a pass over y, so more tokens want fewer blocks.
    for columns, block in _blocks(w, min_columns=min(invariance.tile_rows(len(x)), 512)):
        if invariance.required:
            y += invariance.matmul(inputs[:, columns], block.to(wide))
        else:
            y.addmm_(inputs[:, columns], block.to(wide))
    return epilogue(y, token_scales, (), bias, x.dtype)


def linear_a8(x: Tensor, token_scales: Tensor, w: PackedWeight, bias: Tensor | None) -> Tensor:
    inputs, by_token = take_group_scales(unpack_tokens(x, w.columns).float(), token_scales)
    n, per_channel = w.extent.shape[0], w.weight_type != "qqq" and len(w.scales) == 1
    exact = x.dtype == torch.int8 and by_token is not None and sums_exactly(w.weight_type, len(w.scales))
    inner = w._replace(scales=torch.ones_like(w.scales) if per_channel else w.scales, channel_scales=None)

    sums = inputs.new_zeros(len(x), n, dtype=torch.int32 if exact else torch.float32)
    for columns, block in _blocks(inner, min_columns=min(invariance.tile_rows(len(x)), 512)):
        parts = inputs[:, columns].split(_EXACT_COLUMNS, dim=1)
        for part, weights in zip(parts, block.split(_EXACT_COLUMNS), strict=True):
            sums += invariance.matmul(part, weights).to(sums.dtype)
    tables = w.scales[0] if per_channel else None, w.channel_scales
    return epilogue(sums.float(), by_token, tables, bias, w.extent.dtype)


def dequantize(w: PackedWeight, dtype: torch.dtype) -> Tensor:
    n, k, _ = w.extent.shape
    # Columns that hold no input have the order -1, and land in a spare last one.
    dense = w.codes.new_empty(n, k + (w.order is not None), dtype=dtype)
    for columns, block in _blocks(w) if n else ():
        if w.order is None:
            dense[:, columns] = block.t()
        else:
            dense[:, w.order[columns]] = block.t().to(dtype)
    return dense[:, :k].contiguous()


def _blocks(w: PackedWeight, min_columns: int = 1) -> Iterator[tuple[slice, Tensor]]:
    """Runs of packed columns, each with its float32 [columns, N] weights."""
    padded_n, chunk = w.scales.shape[1], 256 // WEIGHT_TYPES[w.weight_type].bits
    budget = (_CPU_BLOCK if w.codes.is_cpu else _GPU_BLOCK) // padded_n
    # Being a power of two, a step is whole groups or a part of one.
    step = 1 << (max(budget, min_columns, BLOCK_K).bit_length() - 1)
    size = w.columns if w.group_size == PER_CHANNEL else w.group_size

    for start in range(0, w.columns, step):
        stop = min(start + step, w.columns)
        block = _decode(w.codes[:, start // chunk : -(-stop // chunk)], w.weight_type)[: stop - start]
        whole = len(block) // size * size
        if whole:
            _scale_(block[:whole].view(-1, size, padded_n), w, start // size)
        if whole < len(block):
            _scale_(block[None, whole:], w, (start + whole) // size)
        yield slice(start, stop), block[:, : w.extent.shape[0]]


def _decode(words: Tensor, weight_type: str) -> Tensor:
    """[tiles, chunks, 512] words to the float32 [inputs, channels] values of their codes."""
    kind, (tiles, chunks, _) = WEIGHT_TYPES[weight_type], words.shape
    # A lane's two rows move as one int64: (tile, chunk, strip * pair, t, span) to (chunk, span, t, channel).
    pairs = words.view(torch.int64).view(tiles, chunks, 32, 4, 2).permute(1, 4, 3, 0, 2).contiguous()
    words = pairs.view(torch.int32).view(2 * chunks, 1, 4, 1, -1)
    # The position of each field, as (register, t, half, channel).
    shifts = torch.arange(0, 32, kind.bits, dtype=torch.int32, device=words.device)
    shifts = shifts.view(2, 1, -1, 1).permute(2, 1, 0, 3).contiguous()
    if kind.integer:
        return (words >> shifts).bitwise_and_((1 << kind.bits) - 1).view(-1, 64 * tiles).float()

    # With its sign on top and its exponent at the low end of float16's, a small float is a float16 but for
    # the bias, subnormals included. The right shift smears the sign over the gap, and the mask clears that.
    exponent_bits = kind.bits // 2
    gap = 5 - exponent_bits
    magnitude = ((1 << kind.bits - 1) - 1) << (16 - kind.bits - gap)
    halves = (words << (32 - kind.bits - shifts)).bitwise_right_shift_(16 + gap).short()
    halves.bitwise_and_(-0x8000 | magnitude)
    return (
        halves.view(torch.float16).view(-1, 64 * tiles).float().mul_(2.0 ** (16 - 2 ** (exponent_bits - 1)))
    )


def _scale_(values: Tensor, w: PackedWeight, first_group: int) -> None:
    """Turns [groups, inputs, channels] values into weights, by the same steps as `PlainWeight.dequantize`."""
    kind, groups = WEIGHT_TYPES[w.weight_type], slice(first_group, first_group + len(values))
    if kind.integer:
        values -= kind.midpoint if w.zeros is None else w.zeros[groups, None].float()
    values *= scale_values(w.weight_type, w.scales[groups, None])
    if w.weight_type == "qqq":
        saturate_(values)
    if w.offsets is not None:
        values += w.offsets[groups, None].float()
    if w.channel_scales is not None:
        values *= w.channel_scales
