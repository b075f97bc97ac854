"""The damping of thorough calibration: each feature gets a multiple of what the others leave unexplained.

Damping by the diagonal hides the features that are nearly sums of others, where rounding can gain the most.
"""

from __future__ import annotations

import torch
from torch import Tensor

_MIN_RIDGE = 1e-3
_RIDGES = 8  # each ten times the last. From K on, the diagonal dominates
# What even a feature that is always zero counts for, of a typical one, and the tokens that back that belief.
_MIN_ENERGY = 0.01
_PRIOR_TOKENS = 16


def shrunk_cholesky(sums: Tensor, tokens: int, strength: float) -> tuple[Tensor, Tensor]:
    """The features from the weakest to the strongest, and the damped matrix's Cholesky factor in that order.

    `sums` is [..., K, K], of which the lower triangles count. The factor is in units of its largest entry.
    """
    energy = _diagonal(sums) / (unit := _diagonal(sums).max())
    typical = energy[energy > 0].median().clamp(min=1e-20)
    norms = (energy + typical * (_MIN_ENERGY + _PRIOR_TOKENS / tokens)).sqrt()
    correlations = sums.tril().add_(sums.tril(-1).mT).div_(unit)
    correlations.div_(norms[..., None]).div_(norms[..., None, :])
    own = _diagonal(correlations).clone()

    # With few tokens, the others explain any feature by chance.
    ridge = _MIN_RIDGE + sums.shape[-1] / tokens
    for _ in range(_RIDGES):
        _diagonal(correlations).copy_(own + ridge)
        lower, failed = torch.linalg.cholesky_ex(correlations)
        if not failed.any():
            damped = own + strength / _diagonal(torch.cholesky_inverse(lower)) + ridge / 10
            del lower  # each of these matrices may take a GB
            _diagonal(correlations).copy_(damped)
            order = (damped * norms**2).argsort(stable=True)
            lower, failed = torch.linalg.cholesky_ex(_permuted(correlations, order))
            if not failed.any():
                return order, lower.mul_(norms.gather(-1, order)[..., None])
        ridge *= 10  # float32's own errors outweighed it
    raise ValueError("no damping makes the Hessian of the calibration data positive definite")


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)


def _permuted(matrices: Tensor, order: Tensor) -> Tensor:
    rows = matrices.gather(-2, order[..., None].expand_as(matrices))
    return rows.gather(-1, order[..., None, :].expand_as(matrices))
