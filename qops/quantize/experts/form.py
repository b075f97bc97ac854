"""How a module holds its experts and gates them, and the way from there to what `qops.experts` takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from qops.backends.experts_block import ACTIVATIONS

DOWN = "down_proj"
_PROBES = 4096  # values on which a module's gate must agree with ours
_MAX_WIDTH = 1 << 15  # of the probe, since a config that no file has confirmed yet may claim any


class Gate(NamedTuple):
    """What lies between an expert's two products, as the options of `qops.experts`."""

    activation: str = "silu"
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0

    def apply(self, h: Tensor, gated: bool) -> Tensor:
        """`h` is the first product, with the gate first."""
        limit = math.inf if self.limit is None else self.limit
        gate, up = h.chunk(2, dim=-1) if gated else (h, None)
        v = ACTIVATIONS[self.activation][0](gate.clamp(max=limit), self.alpha)
        return v if up is None else v * (up.clamp(-limit, limit) + self.up_offset)


class Form(NamedTuple):
    """Pickled models hold this and its `Gate`, so neither can move, and a new field needs a default."""

    count: int  # type: ignore[assignment]  # E
    hidden: int  # H
    width: int  # I
    gated: bool
    transposed: bool  # the float parameters are [E, K, N]
    interleaved: bool = False  # their channels go gate, up, gate, up
    has_bias: bool = False  # each parameter's is named after it, as `down_proj_bias`
    weight_input: bool = False
    gate: Gate = Gate()

    @property
    def names(self) -> tuple[str, str]:
        """Of the two parameters."""
        return "gate_up_proj" if self.gated else "up_proj", DOWN

    def shape(self, name: str) -> tuple[int, int, int]:
        """Of a parameter as qops holds it."""
        if name == DOWN:
            return self.count, self.hidden, self.width
        return self.count, self.width * (1 + self.gated), self.hidden

    def to_qops(self, name: str, w: Tensor) -> Tensor:
        """A float parameter, or one expert of it, as [..., N, K] with the gate first."""
        w = w.mT if self.transposed else w
        return self.gate_first(w, -2) if name != DOWN else w

    def from_qops(self, name: str, w: Tensor) -> Tensor:
        """The inverse of `to_qops`."""
        if self.interleaved and name != DOWN:
            w = w.unflatten(-2, (2, -1)).transpose(-3, -2).flatten(-3, -2)
        return w.mT if self.transposed else w

    def gate_first(self, t: Tensor, dim: int = -1) -> Tensor:
        """Sorts the first product's channels, which lie along the negative `dim`."""
        if not self.interleaved:
            return t
        return t.unflatten(dim, (-1, 2)).transpose(dim - 1, dim).flatten(dim - 1, dim)


def fit_gate(form: Form, own: Callable[[Tensor], Tensor], numbers: Collection[float]) -> Form | None:
    """`form` with the options under which qops computes `own`, if any. `numbers` may be its limit or alpha.

    Names would not do: models clamp before the activation or after it, and call both a limit.
    """
    width, draw = min(form.width, _MAX_WIDTH), torch.Generator().manual_seed(0)
    h = torch.rand(
        -(-_PROBES // width), width * (1 + form.gated), generator=draw, dtype=torch.float64, device="cpu"
    )
    h = h.mul_(2).sub_(1).pow_(3).mul_(12).sinh_()  # most where activations bend, and some past any limit
    try:
        expected = own(h.clone())
    except Exception:  # it needs more than its input, so it is not a function that qops has
        return None

    kinds = [*((name, 1.0) for name in ACTIVATIONS), *(("silu", n) for n in numbers)]
    for (activation, alpha), limit, offset, interleaved in itertools.product(
        kinds, (None, *numbers), (0.0, 1.0), (False, True)[: 1 + form.gated]
    ):
        trial = form._replace(interleaved=interleaved, gate=Gate(activation, alpha, limit, offset))
        sorted_h = trial.gate_first(h)
        got = trial.gate.apply(sorted_h, form.gated)
        # Some models gate in float32, and `up` magnifies the activation's error.
        slack = 1e-5 * got.abs() + 1e-6 * (1 + sorted_h[:, -width:].abs() * form.gated)
        if got.shape == expected.shape and ((got - expected).abs() <= slack).all():
            return trial
    return None
