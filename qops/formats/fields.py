"""Fields of a few bits in integer words, lowest bits first."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

WORD_DTYPES = (torch.int32, torch.int8, torch.int16, torch.int64, torch.uint8)


def fields_per_word(words: Tensor, bits: int) -> int:
    if bits not in (4, 8):
        raise ValueError(f"qops runs 4- and 8-bit weights, not {bits!r}-bit ones")
    if words.dtype not in WORD_DTYPES:
        raise TypeError(f"packed words must be integers, got {words.dtype}")
    return words.element_size() * 8 // bits


def unpack_fields(words: Tensor, bits: int, axis: int, interleave: bool = False) -> Tensor:
    """One uint8 for each field, with `axis` growing to hold them.

    With `interleave`, a word holds its even elements and then its odd ones.
    """
    count = fields_per_word(words, bits)
    words = words.movedim(axis, -1)
    fields = words.contiguous().view(-1).view(torch.uint8)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], dim=-1)
    if interleave:
        fields = fields.view(-1, 2, count // 2).mT
    return fields.reshape(*words.shape[:-1], words.shape[-1] * count).movedim(-1, axis)


def unpack_stream(words: Tensor, bits: int, axis: int) -> Tensor:
    """As `unpack_fields`, for 2 or 3 bits. The words are one stream of bits, and a field may straddle two."""
    stream = unpack_fields(words, 8, axis).movedim(axis, -1)
    # Eight fields fill a whole number of bytes.
    runs = F.pad(stream, (0, -stream.shape[-1] % bits)).unflatten(-1, (-1, bits))
    fields = []
    for byte, shift in (divmod(bits * i, 8) for i in range(8)):
        field = runs[..., byte] >> shift
        fields.append(field | runs[..., byte + 1] << (8 - shift) if shift + bits > 8 else field)
    return torch.stack(fields, dim=-1).flatten(-2).bitwise_and_((1 << bits) - 1).movedim(-1, axis)


def pack_fields(
    fields: Tensor, bits: int, axis: int, interleave: bool = False, dtype: torch.dtype = torch.int32
) -> Tensor:
    """The inverse of `unpack_fields`, as a fresh contiguous tensor. A last word is filled up with zeros."""
    count = dtype.itemsize * 8 // bits
    fields = F.pad(fields.to(torch.uint8).movedim(axis, -1), (0, -fields.shape[axis] % count))
    shape = (*fields.shape[:-1], fields.shape[-1] // count)
    if interleave:
        fields = fields.reshape(-1, count // 2, 2).mT
    fields = fields.reshape(-1)
    if bits == 4:
        fields = fields[0::2] | fields[1::2] << 4
    return fields.view(dtype).view(shape).movedim(-1, axis).contiguous()
