"""Whether a row's bits must not depend on the rest of its batch, for the back ends that are Python."""

import torch
from torch import Tensor

required = False  # set by qops.batch_invariant


def matmul(x: Tensor, w: Tensor) -> Tensor:
    """x @ w. A BLAS picks its order of summation by shape and alignment, so each row may have to go alone."""
    if not required or len(x) == 0:
        return x @ w
    w = w.double()  # a BLAS sums a single row in one long chain, which would cost float32 its last bits
    return torch.cat([row.double().clone() @ w for row in x.split(1)]).to(x.dtype)


def tile_rows(m: int) -> int:
    """The number of rows for which a kernel should choose its tile."""
    return 64 if required else m
