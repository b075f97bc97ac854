"""What a code means, and the plain form in which every quantizer, reader and writer meets."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.limits import MAX_EXACT_INPUTS, MAX_FEATURES

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
PER_CHANNEL = -1
MIN_GROUP_SIZE = 32
ACTIVATION_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
TOKEN_GROUP = 128  # the inputs of a token that share a scale, where `scaling` is "group"
SCALINGS = ("token", "group", "tensor")
STATIC_REACH = 2.0**60  # of a static scale either way from 1, and of a value over it: no quotient overflows
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class WeightType:
    """A kind of code. Its name is what the ops take as `weight_type`."""

    bits: int
    integer: bool = False
    # The FP4 standards fix the group size, and keep each scale in one byte of this type.
    group_size: int | None = None
    byte_scales: torch.dtype | None = None

    @property
    def midpoint(self) -> int:
        """The zero point of a symmetric integer weight."""
        return 1 << (self.bits - 1)


def _read_weight_types() -> dict[str, WeightType]:
    """The rows of the table that the compiled libraries are built from."""
    table = Path(__file__).with_name("weight_types.def").read_text("utf-8")
    scale_dtypes = {"Float": None, "E4m3": torch.float8_e4m3fn, "E8m0": torch.float8_e8m0fnu}
    rows = (re.split(", *", row) for row in re.findall(r"^WEIGHT_TYPE\((.*?)\)", table, re.MULTILINE))
    return {
        name: WeightType(int(bits), codes.startswith("Int"), int(group) or None, scale_dtypes[scales])
        for name, bits, codes, group, scales in rows
    }


WEIGHT_TYPES = _read_weight_types()


def weight_type_named(name: str) -> WeightType:
    if name not in WEIGHT_TYPES:
        raise ValueError(f"unknown weight type {name!r}: expected one of {', '.join(WEIGHT_TYPES)}")
    return WEIGHT_TYPES[name]


@dataclass(frozen=True)
class Scheme:
    """A weight type, how many inputs share a scale, and what each token is rounded to before the product."""

    weight_type: str
    group_size: int
    activations: str | None = None  # a key of ACTIVATION_DTYPES, or None to take x as it is
    scaling: str | float = "token"  # the values of x that share a scale, or the static scale of them all

    def __post_init__(self) -> None:
        size, fixed = self.group_size, self.type.group_size
        if fixed is not None:
            if size != fixed:
                raise ValueError(f"{self.weight_type} needs groups of {fixed}, got {size}")
        elif size != PER_CHANNEL and (size < MIN_GROUP_SIZE or size & (size - 1)):
            raise ValueError(f"group size must be -1 or a power of two from {MIN_GROUP_SIZE} up, got {size}")
        elif size > MAX_FEATURES:
            raise ValueError(f"group size is {size:,}, and the limit is {MAX_FEATURES:,}")
        if self.activations is not None:
            check_activations(self.weight_type, self.activations)
        if self.scaling != "token":
            check_scaling(self.scaling)
            if not self.is_w8a8:
                raise ValueError(f"only W8A8 takes the scaling {self.scaling!r}")

    @property
    def is_w8a8(self) -> bool:
        return self.activations is not None and self.type.bits == 8

    @property
    def type(self) -> WeightType:
        return weight_type_named(self.weight_type)

    def describe_activations(self) -> str:
        if self.scaling == "token":
            return f"{self.activations} activations"
        scaled = f"per {self.scaling}" if isinstance(self.scaling, str) else f"by {self.scaling}"
        return f"{self.activations} activations scaled {scaled}"

    def groups(self, k: int) -> int:
        """How many groups `k` consecutive inputs make. The last may be short."""
        return 1 if self.group_size == PER_CHANNEL else -(-k // self.group_size)


def sum_dtype(x: Tensor) -> torch.dtype:
    """What a matmul must sum in. A BLAS's long chains would cost a float32 result its last bits."""
    return torch.float64 if x.is_cpu and x.dtype == torch.float32 else torch.float32


def sums_exactly(weight_type: str, groups: int) -> bool:
    """Whether a channel's product with int8 activations is a single int32 sum."""
    return weight_type == "qqq" or groups == 1


def check_activations(weight_type: str, activations: str) -> None:
    if weight_type not in {"int8": ("int4", "qqq", "int8"), "fp8": ("int4", "fp8")}.get(activations, ()):
        raise ValueError(f"{weight_type} weights do not take {activations} activations")


