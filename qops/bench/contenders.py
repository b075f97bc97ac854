"""What the benchmark times: qops and the dense layer. The peers take the same form."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from qops.backends import dispatch
from qops.quantize.configs import Config, marlin_int4
from qops.scheme import ACTIVATION_DTYPES, PlainWeight, round_tokens, scale_groups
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
    """A layer as one contender runs it: `call(x, *operands)` should give `rounded(x) @ reference.T`."""

    call: Callable[..., Tensor]
    operands: tuple[Tensor, ...]  # all that a call streams from memory
    reference: Tensor  # float32
    activations: str | None = None  # what the call rounds each token of x to, within its time
    scaling: str | float = "token"

    def rounded(self, x: Tensor) -> Tensor:
        """x as the product sees it."""
        if self.activations is None:
            return x
        q, scales = round_tokens(x, ACTIVATION_DTYPES[self.activations], self.scaling)
        return scale_groups(q.float(), scales) if scales.ndim == 2 else q.float() * scales[:, None]

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in self.operands)


Contender = Callable[[Layer], Kernel]


def dense(layer: Layer) -> Kernel:
    return Kernel(F.linear, (layer.weight,), layer.weight.float())


def quantized(layer: Layer, config: Config) -> Kernel:
    """qops, called as a model calls it."""
    w = MarlinQTensor.from_float(layer.weight, config)
    scheme = w.scheme
    weight_only = scheme.activations == "fp8" and not scheme.is_w8a8 and not dispatch.fp8_runs(w.device)
    return Kernel(
        F.linear, (w,), to_plain(w).dequantize(), None if weight_only else scheme.activations, scheme.scaling
    )
