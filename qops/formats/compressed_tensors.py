"""The tensors of compressed-tensors: `weight_packed` or `weight` [N, ...], `weight_scale` and their kin."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qops.formats.fields import pack_fields, unpack_fields
from qops.formats.groups import check_group_index, group_count, read_grouping, stored_grouping
from qops.scheme import FLOAT_DTYPES, PER_CHANNEL, TOKEN_GROUP, WEIGHT_TYPES, PlainWeight, Scheme, expect

ALL_CHANNELS = -1
Peers = Collection[tuple[int, int]]  # K and the group size of weights that a reader needs to be alike
_SCALE_DTYPES = {"nvfp4": (torch.float8_e4m3fn,), "mxfp4": (torch.uint8,)}
_EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
_FP8_BLOCK, _MX_GROUP = 128, 32
_FINEST_GROUP = 8  # below this, repeated scales would outweigh the codes
_MOST_PADDING = 256  # columns for each input: every input alone in a group of the largest usual size


@dataclass(frozen=True)
class Encoding:
    """What the config must say for one weight's tensors to be understood."""

    weight_type: str
    group_size: int  # the inputs that share a scale
    channels: int = 1  # and the channels: several in a block, or ALL_CHANNELS
    symmetric: bool = True
    act_order: bool = False
    # The format's reader refuses a short last group, so such a weight's scales are repeated over smaller
    # groups that divide K. This is the size that they came from.
    true_group_size: int | None = None
    or_smaller: bool = False  # it is the largest among weights that must share one encoding, as experts must
    # Beyond the format: `weight_offset`, `weight_channel_scale`, or more groups than the size accounts for.
    extended: bool = False
    activations: str | None = None
    byte_scales: bool = False  # MXFP8, for writing: a reader sees it in the dtype
    scaling: str = "token"  # of the activations, for writing: one of SCALINGS, or "static"

    @property
    def is_w8a8(self) -> bool:
        return self.activations == self.weight_type

    @property
    def unpacked(self) -> bool:
        """Whether integer codes are written one to a byte, which is how readers expect them for int8 x."""
        return self.activations == "int8" and self.weight_type != "qqq"


def read_compressed(
    tensors: Mapping[str, Tensor], encoding: Encoding, n: int, k: int, scale_name: str = "weight_scale"
) -> PlainWeight:
    """The [n, k] weight that `tensors` hold. FP8 releases and ModelOpt lay theirs out in the same way."""
    name, size = encoding.weight_type, encoding.group_size
    if "weight_shape" in tensors and (shape := tensors["weight_shape"].tolist()) != [n, k]:
        raise ValueError(f"weight_shape is {shape}, but the model's config makes it {[n, k]}")
    codes = _read_codes(tensors, name, n, k)

    scales, g_idx = tensors[scale_name], tensors.get("weight_g_idx")
    if scales.dtype in _EXPONENT_DTYPES and name in ("fp8", "mxfp4"):
        scales = scales.view(torch.uint8)
        if name == "fp8":  # bfloat16 holds each of these powers of two
            scales = scales.view(torch.float8_e8m0fnu).float().bfloat16()
    if g_idx is not None and not encoding.act_order and (g_idx == -1).all():
        g_idx = None  # allocated and never filled in
    ragged = encoding.extended and g_idx is not None and scales.ndim == 2
    groups = scales.shape[1] if ragged else group_count(k, size)
    label = f"{scale_name} (group size {size}, {k} inputs)"
    scales = _per_channel(label, scales, _SCALE_DTYPES.get(name, FLOAT_DTYPES), encoding, n, groups)
    zeros = _read_zeros(tensors.get("weight_zero_point"), encoding, n, groups)
    if g_idx is not None:
        check_group_index("weight_g_idx", g_idx, k, groups)

    if encoding.true_group_size:
        size, step = encoding.true_group_size, encoding.true_group_size // size
        while encoding.or_smaller and step % 2 == 0 and not all(_repeats(t, step) for t in (scales, zeros)):
            size, step = size // 2, step // 2
        scales = _without_repeats("weight_scale", scales, step)
        zeros = None if zeros is None else _without_repeats("weight_zero_point", zeros, step)
    if name in _SCALE_DTYPES:
        scheme, scales = Scheme(name, size), scales.view(torch.uint8)
    elif ragged:
        if groups * size > _MOST_PADDING * k:
            raise ValueError(f"weight_scale has {groups} groups of {size}, far too many for {k} inputs")
        scheme = Scheme(name, size)
    else:
        scheme, g_idx = read_grouping(name, k, scales, size, g_idx)

    channel_scales = tensors.get("weight_channel_scale")
    if (global_scale := tensors.get("weight_global_scale")) is not None:
        expect("weight_global_scale", global_scale.flatten(), (1,), (*FLOAT_DTYPES, torch.float64))
        channel_scales = _reciprocal(global_scale).flatten().repeat(n)
    scheme = replace(scheme, activations=encoding.activations)
    return PlainWeight(scheme, codes, scales, zeros, tensors.get("weight_offset"), channel_scales, g_idx)


