"""What the benchmark times: qops and the dense layer. The peers take the same form."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.quantize.configs import Config, marlin_int4
from qops.scheme import PlainWeight
from qops.tensor import MarlinQTensor, to_plain


@dataclass
class Layer:
    """One float [N, K] weight, and the token counts that it will meet."""

    weight: Tensor
    tokens: Sequence[int]
    group_size: int | None

    @functools.cached_property
    def int4(self) -> PlainWeight:
        """The weight in symmetric int4, which is the scheme that every peer runs."""
        return to_plain(MarlinQTensor.from_float(self.weight, marlin_int4(self.group_size, symmetric=True)))


class Kernel(NamedTuple):
    """A layer as one contender runs it: `call(x, *operands)` should give `x @ reference.T`."""

    call: Callable[..., Tensor]
    operands: tuple[Tensor, ...]  # all that a call streams from memory
    reference: Tensor  # float32

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in self.operands)


Contender = Callable[[Layer], Kernel]


def dense(layer: Layer) -> Kernel:
    return Kernel(F.linear, (layer.weight,), layer.weight.float())


def quantized(layer: Layer, config: Config) -> Kernel:
    """qops, called as a model calls it."""
    w = MarlinQTensor.from_float(layer.weight, config)
    return Kernel(F.linear, (w,), to_plain(w).dequantize(torch.float32))
