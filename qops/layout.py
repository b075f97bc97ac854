"""The one packed layout: `pack` defines it and `unpack` inverts it. docs/internals/architecture.md draws it.

Codes lie in the order in which tensor cores want their A operand, so that a lane reads 16 consecutive bytes
and decodes them straight into its own fragment registers:

    codes[tile, chunk, word]      a tile is 64 channels; a chunk is 2 KB: 64 inputs at 4 bits, 32 at 8
    word    = (strip: 4, pair: 8, t: 4, span: 2, row: 2)        lane = 4 * pair + t
    field   = (half: 2, register: 16 / bits)                    lowest bits first
    channel = 64 * tile + 16 * strip + 2 * pair + row
    input   = (256 * chunk + 128 * span) / bits + 8 * register + 2 * t + half

A lane's two MMA rows are neighbouring channels. Its scales, its bias and its results are therefore
neighbours in memory too, and none of them needs a permutation or a transpose.

8-bit tensor cores want four consecutive inputs in a register. The weights stay as they are, and the order of
8-bit activations makes up the difference: see `pack_tokens`.

A stack of experts is the same tensors with one more leading axis, so each expert is an ordinary weight.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.limits import check_experts, check_features
from qops.scheme import (
    FLOAT_DTYPES,
    MIN_GROUP_SIZE,
    PER_CHANNEL,
    WEIGHT_TYPES,
    PlainWeight,
    Scheme,
    check_tables,
    expect,
    weight_type_named,
)

LAYOUT_VERSION = 1
STACK_VERSION = 2  # of a pickled stack, so that a qops that knows only matrices asks for an upgrade
TILE_N = 64  # channels are padded to a multiple of this
BLOCK_K = 64  # and inputs to a multiple of this
CHUNK_WORDS = 512
TOKEN_BLOCK_K = 128  # rows of 8-bit activations are padded to a multiple of this

# From (tile, strip, pair, row, chunk, span, register, t, half)
# to (tile, chunk, strip, pair, t, span, row, half, register)
_TO_PACKED = (0, 4, 1, 2, 7, 5, 3, 8, 6)
_TO_PLAIN = tuple(_TO_PACKED.index(axis) for axis in range(len(_TO_PACKED)))


class PackedWeight(NamedTuple):
    """A weight as the ops take it, in the order of their arguments. Np is N padded to whole tiles.

    In a stack of E experts, each tensor has the leading axis E too.
    """

    extent: Tensor  # [N, K, 0]: holds no data, only the logical shape and dtype that padding would hide
    codes: Tensor  # int32 [Np / 64, chunks, 512]
    scales: Tensor  # [G, Np]
    zeros: Tensor | None  # uint8 [G, Np]
    offsets: Tensor | None  # [G, Np]
    channel_scales: Tensor | None  # float32 [Np]
    order: Tensor | None  # int32 [G * group size]: the input that each packed column holds, or -1 for none
    weight_type: str

    @property
    def columns(self) -> int:
        """Packed columns, before they are padded to whole blocks."""
        return self.extent.shape[-2] if self.order is None else self.order.shape[-1]

    @property
    def group_size(self) -> int:
        """The shapes give it: only one power of two cuts the columns into G > 1 groups."""
        groups = self.scales.shape[-2]
        if fixed := WEIGHT_TYPES[self.weight_type].group_size:
            return fixed
        size = MIN_GROUP_SIZE
        while groups > 1 and size * groups < self.columns:
            size *= 2
        return size if groups > 1 else PER_CHANNEL

    def map(self, fn: Callable[[Tensor], Tensor]) -> PackedWeight:
        """This weight with `fn` applied to each tensor that it has."""
        parts: tuple = self[:-1]
        return PackedWeight._make([*(t if t is None else fn(t) for t in parts), self.weight_type])

    def expert(self, index: int) -> PackedWeight:
        """One weight of a stack, in the stack's own memory."""
        return self.map(lambda t: t[index])

    def input_columns(self) -> Tensor:
        """The inverse of `order`: the packed column of each input."""
        assert self.order is not None
        return self.order.argsort()[self.columns - self.extent.shape[1] :]  # the -1s sort to the front

    def check(self, stacked: bool = False) -> None:
        """Refuses tensors that do not fit together as a matrix, or as a stack of them. It reads no data."""
        kind = weight_type_named(self.weight_type)
        if self.extent.ndim != 3 + stacked or self.scales.ndim != 2 + stacked:
            raise ValueError(
                f"expected extent [{'E, ' * stacked}N, K, 0] and scales [{'E, ' * stacked}G, N], "
                f"got {list(self.extent.shape)} and {list(self.scales.shape)}"
            )
        *experts, n, k, _ = self.extent.shape
        if stacked:
            check_experts(experts[0])
        check_features("the weight", n, self.columns)
        if k > self.columns:
            raise ValueError(f"order has {self.columns} columns, too few for {k} inputs")
        tiles = -(-n // TILE_N)
        chunks = -(-self.columns // BLOCK_K) * kind.bits // 4
        groups = Scheme(self.weight_type, self.group_size).groups(self.columns) if self.columns else None
        table = (*experts, self.scales.shape[-2] if groups is None else groups, tiles * TILE_N)
        expect("codes", self.codes, (*experts, tiles, chunks, CHUNK_WORDS), (torch.int32,))
        expect("scales", self.scales, table, (torch.uint8,) if kind.byte_scales else FLOAT_DTYPES)
        expect("zeros", self.zeros, table, (torch.uint8,))
        expect("offsets", self.offsets, table, FLOAT_DTYPES)
        expect("channel_scales", self.channel_scales, (*experts, table[-1]), (torch.float32,))
        expect("order", self.order, (*experts, self.columns), (torch.int32,))
        check_tables(self.weight_type, self.scales, self.zeros, self.offsets, self.channel_scales)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 [N, K] to int32 [tiles, chunks, 512], padding with code 0."""
    codes = F.pad(codes, (0, -codes.shape[1] % BLOCK_K, 0, -codes.shape[0] % TILE_N))
    tiles, chunks = codes.shape[0] // TILE_N, codes.shape[1] * bits // 256
    fields = codes.reshape(tiles, 4, 8, 2, chunks, 2, 16 // bits, 4, 2).permute(_TO_PACKED)
    if bits == 4:
        fields = fields[..., 0::2] | fields[..., 1::2] << 4
    return fields.contiguous().view(-1).view(torch.int32).view(tiles, chunks, CHUNK_WORDS)


def unpack_codes(words: Tensor, bits: int) -> Tensor:
    """The inverse of `pack_codes`, with the padding still on."""
    tiles, chunks, _ = words.shape
    fields = words.reshape(-1).view(torch.uint8)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], dim=-1)
    fields = fields.view(tiles, chunks, 4, 8, 4, 2, 2, 2, 16 // bits)
    return fields.permute(_TO_PLAIN).reshape(tiles * TILE_N, chunks * 256 // bits)


def token_width(k: int) -> int:
    """The length of a packed row of `k` 8-bit activations."""
    return (k + TOKEN_BLOCK_K - 1) // TOKEN_BLOCK_K * TOKEN_BLOCK_K


def pack_tokens(q: Tensor) -> Tensor:
    """8-bit activations [..., K], padded with zeros, and each run of 32 as k = 0, 16, 1, 17, ..., 15, 31."""
    width = token_width(q.shape[-1])
    runs = F.pad(q.view(torch.int8), (0, width - q.shape[-1])).unflatten(-1, (width // 32, 2, 16))
    return runs.transpose(-1, -2).flatten(-3).contiguous().view(q.dtype)


def unpack_tokens(packed: Tensor, k: int) -> Tensor:
    """The inverse of `pack_tokens`."""
    runs = packed.unflatten(-1, (packed.shape[-1] // 32, 16, 2))
    return runs.transpose(-1, -2).flatten(-3)[..., :k]


def pack_table(table: Tensor | None) -> Tensor | None:
    """A per-group [N, G] or per-channel [N] tensor as a fresh [G, Np] or [Np] one, padding with 0."""
    return None if table is None else F.pad(table.t(), (0, -table.shape[0] % TILE_N)).contiguous()


def pack(plain: PlainWeight, dtype: torch.dtype) -> PackedWeight:
    """Packs a weight whose logical dtype is `dtype`. The result shares no memory with `plain`."""
    n, k = plain.codes.shape
    check_features("the weight", n, k)
    plain, order = _sort_into_groups(plain)
    codes = plain.codes if order is None else F.pad(plain.codes, (0, 1))[:, order]
    scales = pack_table(plain.scales)
    assert scales is not None
    return PackedWeight(
        extent=torch.empty(n, k, 0, dtype=dtype, device=codes.device),
        codes=pack_codes(codes, plain.scheme.type.bits),
        scales=scales,
        zeros=pack_table(plain.zeros),
        offsets=pack_table(plain.offsets),
        channel_scales=pack_table(plain.channel_scales),
        order=order,
        weight_type=plain.scheme.weight_type,
    )


def unpack(packed: PackedWeight, scheme: Scheme | None = None) -> PlainWeight:
    """The inverse of `pack`. Without `scheme`, a weight that has one group reads as per channel."""
    n, k, _ = packed.extent.shape
    scheme = scheme or Scheme(packed.weight_type, packed.group_size)
    codes, group_index = unpack_codes(packed.codes, scheme.type.bits)[:n], None
    if packed.order is None:
        codes = codes[:, :k]
    else:
        column_of_input = packed.input_columns()
        codes, group_index = codes[:, column_of_input], (column_of_input // packed.group_size).int()

    def table(t: Tensor | None) -> Tensor | None:
        return None if t is None else t[..., :n].t()

    tables = table(packed.zeros), table(packed.offsets), table(packed.channel_scales)
    return PlainWeight(scheme, codes, packed.scales[:, :n].t(), *tables, group_index)


def select_channels(packed: PackedWeight, index: Tensor) -> PackedWeight:
    """The weight's rows at `index`, followed by padding. It moves whole words, and unpacks nothing."""
    (n, k, _), (tiles, chunks, _), count = packed.extent.shape, packed.codes.shape, index.shape[0]
    checked = torch.arange(n, device=index.device).index_select(0, index)  # or padding could pass for a row
    taken = count // TILE_N + 2  # never one tile, for which compiled code would specialize
    rows = F.pad(checked, (0, taken * TILE_N - count))
    pairs = packed.codes.view(tiles, chunks, TILE_N // 2, 8, 2)
    words = pairs[rows // TILE_N, :, rows % TILE_N // 2, :, rows % 2]
    codes = words.reshape(taken, TILE_N // 2, 2, chunks, 8).permute(0, 3, 1, 4, 2).flatten(2).contiguous()
    names = ("scales", "zeros", "offsets", "channel_scales")
    tables = {name: t.index_select(-1, rows) for name in names if (t := getattr(packed, name)) is not None}
    return packed._replace(extent=packed.extent.new_empty(taken * TILE_N, k, 0), codes=codes, **tables)


def _sort_into_groups(plain: PlainWeight) -> tuple[PlainWeight, Tensor | None]:
    """The column order in which each group is one run of `group_size` columns, if that is not the model's.

    Short groups are filled up with -1, and one that is too long is cut into several with the same scale,
    so that no kernel needs to know about act-order or ragged groups.
    """
    if plain.group_index is None:
        return plain, None
    groups, (k,), count = plain.input_groups(), plain.group_index.shape, plain.scales.shape[1]
    if k and not 0 <= int(groups.min()) <= int(groups.max()) < count:
        raise ValueError(f"group_index spans {int(groups.min())} to {int(groups.max())}, with {count} groups")
    if plain.scheme.group_size == PER_CHANNEL:
        if count != 1:
            raise ValueError(f"a per-channel weight has one group, got {count}")
        return plain, None

    size, lengths = plain.scheme.group_size, groups.bincount(minlength=count)
    runs = -(-lengths // size)
    sorted_groups, inputs = groups.sort(stable=True)
    gaps = runs * size - lengths
    columns = torch.arange(k, device=groups.device) + (gaps.cumsum(0) - gaps)[sorted_groups]
    plain = replace(plain, **plain.group_columns(torch.repeat_interleave(runs)))
    if plain.scales.shape[1] <= 1 or torch.equal(columns, inputs):
        return plain, None
    width = plain.scales.shape[1] * size
    check_features("with its groups padded, the weight", len(plain.codes), width)
    order = torch.full((width,), -1, dtype=torch.int32, device=groups.device)
    order[columns] = inputs.int()
    return plain, order