def check_scaling(scaling: str | float) -> None:
    if isinstance(scaling, str):
        if scaling not in SCALINGS:
            raise ValueError(f"unknown scaling {scaling!r}: expected one of {', '.join(SCALINGS)}")
    elif not 1 / STATIC_REACH <= scaling <= STATIC_REACH:
        raise ValueError(f"the activations' static scale is {scaling}, expected from 2^-60 to 2^60")


def check_exact_sum(weight_type: str, groups: int, k: int) -> None:
    """Refuses a weight that would sum more int8 products than an int32 is sure to hold."""
    if k > MAX_EXACT_INPUTS and sums_exactly(weight_type, groups):
        raise ValueError(f"an int32 sum over {k} inputs could overflow; the limit is {MAX_EXACT_INPUTS}")


def saturate_(values: Tensor) -> Tensor:
    """Rounds floats to the nearest int8 value, ties to even."""
    return values.round_().clamp_(-128, 127)


def largest_code(dtype: torch.dtype) -> int:
    return 448 if dtype.is_floating_point else 127


def round_tokens(x: Tensor, dtype: torch.dtype, scaling: str | float = "token") -> tuple[Tensor, Tensor]:
    """`x` as int8 or e4m3 values, and a float32 scale for each row, or [..., G] for each of its groups.

    A scale maps the largest value that shares it to 127 or 448. Under a static one, values saturate.
    """
    if scaling == "group":
        groups = F.pad(x, (0, -x.shape[-1] % TOKEN_GROUP)).unflatten(-1, (-1, TOKEN_GROUP))
        q, scales = round_tokens(groups, dtype)
        return q.flatten(-2)[..., : x.shape[-1]], scales
    limit, peaks = largest_code(dtype), x.abs().amax(-1).float()
    if scaling == "tensor":  # a row that is not finite spoils no other
        peaks = peaks.maximum(peaks.nan_to_num(0, 0).max())
    if isinstance(scaling, str):
        scales = peaks / torch.full_like(peaks, limit)  # by a number, CUDA would multiply by its reciprocal
        lowest = -limit
    else:
        scales = torch.full_like(peaks, scaling).where(peaks < scaling * STATIC_REACH, torch.nan)
        lowest = -limit if dtype.is_floating_point else -128
    q = (x.float() / torch.where(scales == 0, 1, scales)[..., None]).clamp_(lowest, limit)
    return (q if dtype.is_floating_point else q.round_()).to(dtype), scales


def scale_groups(q: Tensor, scales: Tensor) -> Tensor:
    """Float `q` [M, K] times the scales [M, G] of its groups."""
    return q * scales.repeat_interleave(TOKEN_GROUP, dim=1)[:, : q.shape[1]]


def code_values(weight_type: str, codes: Tensor) -> Tensor:
    """The float32 number that each uint8 code stands for, before zero points and scales."""
    kind = WEIGHT_TYPES[weight_type]
    if kind.integer:
        return codes.float()
    if kind.bits == 8:
        return codes.view(torch.float8_e4m3fn).float()
    magnitudes = torch.tensor(E2M1_MAGNITUDES, device=codes.device)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


def scale_values(weight_type: str, scales: Tensor) -> Tensor:
    """Stored scales as float32."""
    byte_type = WEIGHT_TYPES[weight_type].byte_scales
    return (scales.view(byte_type) if byte_type else scales).float()


