"""GPTQ: rounds one input's weights at a time, and lets the inputs that remain make up for the error.

With H = L D Lᵀ, a row of errors e costs the sum of D[j] * (e[j] + e[j+1:] @ L[j+1:, j])². Going from the last
input to the first, the second term is known, so the best code is the one nearest to w[j] plus that term. This
gives the codes of GPTQ's own recurrence, from one Cholesky factor and with no inverse.

The scales are fixed beforehand, so the order of rounding leaves no trace in the result. Nothing here waits
for the device between inputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qops.quantize.hessian import Factor
from qops.scheme import WEIGHT_TYPES, PlainWeight, code_values, saturate_, scale_values

_BLOCK = 128  # inputs that take the errors of all earlier blocks in one matrix product


def refine(
    weights: Sequence[Tensor], rounded: Sequence[PlainWeight], factor: Factor, shifts: Sequence[Tensor] = ()
) -> list[PlainWeight]:
    """Chooses the codes of `rounded` anew. The [N, K] `weights` share their input and their scheme.

    `shifts`, if any, are added to the weights in float32.

    Rows are independent, so all the weights go through one loop: five launches an input, or eight for QQQ.
    """
    order, lower = factor
    kind, sizes = rounded[0].scheme.weight_type, [len(w) for w in weights]
    codes_by_value, levels = _levels(kind, order.device)
    borders = (levels[1:] + levels[:-1]) / 2

    # All is transposed, so that an input's weights are contiguous, and in units of each channel's scale.
    channel_scales, scales, zeros = (torch.cat(t, dim=-1) for t in zip(*map(_tables, rounded), strict=True))
    groups = rounded[0].input_groups()[order]
    errors = scales.new_empty(len(order), sum(sizes))  # each input's weights, until it is rounded
    for part, w in zip(errors.split(sizes, dim=1), weights, strict=True):
        part.copy_(w.T[order])
    for part, shift in zip(errors.split(sizes, dim=1), shifts, strict=bool(shifts)):
        part += shift.T[order]
    errors /= channel_scales
    codes = torch.empty_like(errors, dtype=torch.uint8)
    peaks = torch.zeros_like(channel_scales)

    for start in reversed(range(0, len(order), _BLOCK)):
        block, done = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
        error, scale, zero = errors[block], scales[groups[block]], zeros[groups[block]]
        originals, feedback = error.clone(), lower[block, block].tril(-1).T.contiguous()
        targets = error.clone().addmm_(lower[done, block].T, errors[done])
        error.addcmul_(
            zero, scale
        )  # so that a level's product with its scale is all that remains to subtract
        choices = torch.empty_like(error, dtype=torch.int64)
        columns = error.T
        steps = zip(targets, feedback, scale, zero, choices, error, strict=True)
        for target, shares, step, offset, choice, miss in reversed(list(steps)):
            target.addmv_(columns, shares)  # the inputs that are yet to be rounded have no share
            torch.bucketize(torch.addcdiv(offset, target, step), borders, out=choice)
            if kind == "qqq":
                miss -= saturate_(levels.take(choice).mul_(step))
            else:
                miss.addcmul_(levels.take(choice), step, value=-1)
        codes[block] = codes_by_value[choices]
        peaks = peaks.maximum(originals.sub_(error).abs_().amax(0))

    # At the very end of the dtype's range, a code may stand for Inf. Such a row keeps its nearest codes.
    reaches, codes = (peaks * channel_scales).split(sizes), codes[order.argsort()].T
    return [
        replace(plain, codes=new.where(reach[:, None] <= torch.finfo(w.dtype).max, plain.codes).contiguous())
        for w, plain, new, reach in zip(weights, rounded, codes.split(sizes), reaches, strict=True)
    ]


def _levels(kind: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """The codes but -0 and NaN, in rising order, and their values. Integers count from the midpoint."""
    weight_type = WEIGHT_TYPES[kind]
    codes = torch.arange(1 << weight_type.bits, device="cpu").to(torch.uint8)
    values = code_values(kind, codes) - weight_type.midpoint * weight_type.integer
    usable = ~values.isnan() & (weight_type.integer | (codes != weight_type.midpoint))
    values, order = values[usable].sort()
    return codes[usable][order].to(device), values.to(device)


def _tables(plain: PlainWeight) -> tuple[Tensor, Tensor, Tensor]:
    """As float32: channel scales [N], scales [G, N], and zero points [G, N] that count from the midpoint."""
    scales = scale_values(plain.scheme.weight_type, plain.scales).T
    return (
        torch.ones_like(scales[0]) if plain.channel_scales is None else plain.channel_scales,
        scales,
        torch.zeros_like(scales)
        if plain.zeros is None
        else plain.zeros.T.float() - plain.scheme.type.midpoint,
    )