def _reciprocal(scale: Tensor) -> Tensor:
    return (1 / scale.to(torch.promote_types(scale.dtype, torch.float32))).float()


def _read_codes(tensors: Mapping[str, Tensor], weight_type: str, n: int, k: int) -> Tensor:
    kind = WEIGHT_TYPES[weight_type]
    name = "weight_packed" if "weight_packed" in tensors else "weight"
    if weight_type.endswith("fp4") or (name == "weight_packed" and weight_type != "fp8"):
        dtype = torch.int32 if kind.integer else torch.uint8
        words = -(-k * kind.bits // (8 * dtype.itemsize))
        expect(f"{name} ({kind.bits} bits, {k} inputs)", tensors[name], (n, words), (dtype,))
        return unpack_fields(tensors[name], kind.bits, axis=1)[:, :k]
    weight = tensors["weight"]
    expect("weight", weight, (n, k), (torch.int8 if kind.integer else torch.float8_e4m3fn,))
    return _biased("weight", weight, kind.bits) if kind.integer else weight.view(torch.uint8)


def _read_zeros(zeros: Tensor | None, encoding: Encoding, n: int, groups: int) -> Tensor | None:
    if zeros is None:
        return None
    kind, name = WEIGHT_TYPES[encoding.weight_type], "weight_zero_point"
    if zeros.dtype == torch.int32 and kind.integer:
        expect(name, zeros, (-(-n * kind.bits // 32), groups), (torch.int32,))
        zeros = unpack_fields(zeros, kind.bits, axis=0)[:n]
    elif encoding.symmetric and not zeros.float().any():
        return None
    else:
        zeros = _biased(name, _per_channel(name, zeros, (torch.int8,), encoding, n, groups), kind.bits)
    if encoding.symmetric and (zeros != kind.midpoint).any():
        raise ValueError(f"{name} is not 0, but the config says that the weight is symmetric")
    return None if encoding.symmetric else zeros


def _biased(name: str, signed: Tensor, bits: int) -> Tensor:
    """Signed values as unsigned codes."""
    codes = signed.view(torch.uint8) + (1 << (bits - 1))
    if int(codes.max()) >> bits:
        raise ValueError(f"{name} spans {int(signed.min())} to {int(signed.max())}: more than {bits} bits")
    return codes


def _per_channel(
    name: str, table: Tensor, dtypes: tuple[torch.dtype, ...], encoding: Encoding, n: int, groups: int
) -> Tensor:
    """Scales or zero points with a row for each channel, however many channels share one in the file."""
    channels = n if encoding.channels == ALL_CHANNELS else min(encoding.channels, n)
    if table.ndim < 2 and groups == 1:
        table = table.reshape(-1, 1)
    expect(name, table, (-(-n // channels), groups), dtypes)
    return table if channels == 1 else table.repeat_interleave(channels, dim=0)[:n]


def _repeats(table: Tensor | None, step: int) -> bool:
    return table is None or table.equal(
        table[:, torch.arange(table.shape[1], device=table.device) // step * step]
    )


def _without_repeats(name: str, table: Tensor, step: int) -> Tensor:
    if not _repeats(table, step):
        raise ValueError(f"{name} does not repeat each value {step} times, as the config says")
    return table[:, ::step]


def write_compressed(plain: PlainWeight, peers: Peers = ()) -> tuple[dict[str, Tensor], Encoding]:
    """The inverse of `read_compressed`. Integers get the same group size as their `peers`, if they can."""
    name, kind, (n, k) = plain.scheme.weight_type, plain.scheme.type, plain.codes.shape
    size, act_order = stored_grouping(plain)
    sizes = [own for _, own in peers] or [PER_CHANNEL]
    common = math.gcd(*sizes, *(inputs for inputs, _ in peers))
    shares = kind.integer and plain.group_index is None and _FINEST_GROUP <= common < max(sizes)
    if kind.group_size:
        size, act_order = kind.group_size, plain.group_index is not None
    elif plain.scales.shape[1] == 1 and size != k and not shares:
        size = PER_CHANNEL
    tensors = _write_channel_scales(plain)
    if plain.offsets is not None:
        tensors["weight_offset"] = plain.offsets
    ragged = size is None or group_count(k, size) != plain.scales.shape[1]
    extended = ragged or "weight_offset" in tensors or "weight_channel_scale" in tensors
    if size is None or (extended and act_order):
        size = plain.scheme.group_size
    encoding = Encoding(name, size, symmetric=plain.zeros is None, act_order=act_order, extended=extended)

    tables: dict = {"scales": plain.scales, "zeros": plain.zeros}
    divisor, largest = (common, max(sizes)) if shares else (math.gcd(k, size), size)
    has_blocks = name == "fp8" or plain.scheme.is_w8a8
    if has_blocks and not (act_order or extended) and (special := _write_block_scales(plain, size)):
        tables["scales"], encoding = special
    elif _FINEST_GROUP <= divisor < largest and not (act_order or extended or kind.group_size):
        tables |= plain.group_columns(torch.arange(0, k, divisor, device=plain.codes.device) // size)
        encoding = replace(encoding, group_size=divisor, true_group_size=largest, or_smaller=shares)

    if not isinstance(scaling := plain.scheme.scaling, str):
        tensors["input_scale"], scaling = torch.tensor([scaling], dtype=torch.float32), "static"
    elif scaling == "group" and k <= TOKEN_GROUP:
        scaling = "token"
    encoding = replace(encoding, activations=plain.scheme.activations, scaling=scaling)

    if encoding.unpacked:
        tensors["weight"] = (plain.codes - kind.midpoint).view(torch.int8)
    elif kind.integer:
        tensors["weight_packed"] = pack_fields(plain.codes, kind.bits, axis=1)
        tensors["weight_shape"] = torch.tensor([n, k])
    elif name == "fp8":
        tensors["weight"] = plain.codes.view(torch.float8_e4m3fn)
    else:
        tensors["weight_packed"] = pack_fields(plain.codes, kind.bits, axis=1, dtype=torch.uint8)
    tensors["weight_scale"] = tables["scales"].view(_SCALE_DTYPES.get(name, (tables["scales"].dtype,))[0])
    if plain.zeros is not None:
        tensors["weight_zero_point"] = pack_fields(tables["zeros"], kind.bits, axis=0)
    if act_order:
        tensors["weight_g_idx"] = plain.input_groups().int()
    return tensors, encoding


def _write_block_scales(plain: PlainWeight, size: int) -> tuple[Tensor, Encoding] | None:
    """The engines take no FP8 in groups, unless those make a channel, blocks or MXFP8."""
    name, scales, k = plain.scheme.weight_type, plain.scales, plain.codes.shape[1]
    if scales.shape[1] == 1:
        return scales, Encoding(name, PER_CHANNEL)
    if not plain.scheme.is_w8a8 and size == _MX_GROUP and k % size == 0 and scales.dtype == torch.bfloat16:
        exponents = scales.float().to(torch.float8_e8m0fnu)
        if torch.equal(exponents.float(), scales.float()):
            return exponents.view(torch.uint8), Encoding("fp8", size, byte_scales=True)
    for channels in (size, _FP8_BLOCK):
        blocks = scales[::channels]
        if torch.equal(blocks.repeat_interleave(channels, dim=0)[: len(scales)], scales):
            return blocks, Encoding(name, size, channels)
    return None


def _write_channel_scales(plain: PlainWeight) -> dict[str, Tensor]:
    scales = plain.channel_scales
    if plain.scheme.weight_type != "nvfp4":
        return {} if scales is None else {"weight_channel_scale": scales}
    if scales is None:
        return {"weight_global_scale": torch.ones(1)}
    # The file's scale divides. 1 / (1 / x) is x whenever x is itself a reciprocal, but two neighbours may
    # have the same one. Tools mostly write a 16-bit number, so that is tried first. ModelOpt's multiplier
    # may be the reciprocal of no float32 at all: other readers round the float64 as they load it.
    nearest = 1 / scales[:1]
    for global_scale in (
        nearest.bfloat16().float(),
        nearest.half().float(),
        nearest,
        1 / scales[:1].double(),
    ):
        if (_reciprocal(global_scale) == scales).all():
            return {"weight_global_scale": global_scale}
    return {"weight_channel_scale": scales}
