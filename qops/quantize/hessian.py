"""What calibration keeps of a layer's inputs, and how far it trusts that."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.quantize.shrinkage import shrunk_cholesky

MIN_TOKENS = 64  # fewer are not used: what they can gain is less than the luck of the rounding
_TOKENS_AT_A_TIME = 4096  # as float32
_PANELS = 8
# The damping that even ample data gets, and the tokens that the belief in equal inputs counts for.
_MIN_DAMPING = 0.01
_PRIOR_TOKENS = 16
_DAMPINGS = 12  # each ten times the last. From K on, the diagonal dominates
_MIN_ENERGY = 1e-30  # below it, a token's products are close to float32's underflow
_SHRINKAGE = 2.0


class Factor(NamedTuple):
    """A damped Hessian as L D Lᵀ, with its inputs sorted from the weakest to the strongest."""

    order: Tensor  # [K]: the input at each place
    lower: Tensor  # [K, K]: L, whose diagonal is 1


class Hessian:
    """The sum of x xᵀ over tokens: a row of errors e adds e H eᵀ to the squared error of a layer's output."""

    def __init__(self, k: int, device: torch.device) -> None:
        self.sums = torch.zeros(k, k, dtype=torch.float32, device=device)  # only the lower triangle counts
        self.peaks = self.sums.new_zeros(k)  # each input's largest magnitude
        self.samples: list[Tensor] = []
        self._fingerprints: list[Tensor] = []
        generator = torch.Generator().manual_seed(0)
        self._directions = torch.randn(k, 8, generator=generator, dtype=torch.float32, device="cpu").to(
            device
        )

    def add(self, x: Tensor, samples: int = 0, weights: Tensor | None = None) -> None:
        """Counts the tokens of `x` [M, K], each `weights` [M] times, and keeps `samples` of them.

        It never waits for the device.
        """
        k = len(self.sums)
        panel = -(-k // (128 * _PANELS)) * 128
        for index, tokens in enumerate(x.split(_TOKENS_AT_A_TIME)):
            tokens = weighted = tokens.float()
            if weights is not None:
                weighted = tokens * weights.split(_TOKENS_AT_A_TIME)[index][:, None]
            if len(tokens):
                self.peaks = self.peaks.maximum(tokens.abs().amax(0))
            # Panels that end at the diagonal take little more than half the work of the square.
            for start in range(0, k, panel):
                stop = start + panel
                self.sums[start:stop, :stop].addmm_(weighted[:, start:stop].T, tokens[:, :stop])
            # Eight coarse projections, a byte each: tokens that differ only by rounding mostly agree. The
            # root keeps one huge input from making all tokens look alike.
            shadows = F.normalize(tokens.abs().sqrt_().copysign_(tokens), dim=1) @ self._directions
            self._fingerprints.append(shadows.mul_(16).round_().to(torch.int8).view(torch.int64))
        if samples:
            stride = -(-len(x) // samples)
            self.samples.append(x[stride // 2 :: stride].clone())

    @functools.cached_property
    def tokens(self) -> int:
        """The distinct tokens other than zero, once all are in. Repeated data tells nothing new."""
        return int(torch.cat(self._fingerprints).unique().count_nonzero())

    def is_finite(self) -> bool:
        return bool(self.sums.diagonal().isfinite().all())

    def is_faint(self) -> bool:
        return bool(self.sums.diagonal().max() < _MIN_ENERGY)

    def is_singular(self) -> bool:
        """Whether that is plain to see: there are fewer tokens than inputs, or an input is always zero."""
        return self.tokens < len(self.sums) or not self.sums.diagonal().all()

    def divide_inputs(self, scales: Tensor) -> None:
        self.sums.div_(scales).div_(scales[:, None])
        self.peaks /= scales

    def importance(self, scales: Tensor | float = 1) -> Tensor:
        """The diagonal for inputs divided by `scales`, pulled towards a constant where the tokens are few."""
        energy = self.sums.diagonal() / self._unit() / scales**2
        typical = energy.sqrt().mean().square()  # the plain mean would follow a few huge inputs
        return energy + typical * (_MIN_DAMPING + _PRIOR_TOKENS / self.tokens)

    def factor(self) -> Factor:
        """Damps the matrix as much as the size of the sample calls for, and factors it.

        GPTQ predicts each input from the others. With a fixed damping, it fits the noise of a small sample
        and does worse than plain rounding; with this one, it fades into plain rounding.
        """
        k, chance = len(self.sums), min(self._share_of_chance(), 0.999)
        # The first is ridge regression's measure, and the second Ledoit and Wolf's.
        damping = _MIN_DAMPING + max(k / self.tokens, chance / (1 - chance))
        diagonal, order = self.importance().sort(stable=True)
        damped = self.sums.tril().add_(self.sums.tril(-1).T)
        damped = damped.index_select(0, order)
        damped = damped.index_select(1, order).div_(self._unit())
        for _ in range(_DAMPINGS):
            damped.diagonal().copy_(diagonal * (1 + damping))
            lower, failed = torch.linalg.cholesky_ex(damped)
            if not failed:
                return Factor(order, lower.div_(lower.diagonal().clone()))
            damping *= 10  # float32's own errors outweighed it
        raise ValueError("no damping makes the Hessian of the calibration data positive definite")

    def shrunk(self) -> tuple[Tensor, Factor]:
        """`importance` and `factor` for weighted tokens. An input counts for what the weaker can't undo."""
        order, lower = shrunk_cholesky(self.sums, self.tokens, _SHRINKAGE)
        pivots = lower.diagonal().clone()
        return pivots.square()[order.argsort()], Factor(order, lower.div_(pivots))

    def _unit(self) -> float:
        """1, or an even power of two that keeps extreme sums clear of float32's ends and rounds nothing."""
        return 2.0 ** (32 * int((math.frexp(self.sums.diagonal().max().item())[1] - 1) / 32))

    def _share_of_chance(self) -> float:
        """How much of the inputs' squared correlation independent inputs would show too."""
        norms = self.sums.diagonal().sqrt()
        live, norms = int(norms.count_nonzero()), norms.where(norms > 0, 1)
        found = self.sums.tril(-1).div_(norms).div_(norms[:, None]).square_().sum().item()
        return live * (live - 1) / 2 / self.tokens / found if found else 1
