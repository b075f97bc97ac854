"""Rounds float32 groups, [rows, groups, inputs], to each kind of code.

Codes are always chosen against the scale as it will be stored, so that its rounding costs nothing. Nothing
here waits for the device. `emphasis`, [groups, inputs], multiplies each input's error in the search.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

FP8_MAX = 448.0
FP4_MAX = 6.0
# What the search takes off a 4-bit group's range, in 64ths.
_CLIPS = (0, -4, -3, -2, -1, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16)
# Error that lies along the group's own weights scales the layer's output, and adds up over groups where the
# rest averages out. Clipping always errs that way, so the search counts that part this many times more.
_DRIFT_WEIGHT = 4
_FLOAT32_TINY = torch.finfo(torch.float32).tiny


def stored_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest positive scale that `dtype` holds, as float32.

    Subnormals are coarse and go up instead: rounding down could clip a third of the group's range.
    """
    info = torch.finfo(dtype)
    step = max(info.tiny * info.eps, _FLOAT32_TINY)
    scale = torch.where(scale < info.tiny, (scale / step).ceil() * step, scale)
    return scale.clamp(step, info.max).to(dtype).float()


def _best(
    w: Tensor, emphasis: Tensor | None, nearest: Callable[..., Tensor], scales: Tensor, *tables: Tensor
) -> list[Tensor]:
    """Picks a candidate for each group from `scales` and `tables`, which are [candidates, rows, groups, 1].

    `nearest(w / scale, *table)` gives the values that a candidate's codes would stand for. No group ends with
    more squared error than the first candidate gives it.
    """
    if len(scales) == 1:
        return [t[0] for t in (scales, *tables)]
    direction = F.normalize(w / scales[0] if emphasis is None else w / scales[0] * emphasis, dim=-1)
    error, drift = torch.empty_like(scales), torch.empty_like(scales)
    for i, (scale, *table) in enumerate(zip(scales, *tables, strict=True)):
        steps = w / scale
        miss = nearest(steps, *table).sub_(steps)
        if emphasis is not None:
            miss *= emphasis
        torch.linalg.vector_norm(miss, dim=-1, keepdim=True, out=error[i])
        torch.sum(miss.mul_(direction), dim=-1, keepdim=True, out=drift[i])
    error, drift = (t.mul_(scales / scales[0]).square_() for t in (error, drift))
    loss = drift.mul_(_DRIFT_WEIGHT).add_(error).masked_fill_(error > error[0], torch.inf)
    choice = loss.min(0, keepdim=True).indices
    return [t.gather(0, choice)[0] for t in (scales, *tables)]


def _nearest_integer(steps: Tensor, first: Tensor, last: Tensor) -> Tensor:
    return steps.round().clamp_(min=first).clamp_(max=last)


