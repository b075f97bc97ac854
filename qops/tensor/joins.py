"""`torch.stack` and `torch.cat` of quantized weights. Every result is exact.

The weights need only share a weight type. Each takes on what the others have, with no change of value:
zero points at the midpoint, offsets of 0, channel scales of 1, smaller groups, or an order of its columns.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from qops.layout import BLOCK_K, TILE_N, PackedWeight, pack, unpack
from qops.limits import check_experts, check_features
from qops.scheme import MIN_GROUP_SIZE, PER_CHANNEL, PlainWeight, Scheme
from qops.tensor import cuts
from qops.tensor.core import EXPERTS, HANDLERS, MarlinQTensor, axis, check_weight_only
from qops.tensor.errors import unsupported

_TABLES = ("scales", "zeros", "offsets", "channel_scales")


def _with_same_tables(weights: Sequence[PackedWeight], scheme: Scheme) -> list[PackedWeight]:
    """Each weight with every table that any of them has, in a dtype that holds them all."""
    dtypes = {}
    for name in _TABLES:
        if found := {t.dtype for w in weights if (t := getattr(w, name)) is not None}:
            dtypes[name] = functools.reduce(torch.promote_types, found)
    if "zeros" in dtypes and "offsets" in dtypes:
        raise ValueError("weights with integer zero points cannot be joined with ones that have float ones")
    neutral = {"zeros": scheme.type.midpoint, "offsets": 0, "channel_scales": 1}

    def table(w: PackedWeight, name: str) -> Any:
        if (t := getattr(w, name)) is not None:
            return t.to(dtypes[name])
        shape = w.scales.shape[1:] if name == "channel_scales" else w.scales.shape
        return w.scales.new_full(shape, neutral[name], dtype=dtypes[name])

    return [w._replace(**{name: table(w, name) for name in dtypes}) for w in weights]


def _with_order(w: PackedWeight, scheme: Scheme, groups: int) -> PackedWeight:
    """The same weight with an `order` of that many groups. The added columns hold no input."""
    order, columns = w.order, groups * scheme.group_size
    if order is None:
        order = torch.arange(w.columns, dtype=torch.int32, device=w.codes.device)
    chunks = -(-columns // BLOCK_K) * scheme.type.bits // 4
    rows = 0, 0, 0, groups - len(w.scales)
    tables: dict[str, Any] = {
        name: F.pad(t, rows) for name in _TABLES[:-1] if (t := getattr(w, name)) is not None
    }
    codes = F.pad(w.codes, (0, 0, 0, chunks - w.codes.shape[1]))
    return w._replace(codes=codes, order=F.pad(order, (0, columns - w.columns), value=-1), **tables)


def _each_part(weights: Sequence[PackedWeight], join: Callable[[str, list], Tensor]) -> PackedWeight:
    columns = zip(PackedWeight._fields, zip(*weights, strict=True), strict=True)
    return PackedWeight._make(
        join(name, list(ts)) if isinstance(ts[0], Tensor) else ts[0] for name, ts in columns
    )


def stack(weights: Sequence[PackedWeight], scheme: Scheme) -> PackedWeight:
    """Matrices of one shape and scheme as the experts of a stack."""
    check_experts(len(weights))
    weights = _with_same_tables(weights, scheme)
    if any(w.order is not None for w in weights):
        groups = max(len(w.scales) for w in weights)
        weights = [_with_order(w, scheme, groups) for w in weights]
    return _each_part(weights, lambda _, parts: torch.stack(parts))


def shaped_like(w: MarlinQTensor, expert: MarlinQTensor) -> MarlinQTensor:
    """`w` with all that `expert` may have taken on from the others of its stack."""
    if w.shape != expert.shape or w.scheme.weight_type != expert.scheme.weight_type or w.scheme.activations:
        return w
    scheme = _smallest_groups([w, expert])
    packed, _ = _with_same_tables([_regrouped(w, scheme), expert.packed], scheme)
    if expert.packed.order is not None and len(packed.scales) <= len(expert.packed.scales):
        packed = _with_order(packed, scheme, len(expert.packed.scales))
    return MarlinQTensor(packed, scheme, w.transposed)


def _regrouped(w: MarlinQTensor, scheme: Scheme) -> PackedWeight:
    """`w` under a scheme whose groups are no larger. The pieces of a group repeat its scale."""
    if w.scheme == scheme:
        return w.packed
    plain = unpack(w.packed, w.scheme)
    if plain.group_index is None:  # then no value has to be read
        tables = plain.group_columns(plain.input_groups()[:: scheme.group_size])
        return pack(replace(plain, scheme=scheme, **tables), w.dtype)
    return pack(replace(plain, scheme=scheme), w.dtype)


def _smallest_groups(weights: Sequence[MarlinQTensor]) -> Scheme:
    return min((w.scheme for w in weights), key=lambda s: (s.group_size == PER_CHANNEL, s.group_size))


def _are_equal(tensors: Sequence[Tensor | None]) -> bool:
    """Tensors without data count as equal, which gives the shapes of the usual case."""
    first, *others = tensors
    if first is None or any(t is None for t in others):
        return all(t is None for t in tensors)
    is_blind = first.is_meta or is_fake(first)
    return all(t is not None and t.shape == first.shape and (is_blind or t.equal(first)) for t in others)


def _cat_fields(plains: Sequence[PlainWeight], names: Sequence[str], dim: int) -> dict[str, Any]:
    present = (name for name in names if getattr(plains[0], name) is not None)
    return {name: torch.cat([getattr(each, name) for each in plains], dim) for name in present}


def _join_plain(plains: Sequence[PlainWeight]) -> PlainWeight:
    """The channels of weights that have the same groups and tables."""
    return replace(plains[0], **_cat_fields(plains, ("codes", *_TABLES), 0))


def _join_channels(weights: Sequence[PackedWeight], scheme: Scheme) -> tuple[PackedWeight, Scheme]:
    extent, order = weights[0].extent, weights[0].order
    check_features("the weight", n := sum(len(w.extent) for w in weights), k := extent.shape[1])
    if not _are_equal([w.order for w in weights]):
        joined = _join_plain(_in_common_groups([unpack(w, scheme) for w in weights]))
        return pack(joined, extent.dtype), joined.scheme
    if any(len(w.extent) % TILE_N for w in weights[:-1]):
        whole = pack(_join_plain([cuts.unpack_columns(w, scheme) for w in weights]), extent.dtype)
    else:  # whole tiles move as they are
        whole = _each_part(weights, lambda name, parts: torch.cat(parts, -1 if name in _TABLES else 0))
    return whole._replace(
        extent=extent.new_empty(n, k, 0), order=order if order is None else order.clone()
    ), scheme


def _in_common_groups(plains: Sequence[PlainWeight]) -> list[PlainWeight]:
    """The weights with groups in which two inputs meet only if they do in every weight."""
    scheme = plains[0].scheme
    sources, groups = torch.stack([each.input_groups() for each in plains]).unique(dim=1, return_inverse=True)
    if sources.shape[1] > max(each.scales.shape[1] for each in plains):
        warnings.warn(
            "joining quantized weights whose inputs are grouped differently: the result is exact, but its "
            "many small groups take more memory and time",
            stacklevel=1,
        )
        scheme = replace(scheme, group_size=min(scheme.group_size, MIN_GROUP_SIZE))
    return [
        replace(each, scheme=scheme, group_index=groups, **each.group_columns(source))
        for each, source in zip(plains, sources, strict=True)
    ]


def _join_inputs(weights: Sequence[PackedWeight], scheme: Scheme) -> tuple[PackedWeight, Scheme]:
    shared = _TABLES if scheme.group_size == PER_CHANNEL else ("channel_scales",)
    if not all(_are_equal([getattr(w, name) for w in weights]) for name in shared):
        raise unsupported("being joined along its inputs to a weight with other scales for whole channels")
    plains, groups = [unpack(w, scheme) for w in weights], None
    is_ragged = scheme.group_size != PER_CHANNEL and any(w.columns % scheme.group_size for w in weights[:-1])
    if is_ragged or any(w.order is not None for w in weights):
        firsts = itertools.accumulate((len(w.scales) for w in weights), initial=0)
        groups = torch.cat([each.input_groups() + first for each, first in zip(plains, firsts, strict=False)])
    fields = _cat_fields(plains, [name for name in ("codes", *_TABLES) if name not in shared], 1)
    return pack(replace(plains[0], group_index=groups, **fields), weights[0].extent.dtype), scheme


def _stack_matrices(weights: Sequence[MarlinQTensor]) -> MarlinQTensor:
    check_weight_only(scheme := _smallest_groups(weights))
    return MarlinQTensor(
        stack([_regrouped(w, scheme) for w in weights], scheme), scheme, weights[0].transposed
    )


def _check_alike(weights: Sequence[Any], free_axis: int | None) -> None:
    if not all(isinstance(w, MarlinQTensor) for w in weights):
        raise unsupported("being joined with a dense tensor")

    def traits(w: MarlinQTensor) -> dict[str, object]:
        shape = ["any" if dim - w.ndim == free_axis else size for dim, size in enumerate(w.shape)]
        scheme = {name: value for name, value in vars(w.scheme).items() if name != "group_size"}
        return {"shape": shape, **scheme, "transposed": w.transposed, "dtype": w.dtype, "device": w.device}

    first = traits(weights[0])
    for index, w in enumerate(weights):
        for name, value in traits(w).items():
            if value != first[name]:
                raise ValueError(
                    f"quantized weights cannot be joined: weight 0 has {name} {first[name]}, "
                    f"and weight {index} has {value}"
                )


def _stack(weights: Sequence[MarlinQTensor], dim: int = 0) -> MarlinQTensor:
    _check_alike(weights, None)
    if weights[0].ndim != 2 or axis(3, dim) != EXPERTS:
        raise unsupported("stacking other than of matrices along a new first axis")
    return _stack_matrices(weights)


def _cat(weights: Sequence[MarlinQTensor], dim: int = 0) -> MarlinQTensor:
    first, along = weights[0], axis(weights[0].ndim, dim)
    _check_alike(weights, along)
    if first.ndim == 2:
        scheme = _smallest_groups(weights)
        packed = _with_same_tables([_regrouped(w, scheme) for w in weights], scheme)
        join = _join_channels if (along == -1) == first.transposed else _join_inputs
        return MarlinQTensor(*join(packed, scheme), first.transposed)
    experts = [
        [MarlinQTensor(w.packed.expert(e), w.scheme, w.transposed) for e in range(len(w))] for w in weights
    ]
    if not any(experts):
        raise unsupported("joining stacks of no experts")
    if along == EXPERTS:
        return _stack_matrices([matrix for matrices in experts for matrix in matrices])
    return _stack_matrices([_cat(matrices, along) for matrices in zip(*experts, strict=True)])


HANDLERS |= {torch.ops.aten.stack.default: _stack, torch.ops.aten.cat.default: _cat}
