"""Lets autograd see a compiled write to a weight.

The compiler counts the write on the weight, but the backward pass keeps the weight's parts. Inductor's
kernels write to those directly, and a graph may hold no op that has only an effect.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qops.ops.define import define


def _to_write(target: Tensor, value: Tensor) -> Tensor:
    """A copy of `value`, which the graph is about to write to `target`."""
    torch.autograd.graph.increment_version(target)
    return value.clone()


to_write = define("_qops::to_write(Tensor target, Tensor value) -> Tensor", _to_write, lambda _, v: v.clone())
