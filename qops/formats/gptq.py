"""GPTQ's tensors, at P fields a word: `qweight` [K / P, N], `qzeros` [G, N / P], `scales` [G, N], `g_idx`."""

from __future__ import annotations

import torch
from torch import Tensor

from qops.formats.fields import WORD_DTYPES, pack_fields, unpack_fields, unpack_stream
from qops.formats.groups import read_grouping
from qops.scheme import FLOAT_DTYPES, PlainWeight, expect

WIDTHS = (2, 3, 4, 8)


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
    """Without `qzeros` the weight is symmetric. `shape` is its [N, K], where that is known.

    2- and 3-bit codes move to the middle of the 4-bit range, with their zero points.
    """
    if bits not in WIDTHS:
        raise ValueError(f"qops reads GPTQ weights of 2, 3, 4 and 8 bits, not {bits!r}-bit ones")
    expect("qweight", qweight, qweight.shape, WORD_DTYPES)
    word = 8 * qweight.element_size()
    if qweight.ndim != 2 or scales.ndim != 2:
        raise ValueError(
            f"qweight and scales must be matrices, got {list(qweight.shape)} and {list(scales.shape)}"
        )
    n, k = shape or (qweight.shape[1], qweight.shape[0] * word // bits if g_idx is None else g_idx.numel())
    groups = scales.shape[0]
    expect(f"qweight ({bits} bits, {k} inputs)", qweight, (-(-k * bits // word), n), WORD_DTYPES)
    expect("scales", scales, (groups, n), FLOAT_DTYPES)
    scheme, group_index = read_grouping(f"int{max(bits, 4)}", k, scales.T, group_size, g_idx)
    unpack, shift = (unpack_stream, 8 - (1 << (bits - 1))) if bits < 4 else (unpack_fields, 0)

    zeros = None
    if qzeros is not None:
        expect(f"qzeros ({bits} bits)", qzeros, (groups, -(-n * bits // word)), (qweight.dtype,))
        if bits == 3 and not v2:  # its fields straddle words, so each lost its 1 alone
            zeros = (unpack(qzeros, bits, axis=1) + 1) & 7
        else:
            zeros = unpack(qzeros if v2 else qzeros + _ones(bits, qzeros.dtype), bits, axis=1)
        zeros = zeros[:, :n].T + shift
        if (zeros == scheme.type.midpoint).all():
            zeros = None
    codes = unpack(qweight, bits, axis=0)[:k].T
    return PlainWeight(
        scheme, codes.add_(shift) if shift else codes, scales.T, zeros, group_index=group_index
    )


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