def to_integers(
    w: Tensor, emphasis: Tensor | None, bits: int, symmetric: bool, search: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales of `dtype` and zero points. The range always holds 0, since the zero point is a code."""
    top = (1 << bits) - 1
    low, high = w.amin(-1, keepdim=True).clamp_(max=0), w.amax(-1, keepdim=True).clamp_(min=0)
    sign = torch.ones_like(low)
    if symmetric:
        # There is one more negative code than positive, and a negative scale gives it to the peak.
        if search:
            w = w * sign.masked_fill_(high > -low, -1)
        high = torch.maximum(high, -low)
        low = -high
    step = high / top - low / top  # high - low could overflow

    # Clipping pays over about the same number of steps at any width.
    ratios = [1 - clip / 64 * 15 / top for clip in (_CLIPS if search else (0,))]
    scales = stored_scale(torch.stack([step * ratio for ratio in ratios]), dtype)
    midpoint = torch.full_like(low, 1 << (bits - 1))
    zero = midpoint if symmetric else (-low / step).nan_to_num_().round_().clamp_(0, top)
    # A code any further from the zero point decodes to Inf.
    reach = (torch.finfo(dtype).max / scales).floor_()
    scale, first, last = _best(
        w, emphasis, _nearest_integer, scales, -reach.minimum(zero), reach.minimum(top - zero)
    )
    codes = _nearest_integer(w / scale, first, last).add_(zero)
    return codes.to(torch.uint8), (scale * sign).to(dtype), zero.to(torch.uint8)


def to_qqq(
    w: Tensor, emphasis: Tensor | None, search: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, float16 group scales and float32 channel scales, for a weight that stays finite in `dtype`.

    A channel's widest group spans the int8 range, so that no code saturates whatever the sign of its scale.
    """
    widest = 127 / 8
    steps = to_integers(w, emphasis, 4, True, search, dtype)[1].float()
    channel = (steps.abs().amax(1, keepdim=True) / widest).clamp_(_FLOAT32_TINY, torch.finfo(dtype).max / 127)
    group = (steps / channel).clamp_(-widest, widest).half()
    # Rounding to int8 spaces the levels unevenly, so the nearest is found by trying both neighbours.
    target = w / channel
    below = (target / group).nan_to_num_().floor_().clamp_(-8, 6)
    miss_below, miss_above = ((c * group).round_().sub_(target).abs_() for c in (below, below + 1))
    return below.add_(miss_above < miss_below).add_(8).to(torch.uint8), group, channel


def _scale_to_peak(peak: Tensor, largest: float, dtype: torch.dtype) -> Tensor:
    scale = stored_scale(peak / largest, dtype)
    # A scale that was rounded up must not take the largest code to Inf.
    overflows = scale * largest > torch.finfo(dtype).max
    return torch.where(overflows, stored_scale(scale * (1 - torch.finfo(dtype).eps), dtype), scale)


def to_int8(w: Tensor, peak: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As `to_fp8`, for integers from -127 to 127."""
    scale = _scale_to_peak(peak, 127, dtype)
    return (w / scale).round_().clamp_(-127, 127).add_(128).to(torch.uint8), scale.to(dtype)


def to_fp8(w: Tensor, peak: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """E4M3 codes, and scales of `dtype` that take `peak` to the largest code."""
    scale = _scale_to_peak(peak, FP8_MAX, dtype)
    codes = (w / scale).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), scale.to(dtype)


def _nearest_fp4(steps: Tensor, reach: Tensor) -> Tensor:
    """The nearest E2M1 magnitude up to `reach`, with ties to even."""
    spacing = (steps * 0.5).floor_().clamp_(0.5, 2)
    return torch.minimum((steps / spacing).round_().mul_(spacing), reach)


def _to_fp4(w: Tensor, emphasis: Tensor | None, scales: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """E2M1 codes, and which of the candidate `scales` each group took."""
    # The largest magnitude that stays finite. Rounding to 16 bits forgives float32's own small errors.
    room = torch.finfo(dtype).max / scales * (1 - 2**-20 if dtype == torch.float32 else 1 + 2**-14)
    size = w.abs()
    reaches = torch.where(room >= FP4_MAX, FP4_MAX, room.clamp(max=4).floor_())
    scale, reach = _best(size, emphasis, _nearest_fp4, scales, reaches)
    value = _nearest_fp4(size / scale, reach)
    codes = torch.minimum(value * 2, value + 2).clamp_(max=7)  # 0, 0.5, 1, 1.5, 2, 3, 4, 6 to 0..7
    return codes.add_(w < 0, alpha=8).to(torch.uint8), scale


def to_nvfp4(
    w: Tensor, emphasis: Tensor | None, tensor_scale: Tensor, search: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Codes, and the bytes of E4M3 scales that are relative to `tensor_scale`."""
    peak = w.abs().amax(-1, keepdim=True) / tensor_scale
    # E2M1 is coarse at the top, so a group often fits better with its peak well below the largest code.
    peak_codes = (FP4_MAX, 6.5, 5.5, 4.5, 4.0) if search else (FP4_MAX,)
    scales = stored_scale(torch.stack([peak / code for code in peak_codes]), torch.float8_e4m3fn)
    codes, scale = _to_fp4(w, emphasis, scales * tensor_scale, dtype)
    return codes, (scale / tensor_scale).to(torch.float8_e4m3fn).view(torch.uint8)


def to_mxfp4(w: Tensor, emphasis: Tensor | None, search: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes, and the bytes of E8M0 scales, which are float32's own exponent fields."""
    # The standard's scale takes the peak into [4, 8), and clips it at 6. The next one up never clips.
    exponent = (w.abs().amax(-1, keepdim=True).view(torch.int32) >> 23) - 2
    exponents = torch.stack([exponent, exponent + 1] if search else [exponent]).clamp_(min=1)
    codes, scale = _to_fp4(w, emphasis, (exponents << 23).view(torch.float32), dtype)
    return codes, (scale.view(torch.int32) >> 23).to(torch.uint8)
