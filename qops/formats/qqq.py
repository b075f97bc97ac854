"""The layouts of QQQ: `B`, `s_channel` and, unless the layer is per channel, `s_group`.

`B` is int32 [K / 16, 2N], as Marlin's is, in another order. From the outermost axis in, and within a word
from the top:

    per group:     step, tile, quad: 8, t: 4, strip: 4, | odd: 2, row: 2, pair: 2          unsigned
    per channel:   step, tile, quad: 8, t: 4, strip: 4, | pair: 2, odd: 2, 1 - row: 2      two's complement
    channel = 64 * tile + 16 * strip + 8 * row + quad
    input   = 16 * step + 4 * t + 2 * pair + odd

Only `check_scales` reads a tensor's values on the host, so the rest can be traced or captured.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from qops.formats.fields import pack_fields, unpack_fields
from qops.formats.marlin import STEP_K, TILE_N, infer_groups, permute_scales
from qops.scheme import FLOAT_DTYPES, PER_CHANNEL, PlainWeight, Scheme, expect

# The stored axes to (tile, strip, row, quad, step, t, pair, odd), by whether there are groups, and back.
_TO_PLAIN = {True: (1, 4, 6, 2, 0, 3, 7, 5), False: (1, 4, 7, 2, 0, 3, 5, 6)}
_TO_STORED = {grouped: tuple(map(axes.index, range(8))) for grouped, axes in _TO_PLAIN.items()}
_ROW_AXIS = 2
# Per channel, QQQ multiplies each code by this to fill an int8, and stores its scale divided by it.
_NIBBLE = 16
# Kernels multiply a code, which is as far as 8 from zero, by its group's scale in float16.
_MAX_GROUP_SCALE = torch.finfo(torch.float16).max / 8


def read_qqq(B: Tensor, s_channel: Tensor, s_group: Tensor | None) -> PlainWeight:
    """The weight that `B`, `s_channel` [1, N] and `s_group` [G, N] hold. The shapes give the group size."""
    if B.ndim != 2:
        raise ValueError(f"B has shape {list(B.shape)}, expected [K / 16, 2N]")
    k, n = STEP_K * B.shape[0], B.shape[1] // 2
    expect("B", B, (B.shape[0], 2 * n), (torch.int32,))
    expect("s_channel", s_channel, (n,) if s_channel.ndim == 1 else (1, n), FLOAT_DTYPES)
    if s_group is not None and s_group.numel() == 0:
        s_group = None
    for name, t in (("s_channel", s_channel), ("s_group", s_group)):
        if t is not None and t.device != B.device:
            raise ValueError(f"B is on {B.device}, but {name} is on {t.device}")

    fields = untile_fields(B, grouped=s_group is not None)
    channel_scales = permute_scales(s_channel.detach().float().reshape(1, n))
    if s_group is None:
        return PlainWeight(Scheme("int4", PER_CHANNEL, "int8"), fields ^ 8, channel_scales.t() * _NIBBLE)
    expect("s_group", s_group, (*s_group.shape[:1], n), (torch.float16,))
    scheme, group_index = infer_groups("qqq", k, s_group)
    scales = permute_scales(s_group.detach(), grouped=True).t()
    scheme = replace(scheme, activations="int8")
    return PlainWeight(scheme, fields, scales, channel_scales=channel_scales[0], group_index=group_index)


def check_scales(plain: PlainWeight) -> None:
    """Refuses a weight from `read_qqq` whose scales would make a NaN or an overflow."""
    if plain.codes.is_meta:
        return
    grouped = plain.channel_scales is not None
    if not (plain.scales if plain.channel_scales is None else plain.channel_scales).isfinite().all():
        raise ValueError("s_channel gives scales that are not finite")
    if grouped and not (peak := plain.scales.abs().max().item()) <= _MAX_GROUP_SCALE:
        raise ValueError(f"s_group reaches {peak}, and times a code that is not finite in float16")


def obstacle(plain: PlainWeight) -> str | None:
    """Why QQQ's tensors cannot hold a weight, or None if they can."""
    (n, k), grouped = plain.codes.shape, plain.scheme.weight_type == "qqq"
    if plain.scheme.activations != "int8":
        return "QQQ holds only weights that take int8 activations"
    if grouped != (plain.scales.shape[1] > 1) or grouped != (plain.channel_scales is not None):
        return "QQQ holds one scale for each channel, or several groups that are rounded to int8"
    if plain.group_index is not None:
        return "QQQ holds no act-order or ragged groups"
    return _misfit(n, k)


def write_qqq(plain: PlainWeight) -> dict[str, Tensor]:
    """The inverse of `read_qqq`."""
    if reason := obstacle(plain):
        raise ValueError(reason)
    if plain.channel_scales is None:
        s_channel = permute_scales(plain.scales.t().float() / _NIBBLE)
        return {"B": tile_fields(plain.codes ^ 8, grouped=False), "s_channel": s_channel}
    return {
        "B": tile_fields(plain.codes, grouped=True),
        "s_channel": permute_scales(plain.channel_scales[None]),
        "s_group": permute_scales(plain.scales.t(), grouped=True),
    }


def untile_fields(words: Tensor, grouped: bool) -> Tensor:
    """QQQ's int32 tiles to uint8 [N, K], each 0 to 15 as it is stored."""
    k, n = STEP_K * words.shape[0], words.shape[1] // 2
    if reason := _misfit(n, k):
        raise ValueError(reason)
    stored = unpack_fields(words, 4, axis=1).view(k // STEP_K, n // TILE_N, 8, 4, 4, 2, 2, 2)
    fields = stored.permute(_TO_PLAIN[grouped])
    return (fields if grouped else fields.flip(_ROW_AXIS)).reshape(n, k)


def tile_fields(fields: Tensor, grouped: bool) -> Tensor:
    """The inverse of `untile_fields`."""
    n, k = fields.shape
    if reason := _misfit(n, k):
        raise ValueError(reason)
    fields = fields.reshape(n // TILE_N, 4, 2, 8, k // STEP_K, 4, 2, 2)
    stored = (fields if grouped else fields.flip(_ROW_AXIS)).permute(_TO_STORED[grouped])
    return pack_fields(stored.reshape(k // STEP_K, n * STEP_K), 4, axis=1)


def _misfit(n: int, k: int) -> str | None:
    if n % TILE_N or k % STEP_K:
        return f"QQQ's tiles are {STEP_K} inputs by {TILE_N} channels, got K = {k} and N = {n}"
    return None
