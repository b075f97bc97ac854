"""`_qops::lora_at`: LoRA with the factors at raw addresses, as Punica's callers hand them over.

    y[rows] += x[rows] @ A[layer].T @ B[layer].T

`a` and `b` hold an int64 address for each slot, or 0 for no adapter. A is [layers, rank, K] and B is
[layers, N, rank], dense and in the dtype of x. A `turned` factor has its last two dimensions swapped. Without
`a` the op only expands, and without `b` it only shrinks. Either `slots` gives each row its slot, or rows
`starts[j]` to `ends[j]` use slot j. The rest is as in `qops.ops.lora`, whose fused kernel serves this op too.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qops.backends import dispatch
from qops.ops import lora
from qops.ops.define import define, explain
from qops.scheme import expect


class Addressed(NamedTuple):
    """The op's arguments after y and x."""

    a: Tensor | None
    b: Tensor | None
    slots: Tensor | None
    starts: Tensor | None
    ends: Tensor | None
    layer: int
    rank: int
    a_turned: bool = False
    b_turned: bool = False


def lora_at(y: Tensor, x: Tensor, call: Addressed) -> None:
    if torch.compiler.is_compiling():
        return _op(y, x, *call)
    try:
        return _op(y, x, *call)
    except (RuntimeError, ValueError) as error:
        refusal = error
    explain(refusal, _check, y, x, *call)


def _products(y: Tensor, x: Tensor, call: Addressed) -> Iterator[tuple[Tensor, Tensor, Tensor, bool]]:
    """The output, input, addresses and turn of the shrink, and then of the expand."""
    v = x if call.a is None else y if call.b is None else x.new_zeros(*x.shape[:-1], call.rank)
    if call.a is not None:
        yield v, x, call.a, call.a_turned
    if call.b is not None:
        if v.dtype != y.dtype:  # nothing else says how wide the elements behind the addresses are
            raise TypeError(f"v has dtype {v.dtype}, but y has {y.dtype}")
        yield y, v, call.b, call.b_turned


def _check(y: Tensor, x: Tensor, *rest: Any) -> None:
    call = Addressed(*rest)
    for out, rows, addresses, _ in _products(y, x, call):
        if call.slots is None:
            lora.CHECKS["segmented_matmul_at"](
                out, rows, addresses, call.starts, call.ends, call.layer, False
            )
        else:
            lora.check_addresses(out, rows, addresses, call.layer, slots=call.slots)
            expect("slots", call.slots, rows.shape[:-1], (torch.int32, torch.int64))


def _run(y: Tensor, x: Tensor, *rest: Any) -> None:
    _check(y, x, *rest)
    call, backend = Addressed(*rest), dispatch.lora_backend(x.device)
    for out, rows, addresses, turned in _products(y, x, call):
        if out.numel() and rows.numel() and addresses.numel():
            with lora.updating(out) as matrix:
                operands = matrix, rows.reshape(len(matrix), -1), addresses
                if call.slots is None:
                    backend.segmented_matmul_at(*operands, call.starts, call.ends, call.layer, turned)
                else:
                    backend.indexed_matmul_at(*operands, call.slots, call.layer, turned)


_op = define(
    "_qops::lora_at(Tensor(a!) y, Tensor x, Tensor? a, Tensor? b, Tensor? slots, Tensor? starts, "
    "Tensor? ends, SymInt layer, SymInt rank, bool a_turned, bool b_turned) -> ()",
    _run,
    _check,
    hands_back=True,
)
