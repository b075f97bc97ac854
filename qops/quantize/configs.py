"""The configs: each turns one float weight into the plain form."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.limits import check_features
from qops.quantize import rounding
from qops.scheme import (
    ACTIVATION_DTYPES,
    FLOAT_DTYPES,
    PER_CHANNEL,
    SCALINGS,
    STATIC_REACH,
    PlainWeight,
    Scheme,
    check_exact_sum,
    largest_code,
)

GROUP_SIZES = (32, 64, 128, 256, PER_CHANNEL)
BLOCK = 128  # the channels, and the inputs, that share a scale under per="block"
# Weights rounded at a time: few enough for a CPU's cache, and enough on a GPU to hide the launches.
_LEAST_BLOCK, _CPU_BLOCK, _GPU_BLOCK = 1 << 15, 1 << 18, 1 << 24


class Config(abc.ABC):
    """How to quantize a weight. `marlin_int4()` and its siblings make one."""

    @property
    def smooths_for(self) -> str | None:
        """The type of the activations whose outliers calibration is to smooth, if any."""
        return None

    def with_input_peak(self, peak: float) -> Config:
        """The config for a layer whose inputs reached `peak` in calibration. 0 means that it saw none."""
        return self

    def quantize(self, w: Tensor, importance: Tensor | None = None) -> PlainWeight:
        """Quantizes an [N, K] weight on its own device. `importance`, [K], weights the search's errors."""
        self.check(w, "the weight")
        return self._quantize(w.detach(), importance)

    def check(self, w: Tensor, name: str) -> None:
        """Refuses a weight that this config cannot take. Quantizing can then fail only for lack of memory."""
        _check_weight(w, name)

    @abc.abstractmethod
    def _quantize(self, w: Tensor, importance: Tensor | None) -> PlainWeight: ...


def _check_weight(w: Tensor, name: str) -> None:
    if not isinstance(w, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(w).__name__}")
    if w.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} has dtype {w.dtype}, expected float16, bfloat16 or float32")
    if w.ndim != 2 or w.numel() == 0:
        raise ValueError(f"{name} has shape {list(w.shape)}, expected a matrix that is not empty")
    check_features(name, *w.shape)
    if w.is_meta:
        return
    peak = _peak(w.detach()).item()
    if not peak < float("inf"):
        raise ValueError(f"{name} is not finite: it holds {peak}")


def _peak(w: Tensor) -> Tensor:
    """The largest magnitude (or NaN) as float32, without a temporary the size of `w`."""
    return torch.maximum(w.amax(), -w.amin()).float()


def _scale_dtype(w: Tensor) -> torch.dtype:
    """Scales take 16 bits. For a float32 weight, only bfloat16 has the range."""
    return torch.bfloat16 if w.dtype == torch.float32 else w.dtype


