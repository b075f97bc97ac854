"""A weight that has been chosen for quantizing, with its config."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from qops.limits import check_experts
from qops.quantize.configs import Config
from qops.quantize.experts import Experts
from qops.scheme import PlainWeight
from qops.tensor import MarlinQTensor


@dataclass(frozen=True)
class Layer:
    """One weight to quantize. Several modules hold it if it is tied."""

    modules: dict[str, nn.Module]  # by name
    config: Config
    transposed: bool  # the modules hold it as [K, N]
    attribute: str = field(default="weight", kw_only=True)

    @property
    def name(self) -> str:
        return next(iter(self.modules))

    @property
    def module(self) -> nn.Module:
        return self.modules[self.name]

    @property
    def weight(self) -> Tensor:
        """As the modules hold it."""
        return self.module.get_parameter(self.attribute)

    @property
    def slots(self) -> list[tuple[nn.Module, str]]:
        return [(module, self.attribute) for module in self.modules.values()]

    def check(self, w: Tensor, name: str) -> None:
        """Refuses a weight, as the modules would hold it, that the config cannot quantize."""
        self.config.check(w.t() if self.transposed else w, name)

    def dense(self, quantized: Tensor) -> Tensor:
        """The float parameter that would compute the same."""
        return quantized.dequantize()


@dataclass(frozen=True)
class Stack(Layer):
    """One of the two parameters of stacked experts. It goes by its own name, and not its module's."""

    experts: Experts

    def check(self, w: Tensor, name: str) -> None:
        check_experts(len(w))
        for index, matrix in enumerate(w[:1] if w.is_meta else w):
            super().check(matrix, f"expert {index} of {name}")

    def quantize(self, w: Tensor) -> MarlinQTensor:
        """One expert's [N, K] weight, or the stack, in qops's form."""
        return MarlinQTensor.from_float(w, self.config)

    @torch.inference_mode(False)
    def quantize_whole(self, w: Tensor, device: torch.device | None = None) -> Tensor:
        """The module's own float parameter, of which one expert at a time goes to `device`."""
        matrices = (self.experts.form.to_qops(self.attribute, each) for each in w.detach())
        if w.is_meta:
            return torch.stack([self.quantize(next(matrices))] * len(w))
        return torch.stack([self.quantize(each.to(device)).to(w.device) for each in matrices])

    def dense(self, quantized: Tensor) -> Tensor:
        return self.experts.form.from_qops(self.attribute, quantized.dequantize()).contiguous()


@dataclass(frozen=True)
class WeightOnly(Config):
    """The weights of a config for 8-bit activations, which experts do not take."""

    config: Config

    def _quantize(self, w: Tensor, importance: Tensor | None) -> PlainWeight:
        plain = self.config._quantize(w, importance)
        return replace(plain, scheme=replace(plain.scheme, activations=None, scaling="token"))
