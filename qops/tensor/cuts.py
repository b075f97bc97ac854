"""Takes channels or inputs from a packed weight, or adds some that are zero. Every result is exact."""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from qops.layout import PackedWeight, pack, unpack
from qops.scheme import PER_CHANNEL, PlainWeight, Scheme
from qops.tensor.errors import unsupported

_TABLES = ("scales", "zeros", "offsets")


def unpack_columns(w: PackedWeight, scheme: Scheme) -> PlainWeight:
    """The columns stay in their packed order, so no value has to be read to sort them again."""
    return unpack(w._replace(extent=w.extent.new_empty(len(w.extent), w.columns, 0), order=None), scheme)


def take_channels(w: PackedWeight, scheme: Scheme, index: slice | Tensor) -> PackedWeight:
    cut, k = pack(unpack_columns(w, scheme).channels(index), w.extent.dtype), w.extent.shape[1]
    order = None if w.order is None else w.order.clone()
    return cut._replace(extent=w.extent.new_empty(cut.extent.shape[0], k, 0), order=order)


def take_inputs(w: PackedWeight, scheme: Scheme, index: slice | Tensor) -> PackedWeight:
    if w.order is None and w.scales.shape[0] == 1:
        plain = unpack(w, scheme)
        codes = plain.codes[:, index]
        if scheme.groups(codes.shape[1]) == 1:
            return pack(replace(plain, codes=codes), w.extent.dtype)
    if isinstance(index, slice) and (w.codes.is_meta or is_fake(w.codes)):
        return _hide_inputs(w, index)
    return pack(unpack(w, scheme).inputs(index), w.extent.dtype)


def _hide_inputs(w: PackedWeight, index: slice) -> PackedWeight:
    """A slice for traced code, which cannot read `order` to learn how many groups are left.

    It keeps every column, and has those outside the slice hold no input. That also spares each call a repack.
    """
    n, k, _ = w.extent.shape
    kept, order = range(k)[index], w.order
    if order is None:
        order = torch.arange(w.scales.shape[0] * w.group_size, dtype=torch.int32, device=w.codes.device)
        chunks = -(-order.shape[0] // 64) * (w.codes.shape[1] // -(-k // 64))
        w = w._replace(codes=F.pad(w.codes, (0, 0, 0, chunks - w.codes.shape[1])))  # a short group's rest
    is_kept = (kept.start <= order) & (order < kept.stop) & ((order - kept.start) % kept.step == 0)
    order = torch.where(is_kept, (order - kept.start) // kept.step, -1)
    return w._replace(extent=w.extent.new_empty(n, len(kept), 0), order=order)


def pad(w: PackedWeight, scheme: Scheme, channels: int, inputs: int) -> PackedWeight:
    """Appends channels and inputs whose weights are zero, as DTensor does to even out its shards."""
    plain = unpack(w, scheme)
    tables = {name: t for name in _TABLES if (t := getattr(plain, name)) is not None}
    codes, groups = F.pad(plain.codes, (0, inputs)), plain.group_index
    if inputs and scheme.group_size != PER_CHANNEL:  # a group of their own, whose scale is zero
        groups = F.pad(plain.input_groups(), (0, inputs), value=plain.scales.shape[1])
        tables = {name: F.pad(t, (0, 1)) for name, t in tables.items()}
    elif inputs and scheme.type.integer:
        if plain.offsets is not None:
            raise unsupported("added inputs beside float zero points for whole channels")
        codes[:, -inputs:] = scheme.type.midpoint if plain.zeros is None else plain.zeros
    tables = {name: F.pad(t, (0, 0, 0, channels)) for name, t in tables.items()}
    if plain.channel_scales is not None:
        tables["channel_scales"] = F.pad(plain.channel_scales, (0, channels))
    padded = replace(plain, codes=F.pad(codes, (0, 0, 0, channels)), group_index=groups, **tables)
    return pack(padded, w.extent.dtype)
