"""QQQ's smoothing: divides the inputs that stand out, and multiplies their weights by as much.

One outlier coarsens all of an 8-bit token. The division costs nothing at run time, because it goes into the
norm or the layer that makes the input. Scales are powers of two, so that this rounds no parameter.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qops.quantize.edits import Edits, edited, trying
from qops.quantize.hessian import MIN_TOKENS
from qops.quantize.layers import is_conv1d, is_linear
from qops.quantize.stage import Input, Stage
from qops.scheme import ACTIVATION_DTYPES, round_tokens

_THRESHOLDS = 6  # to try, each half of the one before
_TRIAL_CHANNELS = 128  # of each weight
_MIN_GAIN = 0.97  # a smaller one is the sample's noise
_TOLERANCE = 2**-9  # a sound fold is exact, but for float16's subnormals


def find_tied(model: nn.Module) -> set[nn.Module]:
    """The modules that share a parameter, which smoothing must leave alone."""
    holders = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    return {module for module in model.modules() if any(holders[id(p)] > 1 for p in module.parameters())}


def smooth(stage: Stage, tied: set[nn.Module]) -> Edits:
    """Smooths the inputs for which that helps and keeps the model's function. Their Hessians follow."""
    own_layers = {layer.module for each in stage.inputs for layer in each.layers}
    expected = functools.cache(stage.outcome)
    edits: Edits = {}
    for input in stage.inputs:
        source, takers = input.source, [layer.module for layer in input.layers]
        if source is None or not all(layer.config.smooths_for for layer in input.layers):
            continue
        if input.hessian.tokens < MIN_TOKENS or _channels(source) != len(input.hessian.sums):
            continue
        if input.hessian.is_faint():
            continue
        if not (source in own_layers if is_linear(source) else stage.contains(source)):
            continue
        if tied.intersection((source, *takers)):
            continue
        if (scales := _search(input)) is None:
            continue
        # No table of architectures says whether the source scales linearly and feeds nothing else. A trial
        # does, and it doubles every third scale so that a wrong guess cannot pass for rounding.
        trial = scales.clone()
        trial[::3] *= 2
        with trying(_fold(source, takers, trial, {})):
            outcome = stage.outcome(input.first_batch)
        if _agree(outcome, expected(input.first_batch)):
            edits = _fold(source, takers, scales, edits)
            input.hessian.divide_inputs(scales)
            input.divisors = scales
    return edits


def _search(input: Input) -> Tensor | None:
    """Scales that bring the inputs above a threshold down to it, for the threshold with the least error."""
    # Each token has a scale of its own, so only its direction matters.
    x = F.normalize(torch.cat(input.hessian.samples).float(), dim=1)
    sizes = x.abs().mean(0)
    excess = sizes / sizes.max().clamp(min=1e-30)
    candidates = torch.stack([(excess * 2**i).clamp(min=1).log2().round() for i in range(_THRESHOLDS + 1)])
    candidates = (1 << candidates.int()).float()

    errors = x.new_zeros(len(candidates))
    for layer in input.layers:
        w = layer.weight.T if layer.transposed else layer.weight
        w = w[:: -(-len(w) // _TRIAL_CHANNELS)].float()
        exact = x @ w.T
        for i, scales in enumerate(candidates):
            values, steps = round_tokens(x / scales, ACTIVATION_DTYPES[str(layer.config.smooths_for)])
            rounded = layer.config.quantize(w * scales, input.hessian.importance(scales)).dequantize()
            y = values.float() @ rounded.T * steps[:, None]
            errors[i] += (y - exact).square().sum() / exact.square().sum().clamp(min=1e-30)
    return candidates[errors.argmin()] if errors.min() < _MIN_GAIN * errors[0] else None


def _channels(source: nn.Module) -> int:
    return source.get_parameter("weight").shape[-1 if is_conv1d(source) else 0]


def _fold(source: nn.Module, takers: Sequence[nn.Module], scales: Tensor, edits: Edits) -> Edits:
    """`edits`, and then the source's outputs divided by `scales` and the takers' inputs multiplied."""
    factors = [(source, "weight", 1 / scales, -1 if is_conv1d(source) else 0)]
    if source._parameters.get("bias") is not None:
        factors.append((source, "bias", 1 / scales, 0))
    factors += [(module, "weight", scales, 0 if is_conv1d(module) else -1) for module in takers]
    edits = dict(edits)
    for module, attribute, factor, dim in factors:
        value = edited(edits, module, attribute)
        edits[module, attribute] = (value.movedim(dim, -1) * factor.to(value)).movedim(-1, dim)
    return edits


def _agree(a: Any, b: Any) -> bool:
    """Whether every row of every tensor is the same in both. Results that show no tensor prove nothing."""
    left, right = ([t for t in tree_leaves(each) if isinstance(t, Tensor)] for each in (a, b))
    if not left or [t.shape for t in left] != [t.shape for t in right]:
        return False
    return all(
        torch.equal(x, y)
        or (x.is_floating_point() and bool((_row_norms(x - y) <= _TOLERANCE * _row_norms(y)).all()))
        for x, y in zip(left, right, strict=True)
    )


def _row_norms(t: Tensor) -> Tensor:
    return t.float().norm(dim=-1)
