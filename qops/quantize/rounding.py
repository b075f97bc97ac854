"""Rounds float32 groups, [rows, groups, inputs], to each kind of code.

Codes are always chosen against the scale as it will be stored, so that its rounding costs nothing. Nothing here
reads a value back from the device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

FP8_MAX = 448.0
FP4_MAX = 6.0
_CLIP_RATIOS = tuple(1 - 0.025 * step for step in range(11))
_FLOAT32_TINY = torch.finfo(torch.float32).tiny


def stored_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest positive scale that `dtype` holds, as float32.

    Subnormals are coarse and go up instead: rounding down could clip a third of the group's range.
    """
    info = torch.finfo(dtype)
    step = max(info.tiny * info.eps, _FLOAT32_TINY)
    scale = torch.where(scale < info.tiny, (scale / step).ceil() * step, scale)
    return scale.clamp(step, info.max).to(dtype).float()


def _least_error(
    w: Tensor, candidates: Iterable[tuple[Tensor, ...]], nearest: Callable[..., Tensor]
) -> tuple[Tensor, ...]:
    """For each group, the first candidate (scale, ...) with the least squared error.

    `nearest(w / scale, ...)` gives the values that the candidate's codes would stand for.
    """
    best, *others = candidates
    if not others:
        return best

    def error(scale: Tensor, *rest: Tensor) -> Tensor:
        steps = w / scale
        return torch.linalg.vector_norm(nearest(steps, *rest).sub_(steps), dim=-1, keepdim=True) * scale

    least = error(*best)
    for candidate in others:
        this = error(*candidate)
        better, least = this < least, torch.minimum(this, least)
        best = tuple(torch.where(better, new, old) for new, old in zip(candidate, best, strict=True))
    return best


def to_integers(
    w: Tensor, bits: int, symmetric: bool, search: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales of `dtype` and zero points. The range always holds 0, since the zero point is a code."""
    top, largest = (1 << bits) - 1, torch.finfo(dtype).max
    low, high = w.amin(-1, keepdim=True).clamp_(max=0), w.amax(-1, keepdim=True).clamp_(min=0)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    step = high / top - low / top  # high - low could overflow

    def candidate(ratio: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        scale = stored_scale(step * ratio, dtype)
        if symmetric:
            zero = torch.full_like(scale, 1 << (bits - 1))
        else:
            zero = (low * -ratio / scale).round_().clamp_(0, top)
        reach = (largest / scale).floor_()  # a code further than this from the zero point would decode to Inf
        return scale, torch.maximum(-zero, -reach), torch.minimum(top - zero, reach), zero

    def nearest(steps: Tensor, first: Tensor, last: Tensor, zero: Tensor) -> Tensor:
        return steps.round().clamp_(first, last)

    # Clipping pays over about the same number of steps at any width.
    ratios = [1 - (1 - ratio) * 15 / top for ratio in _CLIP_RATIOS] if search else [1.0]
    scale, first, last, zero = _least_error(w, map(candidate, ratios), nearest)
    codes = nearest(w / scale, first, last, zero).add_(zero)
    return codes.to(torch.uint8), scale.to(dtype), zero.to(torch.uint8)


def to_fp8(w: Tensor, peak: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """E4M3 codes, and scales of `dtype` that take `peak` to the largest code."""
    scale = stored_scale(peak / FP8_MAX, dtype)
    # A scale that was rounded up must not take the largest code to Inf.
    overflows = scale * FP8_MAX > torch.finfo(dtype).max
    scale = torch.where(overflows, stored_scale(scale * (1 - torch.finfo(dtype).eps), dtype), scale)
    codes = (w / scale).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), scale.to(dtype)


def _nearest_fp4(steps: Tensor, reach: Tensor) -> Tensor:
    """The nearest E2M1 magnitude up to `reach`, with ties to even."""
    spacing = (steps * 0.5).floor_().clamp_(0.5, 2)
    return torch.minimum((steps / spacing).round_().mul_(spacing), reach)


def _to_fp4(w: Tensor, scales: Iterable[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """E2M1 codes, and which of `scales` each group took."""

    def candidate(scale: Tensor) -> tuple[Tensor, Tensor]:
        # The largest magnitude that stays finite in `dtype`, once that is rounded.
        room = torch.finfo(dtype).max / scale * (1 + torch.finfo(dtype).eps / 8)
        return scale, torch.where(room >= FP4_MAX, FP4_MAX, room.clamp(max=4).floor_())

    size = w.abs()
    scale, reach = _least_error(size, map(candidate, scales), _nearest_fp4)
    value = _nearest_fp4(size / scale, reach)
    codes = torch.minimum(value * 2, value + 2).clamp_(max=7)  # 0, 0.5, 1, 1.5, 2, 3, 4, 6 to 0..7
    return codes.add_(w < 0, alpha=8).to(torch.uint8), scale


def to_nvfp4(w: Tensor, tensor_scale: Tensor, search: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes, and the bytes of E4M3 scales that are relative to `tensor_scale`."""
    peak = w.abs().amax(-1, keepdim=True) / tensor_scale
    # E2M1 is coarse at the top, so a group often fits better with its peak well below the largest code.
    peak_codes = (FP4_MAX, 6.5, 5.5, 4.5, 4.0) if search else (FP4_MAX,)
    scales = (stored_scale(peak / code, torch.float8_e4m3fn) * tensor_scale for code in peak_codes)
    codes, scale = _to_fp4(w, scales, dtype)
    return codes, (scale / tensor_scale).to(torch.float8_e4m3fn).view(torch.uint8)


def to_mxfp4(w: Tensor, search: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes, and the bytes of E8M0 scales, which are float32's own exponent fields."""
    # The standard's scale takes the peak into [4, 8), and clips it at 6. The next one up never clips.
    exponent = (w.abs().amax(-1, keepdim=True).view(torch.int32) >> 23) - 2
    shifts = (0, 1) if search else (0,)
    scales = (((exponent + shift).clamp_(min=1) << 23).view(torch.float32) for shift in shifts)
    codes, scale = _to_fp4(w, scales, dtype)
    return codes, (scale.view(torch.int32) >> 23).to(torch.uint8)
