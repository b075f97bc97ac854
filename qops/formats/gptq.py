"""GPTQ's tensors, at P fields a word: `qweight` [K / P, N], `qzeros` [G, N / P], `scales` [G, N], `g_idx`."""

from __future__ import annotations

import torch
from torch import Tensor

from qops.formats.fields import WORD_DTYPES, fields_per_word, pack_fields, unpack_fields
from qops.formats.groups import read_grouping
from qops.scheme import FLOAT_DTYPES, PlainWeight, expect


def read_gptq(
    qweight: Tensor,
    qzeros: Tensor | None,
    scales: Tensor,
    g_idx: Tensor | None = None,
    *,
    bits: int = 4,
    group_size: int | None = None,
    v2: bool = False,
    shape: tuple[int, int] | None = None,
) -> PlainWeight:
    """Without `qzeros` the weight is symmetric. `shape` is its [N, K], where that is known."""
    expect("qweight", qweight, qweight.shape, WORD_DTYPES)
    count = fields_per_word(qweight, bits)
    if qweight.ndim != 2 or scales.ndim != 2:
        raise ValueError(
            f"qweight and scales must be matrices, got {list(qweight.shape)} and {list(scales.shape)}"
        )
    n, k = shape or (qweight.shape[1], qweight.shape[0] * count if g_idx is None else g_idx.numel())
    groups = scales.shape[0]
    expect(f"qweight ({bits} bits, {k} inputs)", qweight, (-(-k // count), n), WORD_DTYPES)
    expect("scales", scales, (groups, n), FLOAT_DTYPES)
    scheme, group_index = read_grouping(f"int{bits}", k, scales.T, group_size, g_idx)

    zeros = None
    if qzeros is not None:
        expect(f"qzeros ({bits} bits)", qzeros, (groups, -(-n // count)), (qweight.dtype,))
        zeros = unpack_fields(qzeros if v2 else qzeros + _ones(bits, qzeros.dtype), bits, axis=1)[:, :n].T
        if (zeros == scheme.type.midpoint).all():
            zeros = None
    codes = unpack_fields(qweight, bits, axis=0)[:k].T
    return PlainWeight(scheme, codes, scales.T, zeros, group_index=group_index)


def write_gptq(plain: PlainWeight, *, v2: bool = False) -> dict[str, Tensor]:
    """The four tensors by name. Scales keep their dtype."""
    kind = plain.scheme.type
    if not kind.integer:
        raise ValueError(f"GPTQ holds integer weights, not {plain.scheme.weight_type}")
    if plain.offsets is not None or plain.channel_scales is not None:
        raise ValueError("GPTQ has no place for float zero points or for a second level of scales")
    zeros = plain.zeros
    if zeros is None:
        zeros = torch.full_like(plain.scales, kind.midpoint, dtype=torch.uint8)
    qzeros = pack_fields(zeros.T, kind.bits, axis=1)
    return {
        "qweight": pack_fields(plain.codes.T, kind.bits, axis=0),
        "qzeros": qzeros if v2 else qzeros - _ones(kind.bits, qzeros.dtype),
        "scales": plain.scales.T.contiguous(),
        "g_idx": plain.input_groups().int(),
    }


def _ones(bits: int, dtype: torch.dtype) -> int:
    """The word with 1 in each field, which v1 subtracts from its zero points.

    It must be added back to the whole word: a zero point of 0 has borrowed from the field above it.
    """
    return sum(1 << shift for shift in range(0, 8 * dtype.itemsize, bits))
