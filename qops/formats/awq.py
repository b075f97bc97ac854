"""AWQ's GEMM tensors: `qweight` [K, N / P] and `qzeros` [G, N / P], both interleaved, and `scales` [G, N]."""

from __future__ import annotations

import torch
from torch import Tensor

from qops.formats.fields import fields_per_word, unpack_fields
from qops.formats.groups import read_grouping
from qops.scheme import FLOAT_DTYPES, PlainWeight, expect


def read_awq(
    qweight: Tensor,
    qzeros: Tensor | None,
    scales: Tensor,
    *,
    bits: int = 4,
    group_size: int | None = None,
    signed: bool = False,
    interleave: bool = True,
) -> PlainWeight:
    """Without `qzeros` the weight is symmetric. `signed` codes and zero points are two's complement."""
    count = fields_per_word(qweight, bits)
    dtypes = (qweight.dtype,) if count == 1 else (torch.int32,)  # Quark leaves 8-bit codes unpacked
    if qweight.ndim != 2 or scales.ndim != 2:
        raise ValueError(
            f"qweight and scales must be matrices, got {list(qweight.shape)} and {list(scales.shape)}"
        )
    k, (groups, n) = qweight.shape[0], scales.shape
    words = -(-n // count)
    expect("scales", scales, (groups, n), FLOAT_DTYPES)
    expect(f"qweight ({bits} bits, {n} scales to a group)", qweight, (k, words), dtypes)
    expect("qzeros", qzeros, (groups, words), dtypes)
    scheme, group_index = read_grouping(f"int{bits}", k, scales.T, group_size)

    def unpack(packed: Tensor) -> Tensor:
        fields = unpack_fields(packed, bits, axis=1, interleave=interleave and count > 1)[:, :n].T
        return fields ^ scheme.type.midpoint if signed else fields

    zeros = None if qzeros is None else unpack(qzeros)
    if zeros is not None and (zeros == scheme.type.midpoint).all():
        zeros = None
    return PlainWeight(scheme, unpack(qweight), scales.T, zeros, group_index=group_index)
