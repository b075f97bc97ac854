"""GPTQ along both sides of a weight: outputs make up for each other's errors, as inputs do.

With the Hessians G of the outputs and H of the inputs, errors E cost the trace of G E H Eᵀ. Factor G as
L D Lᵀ, with a block of D for each of a few sets of outputs. Going from the last set to the first, each set is
then an ordinary problem for GPTQ, whose weights are shifted by Lᵀ times the errors so far.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.quantize import gptq
from qops.quantize.hessian import Factor
from qops.quantize.shrinkage import shrunk_cholesky
from qops.scheme import PlainWeight

_BAND = 256  # neighbouring outputs whose correlations are kept. Every layer's Hessian is held at once
_SETS = 8  # each takes a pass of GPTQ's loop
_DAMPING = 1.5


class OutputHessian:
    """The sum of g gᵀ over the gradients of a layer's outputs, in bands along the diagonal, on the CPU."""

    def __init__(self, n: int) -> None:
        bands = -(-n // _BAND)
        width = -(-n // (bands * _SETS)) * _SETS
        self.sums = torch.zeros(bands, width, width, dtype=torch.float32, device="cpu")
        self.tokens = 0

    def add(self, g: Tensor) -> None:
        """Counts float32 gradients [M, N]. Each is tempered, or a few tokens would drown the rest."""
        norms = g.norm(dim=1, keepdim=True)
        bands = self._in_bands((g / norms.where(norms > 0, 1).sqrt()).T)
        self.sums += (bands @ bands.mT).cpu()
        self.tokens += int(norms.count_nonzero())

    def divide_outputs(self, scales: Tensor) -> None:
        bands = self._in_bands(scales.cpu()[:, None])
        self.sums *= bands * bands.mT

    def _in_bands(self, rows: Tensor) -> Tensor:
        bands, width, _ = self.sums.shape
        return F.pad(rows, (0, 0, 0, bands * width - len(rows))).view(bands, width, -1)


def refine(
    weights: Sequence[Tensor],
    rounded: Sequence[PlainWeight],
    factor: Factor,
    hessians: Sequence[OutputHessian],
) -> list[PlainWeight]:
    """`gptq.refine`, given the Hessian of each weight's outputs too."""
    sweeps = [_Sweep(*each) for each in zip(weights, rounded, hessians, strict=True)]
    for index in reversed(range(_SETS)):
        if active := [sweep for sweep in sweeps if len(sweep.rows[index])]:
            ws, plains, shifts = zip(*(sweep.problem(index) for sweep in active), strict=True)
            for sweep, plain in zip(active, gptq.refine(ws, plains, factor, shifts), strict=True):
                sweep.settle(index, plain)
    return [sweep.result for sweep in sweeps]


class _Sweep:
    """One weight on its way through the sets. A set takes as many outputs from each band."""

    def __init__(self, w: Tensor, rounded: PlainWeight, hessian: OutputHessian) -> None:
        order, lower = shrunk_cholesky(hessian.sums, hessian.tokens, _DAMPING)
        bands, width = order.shape
        size = width // _SETS
        self.w, self.result = w, replace(rounded, codes=rounded.codes.clone())
        self.errors = w.new_zeros(bands, width, w.shape[1], dtype=torch.float32)  # in the factor's order
        self.sets = [slice(start, start + size) for start in range(0, width, size)]
        self.feedback = [
            torch.linalg.solve_triangular(lower[:, s, s].mT, lower[:, s.stop :, s].mT, upper=True).to(
                w.device
            )
            for s in self.sets
        ]
        outputs = (order + width * torch.arange(bands, device="cpu")[:, None]).split(size, dim=1)
        # The last band is padded. These are each set's real outputs: as [band, place], and as rows of `w`.
        self.places = [(each < len(w)).nonzero().to(w.device).unbind(1) for each in outputs]
        self.rows = [each[each < len(w)].to(w.device) for each in outputs]

    def problem(self, index: int) -> tuple[Tensor, PlainWeight, Tensor]:
        shifts = self.feedback[index] @ self.errors[:, self.sets[index].stop :]
        return self.w[self.rows[index]], self.result.channels(self.rows[index]), shifts[self.places[index]]

    def settle(self, index: int, plain: PlainWeight) -> None:
        self.result.codes[self.rows[index]] = plain.codes
        self.errors[:, self.sets[index]][self.places[index]] = self.w[self.rows[index]] - plain.dequantize()