def _in_blocks(
    w: Tensor,
    importance: Tensor | None,
    scheme: Scheme,
    round_groups: Callable[[Tensor, Tensor | None], tuple[Tensor, ...]],
    row_multiple: int = 1,
) -> list[Tensor]:
    """Applies `round_groups` to a few rows at a time. Gives its codes as [N, K] and its tables as [N, G]."""
    (n, k), groups = w.shape, scheme.groups(w.shape[1])
    width = k if groups == 1 else groups * scheme.group_size
    # A block's temporaries take some 20 bytes a weight. At an eighth, that is about the size of `w`.
    if w.is_cpu:  # a quarter, since there a small block costs more time
        size = min(_CPU_BLOCK, max(_LEAST_BLOCK, n * k // 4))
    else:
        size = max(_CPU_BLOCK, min(_GPU_BLOCK, n * k // 8))
    rows = n if w.is_meta else size // width
    emphasis = None if importance is None else F.pad(importance.sqrt(), (0, width - k)).view(groups, -1)
    blocks = []
    for block in w.split(max(rows // row_multiple, 1) * row_multiple):
        # Zeros fill a short last group. Every scheme holds 0 exactly, so they sway no choice.
        padded = F.pad(block.float(), (0, width - k)).contiguous()
        codes, *tables = round_groups(padded.view(len(block), groups, -1), emphasis)
        blocks.append([codes.flatten(1)[:, :k], *(table.flatten(1) for table in tables)])
    return [torch.cat(pieces) for pieces in zip(*blocks, strict=True)]


def _check_group_size(size: object) -> None:
    if size is not None and (not isinstance(size, int) or size not in GROUP_SIZES):
        raise ValueError(f"group_size must be 32, 64, 128, 256, -1 (per channel) or None, got {size!r}")


def _check_exact_sum(w: Tensor, name: str, config: str) -> None:
    try:
        check_exact_sum("int8", 1, w.shape[1])
    except ValueError as error:
        raise ValueError(f"{name} is too wide for {config}: {error}") from None


def _group_size_for(k: int, size: int | None) -> int:
    return size or next((size for size in (128, 64, 32) if k % size == 0), 128)


@dataclass(frozen=True)
class IntegerConfig(Config):
    bits: int
    group_size: int | None
    symmetric: bool
    search: bool
    activations: str | None = None
    smooth: bool = False

    def __post_init__(self) -> None:
        _check_group_size(self.group_size)

    @property
    def smooths_for(self) -> str | None:
        return self.activations if self.smooth else None

    def _quantize(self, w: Tensor, importance: Tensor | None) -> PlainWeight:
        scheme = Scheme(f"int{self.bits}", _group_size_for(w.shape[1], self.group_size), self.activations)
        codes, scales, zeros = _in_blocks(
            w,
            importance,
            scheme,
            lambda g, e: rounding.to_integers(g, e, self.bits, self.symmetric, self.search, _scale_dtype(w)),
        )
        return PlainWeight(scheme, codes, scales, None if self.symmetric else zeros)


@dataclass(frozen=True)
class QqqConfig(Config):
    group_size: int | None
    search: bool
    smooth: bool

    def __post_init__(self) -> None:
        _check_group_size(self.group_size)

    @property
    def smooths_for(self) -> str | None:
        return "int8" if self.smooth else None

    def check(self, w: Tensor, name: str) -> None:
        super().check(w, name)
        _check_exact_sum(w, name, "qqq_w4a8")

    def _quantize(self, w: Tensor, importance: Tensor | None) -> PlainWeight:
        scheme = Scheme("qqq", _group_size_for(w.shape[1], self.group_size), "int8")
        if scheme.groups(w.shape[1]) == 1:  # QQQ has no second level of scales then
            plain = IntegerConfig(4, PER_CHANNEL, True, self.search, "int8")._quantize(w, importance)
            return replace(plain, scales=plain.scales.float())
        codes, scales, channel_scales = _in_blocks(
            w, importance, scheme, lambda g, e: rounding.to_qqq(g, e, self.search, _scale_dtype(w))
        )
        return PlainWeight(scheme, codes, scales, channel_scales=channel_scales[:, 0])


@dataclass(frozen=True)
class Fp8Config(Config):
    group_size: int | None
    per: str | None

    def __post_init__(self) -> None:
        _check_group_size(self.group_size)
        if self.per not in (None, "tensor", "block"):
            raise ValueError(f"per must be 'tensor', 'block' or None, got {self.per!r}")
        if self.per and self.group_size != PER_CHANNEL:
            raise ValueError(f"give per={self.per!r} or group_size={self.group_size}, not both")

    def _quantize(self, w: Tensor, importance: Tensor | None) -> PlainWeight:
        size = BLOCK if self.per == "block" else _group_size_for(w.shape[1], self.group_size)
        return _to_bytes(w, Scheme("fp8", size), self.per)


def _to_bytes(w: Tensor, scheme: Scheme, per: str | None) -> PlainWeight:
    """8-bit codes, under scales that take the peak of each group, block or tensor to the largest code."""
    to_codes, tensor_peak = rounding.to_int8 if scheme.type.integer else rounding.to_fp8, _peak(w)

    def round_groups(groups: Tensor, _: Tensor | None) -> tuple[Tensor, Tensor]:
        peak = groups.abs().amax(-1, keepdim=True)
        if per == "tensor":
            peak = tensor_peak.expand_as(peak)
        elif per == "block":
            peak = torch.cat([rows.amax(0).expand_as(rows) for rows in peak.split(BLOCK)])
        return to_codes(groups, peak, _scale_dtype(w))

    return PlainWeight(scheme, *_in_blocks(w, None, scheme, round_groups, BLOCK if per == "block" else 1))


@dataclass(frozen=True)
class W8a8Config(Config):
    kind: str  # of the weights and of the activations
    per: str
    scaling: str
    smooth: bool
    input_peak: float | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.per not in ("channel", "tensor", "block"):
            raise ValueError(f"per must be 'channel', 'tensor' or 'block', got {self.per!r}")
        if self.scaling not in (*SCALINGS, "static"):
            raise ValueError(
                f"scaling must be 'token', 'group', 'tensor', 'static' or None, got {self.scaling!r}"
            )

    @property
    def smooths_for(self) -> str | None:
        # The search judges a scale for each token. A group's own scale confines an outlier already.
        return self.kind if self.smooth and self.scaling != "group" else None

    def with_input_peak(self, peak: float) -> Config:
        return replace(self, input_peak=peak) if self.scaling == "static" else self

    def check(self, w: Tensor, name: str) -> None:
        super().check(w, name)
        if self.scaling == "static" and self.input_peak is None:
            raise ValueError(
                f"{name} cannot take scaling='static' without data: call quantize_ with calibration="
            )
        if self.kind == "int8" and self.per != "block":
            _check_exact_sum(w, name, "w8a8_int8")

    def _quantize(self, w: Tensor, importance: Tensor | None) -> PlainWeight:
        scaling: str | float = self.scaling
        if scaling == "static":
            scale = (self.input_peak or 0) / largest_code(ACTIVATION_DTYPES[self.kind])
            scale = torch.tensor(scale, dtype=torch.float32, device="cpu").item()  # as files hold it
            scaling = scale if 1 / STATIC_REACH <= scale <= STATIC_REACH else "token"
        size = BLOCK if self.per == "block" else PER_CHANNEL
        return _to_bytes(w, Scheme(self.kind, size, self.kind, scaling), self.per)


@dataclass(frozen=True)
class Nvfp4Config(Config):
    search: bool
    least_peak: float = field(default=0.0, repr=False)  # of the layers that share the global scale

    def _quantize(self, w: Tensor, importance: Tensor | None) -> PlainWeight:
        scheme = Scheme("nvfp4", 16)
        # Files hold the global scale, so start from that. The bounds keep every product in float32's range.
        peak = _peak(w).clamp(min=self.least_peak).clamp(1e-30, 3.4e38)
        global_scale = rounding.FP8_MAX * rounding.FP4_MAX / peak
        scale = 1 / global_scale
        codes, scales = _in_blocks(
            w, importance, scheme, lambda g, e: rounding.to_nvfp4(g, e, scale, self.search, w.dtype)
        )
        return PlainWeight(scheme, codes, scales, channel_scales=scale.repeat(len(w)))


@dataclass(frozen=True)
class Mxfp4Config(Config):
    search: bool

    def _quantize(self, w: Tensor, importance: Tensor | None) -> PlainWeight:
        scheme = Scheme("mxfp4", 32)
        return PlainWeight(
            scheme,
            *_in_blocks(w, importance, scheme, lambda g, e: rounding.to_mxfp4(g, e, self.search, w.dtype)),
        )


def marlin_int4(group_size: int | None = None, symmetric: bool = False, *, search: bool = True) -> Config:
    """4-bit integers, with a scale and (unless `symmetric`) an integer zero point for each group of inputs.

    `group_size` is 32, 64, 128, 256 or -1 (per channel). None takes the largest of 128, 64 and 32 that
    divides K, or else 128 with a short last group. `search` clips a group where that lowers its error.
    """
    return IntegerConfig(4, group_size, symmetric, search)


def marlin_int8(group_size: int | None = None, symmetric: bool = True, *, search: bool = True) -> Config:
    """8-bit integers, with the options of `marlin_int4`. Zero points gain little here, so they are off."""
    return IntegerConfig(8, group_size, symmetric, search)


def marlin_fp8(group_size: int | None = PER_CHANNEL, *, per: str | None = None) -> Config:
    """FP8 (E4M3), with a scale for each channel or group, `per="tensor"`, or `per="block"` of 128 x 128."""
    return Fp8Config(group_size, per)


def marlin_nvfp4(*, search: bool = True) -> Config:
    """FP4 (E2M1), with an E4M3 scale for each 16 inputs and a float32 one for the tensor."""
    return Nvfp4Config(search)


def marlin_mxfp4(*, search: bool = True) -> Config:
    """FP4 (E2M1), with a power of two as the scale of each 32 inputs."""
    return Mxfp4Config(search)


def qqq_w4a8(group_size: int | None = 128, *, search: bool = True, smooth: bool = True) -> Config:
    """QQQ: 4-bit weights that become int8 values, times activations rounded to int8 for each token.

    Every product is an exact int32 sum, on every device. `smooth` lets calibration move the activations'
    outliers into the weights, and the other options are those of `marlin_int4`.
    """
    return QqqConfig(group_size, search, smooth)


def w4a8_fp8(group_size: int | None = 128, *, search: bool = True, smooth: bool = True) -> Config:
    """The weights of `marlin_int4(symmetric=True)`, times activations rounded to FP8 (E4M3) for each token.

    Only Hopper GPUs round the activations. Anywhere else it warns once, and runs weight-only.
    """
    return IntegerConfig(4, group_size, True, search, "fp8", smooth)


def w8a8_fp8(per: str = "channel", *, scaling: str | None = None, smooth: bool = False) -> Config:
    """E4M3 weights, with a scale `per` "channel", "tensor" or 128 x 128 "block", times FP8 activations.

    `scaling` gives the activations a scale for each "token", each "group" of 128 inputs of a token or each
    "tensor", or a "static" one that calibration finds. None takes groups for blocks, and else tokens.
    `smooth` lets calibration move the activations' outliers into the weights.
    """
    return W8a8Config("fp8", per, _scaling_for(per, scaling), smooth)


def w8a8_int8(per: str = "channel", *, scaling: str | None = None, smooth: bool = True) -> Config:
    """Symmetric int8 weights times int8 activations, with the options of `w8a8_fp8`."""
    return W8a8Config("int8", per, _scaling_for(per, scaling), smooth)


def _scaling_for(per: str, scaling: str | None) -> str:
    return ("group" if per == "block" else "token") if scaling is None else scaling
