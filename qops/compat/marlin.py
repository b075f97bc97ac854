"""IST-DASLab's Marlin, as text-generation-inference calls it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from qops import ops
from qops.compat._shared import check_one_device, check_result
from qops.formats.marlin import check_marlin, permute_scales, read_marlin, tile_codes
from qops.layout import PackedWeight, pack, unpack
from qops.ops.marlin import ForeignWeight, linear_into
from qops.scheme import FLOAT_DTYPES, expect

__all__ = ["MarlinLinear", "MarlinWeight", "mul"]

_PARTS = ("codes", "scales", "order")


def mul(
    A: Tensor,
    B: Tensor,
    C: Tensor,
    s: Tensor,
    workspace: Tensor | None,
    thread_k: int = -1,
    thread_n: int = -1,
    sms: int = -1,
    max_par: int = 16,
) -> None:
    """Writes A [M, K] times the weight into C [M, N]. The arguments after `s` have no effect."""
    check_one_device(A=A, B=B, C=C, s=s)
    check_marlin(B, s)
    check_result("C", C, (*A.shape[:-1], s.shape[1]))
    linear_into(C, A, ForeignWeight("int4", B, s))


@dataclass
class MarlinWeight:
    """Marlin's int32 codes [K / 16, 2N] and its scales [G, N]."""

    B: Tensor
    s: Tensor

    def get_linear(self, bias: Tensor | None) -> MarlinLinear:
        return MarlinLinear(B=self.B, s=self.s, bias=bias)


class MarlinLinear(nn.Module):
    """A linear layer from Marlin's tensors. It keeps only its own layout, and its state dict is Marlin's."""

    codes: Tensor
    scales: Tensor
    order: Tensor | None
    bias: Tensor | None

    def __init__(self, *, B: Tensor, s: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        check_one_device(B=B, s=s, bias=bias)
        w = pack(read_marlin(B, s.detach()), s.dtype)
        self.out_features, self.in_features, _ = w.extent.shape
        expect("bias", bias, (self.out_features,), FLOAT_DTYPES)
        for name in _PARTS:
            self.register_buffer(name, getattr(w, name), persistent=False)
        self.register_buffer("bias", bias)

    @property
    def B(self) -> Tensor:
        """A copy of the codes in Marlin's layout. `load_state_dict` is the way to change them."""
        return tile_codes(unpack(self._weight()).codes, 4)

    @property
    def s(self) -> Tensor:
        """A copy of the scales in Marlin's layout."""
        return permute_scales(self.scales)

    def forward(self, A: Tensor) -> Tensor:
        return ops.linear(A, self._weight(), None if self.bias is None else self.bias.to(A.dtype))

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )

    def _weight(self) -> PackedWeight:
        extent = self.scales.new_empty(self.out_features, self.in_features, 0)
        return PackedWeight(extent, self.codes, self.scales, None, None, None, self.order, "int4")

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "B"], destination[prefix + "s"] = self.B, self.s
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, local_metadata: dict, *rest: Any) -> None:
        # A stand-in with Marlin's buffers gets PyTorch's own handling of `assign`, wrong shapes and odd keys.
        stand_in = nn.Module()
        for name in ("B", "s", "bias"):
            stand_in.register_buffer(name, getattr(self, name))
        stand_in._load_from_state_dict(state_dict, prefix, local_metadata, *rest)
        B, s = stand_in.get_buffer("B"), stand_in.get_buffer("s").detach()
        w, self.bias = pack(read_marlin(B, s), s.dtype), stand_in._buffers["bias"]
        for name in _PARTS:
            if local_metadata.get("assign_to_params_buffers"):
                setattr(self, name, getattr(w, name))
            elif (part := getattr(self, name)) is not None:
                part.copy_(getattr(w, name))  # in place, since a CUDA graph may hold the address