@dataclass(frozen=True)
class PlainWeight:
    """A quantized [N, K] weight with one code to a byte, in the model's own order.

    With g the group of input k:

        w[n, k] = ((value(codes[n, k]) - zeros[n, g]) * scales[n, g] + offsets[n, g]) * channel_scales[n]

    Only integer codes have `zeros` or `offsets`, and never both. Without `zeros` they subtract the midpoint.
    "qqq" has neither, and saturates to an int8 value before it multiplies by `channel_scales`.
    """

    scheme: Scheme
    codes: Tensor  # uint8 [N, K]
    scales: Tensor  # [N, G]: fp16, bf16 or fp32; for FP4, the scale's byte as uint8
    zeros: Tensor | None = None  # uint8 [N, G]
    offsets: Tensor | None = None  # [N, G]: fp16, bf16 or fp32. This is how float zero points are held
    channel_scales: Tensor | None = None  # float32 [N]
    group_index: Tensor | None = None  # integer [K]: each input's group. None means k // group_size

    def __post_init__(self) -> None:
        if self.codes.ndim != 2 or self.scales.ndim != 2:
            shapes = f"{list(self.codes.shape)} and {list(self.scales.shape)}"
            raise ValueError(f"codes and scales must be matrices, got {shapes}")
        kind, (n, k) = self.scheme.type, self.codes.shape
        g = self.scheme.groups(k) if self.group_index is None else self.scales.shape[1]
        expect("codes", self.codes, (n, k), (torch.uint8,))
        expect("scales", self.scales, (n, g), (torch.uint8,) if kind.byte_scales else FLOAT_DTYPES)
        expect("zeros", self.zeros, (n, g), (torch.uint8,))
        expect("offsets", self.offsets, (n, g), FLOAT_DTYPES)
        expect("channel_scales", self.channel_scales, (n,), (torch.float32,))
        expect("group_index", self.group_index, (k,), (torch.int32, torch.int64))
        check_tables(self.scheme.weight_type, self.scales, self.zeros, self.offsets, self.channel_scales)
        if self.scheme.activations and (self.zeros is not None or self.offsets is not None):
            raise ValueError(f"{self.scheme.activations} activations need symmetric weights")
        if self.scheme.activations == "int8":
            check_exact_sum(self.scheme.weight_type, g, k)

    def input_groups(self) -> Tensor:
        """The group of each input, as int64 [K]."""
        if self.group_index is not None:
            return self.group_index.long()
        inputs = torch.arange(self.codes.shape[1], device=self.codes.device)
        size = self.scheme.group_size
        return torch.zeros_like(inputs) if size == PER_CHANNEL else inputs // size

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The [N, K] weight, computed in float32 and rounded once to `dtype`."""
        name, groups = self.scheme.weight_type, self.input_groups()
        w = code_values(name, self.codes)
        if self.scheme.type.integer:
            w -= self.scheme.type.midpoint if self.zeros is None else self.zeros[:, groups]
        w *= scale_values(name, self.scales)[:, groups]
        if name == "qqq":
            saturate_(w)
        if self.offsets is not None:
            w += self.offsets[:, groups]
        if self.channel_scales is not None:
            w *= self.channel_scales[:, None]
        return w.to(dtype)

    def channels(self, index: slice | Tensor) -> PlainWeight:
        """The weight's rows at `index`."""
        names = ("codes", "scales", "zeros", "offsets", "channel_scales")
        return replace(self, **{n: t[index] for n in names if (t := getattr(self, n)) is not None})

    def inputs(self, index: slice | Tensor) -> PlainWeight:
        """The weight's columns at `index`. Groups that the cut passes through become short."""
        used, groups = self.input_groups()[index].unique(return_inverse=True)
        if self.scheme.group_size == PER_CHANNEL:
            return replace(self, codes=self.codes[:, index], group_index=None)
        return replace(self, codes=self.codes[:, index], group_index=groups, **self.group_columns(used))

    def group_columns(self, groups: Tensor) -> dict:
        """Those columns of each per-group tensor, by field name."""
        names = ("scales", "zeros", "offsets")
        return {n: t[:, groups] for n in names if (t := getattr(self, n)) is not None}


def expect(name: str, t: Tensor | None, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> None:
    """Refuses a tensor that is present with another shape or dtype."""
    if t is None:
        return
    if t.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {t.dtype}, expected {' or '.join(map(str, dtypes))}")
    if t.shape != shape:
        raise ValueError(f"{name} has shape {list(t.shape)}, expected {list(shape)}")


def check_tables(
    weight_type: str,
    scales: Tensor,
    zeros: Tensor | None,
    offsets: Tensor | None,
    channel_scales: Tensor | None,
) -> None:
    """Refuses a set of tables that the weight type cannot have."""
    if weight_type == "qqq" and (scales.dtype != torch.float16 or channel_scales is None):
        raise ValueError("qqq weights need float16 group scales, and channel scales")
    if zeros is not None and offsets is not None:
        raise ValueError("a weight has integer zeros or float offsets, not both")
    if (zeros is not None or offsets is not None) and weight_type not in ("int4", "int8"):
        raise ValueError(f"{weight_type} weights have no zero points")
