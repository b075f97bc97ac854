"""What a checkpoint with 8-bit weights says of their 8-bit activations."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from qops.scheme import FLOAT_DTYPES, PlainWeight, expect

# The setting that `from_pretrained`'s `w8a8` overrides. Other readers pass over it.
SETTING = "qops_w8a8"


@dataclass(frozen=True)
class Rounding:
    """How a layer rounds its activations, to the type of its weights."""

    scaling: str  # one of SCALINGS, or "static"
    scale_names: tuple[str, ...] = ("input_scale",)  # that a static scale may have

    def applied(self, plain: PlainWeight, tensors: Mapping[str, Tensor]) -> PlainWeight:
        scaling = self._static_scale(tensors) if self.scaling == "static" else self.scaling
        scheme = replace(plain.scheme, activations=plain.scheme.weight_type, scaling=scaling)
        return replace(plain, scheme=scheme)

    def _static_scale(self, tensors: Mapping[str, Tensor]) -> float:
        if (name := next((name for name in self.scale_names if name in tensors), None)) is None:
            raise ValueError(f"{self.scale_names[0]} is missing, and the config asks for a static scale")
        expect(name, tensors[name].flatten(), (1,), FLOAT_DTYPES)
        if "input_zero_point" in tensors and tensors["input_zero_point"].float().any():
            raise ValueError(
                "input_zero_point is not 0, but the config says that the activations are symmetric"
            )
        return tensors[name].item()
