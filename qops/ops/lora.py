"""The multi-LoRA ops of `torch.ops.qops`. Each changes its first argument in place and returns nothing.

    lora(y, x, a, b, slots, ranks, scales, starts, ends)      y[i] += scale * x @ a[i][slot].T @ b[i][slot].T
    lora_shrink(v, x, a, slots, ranks, starts, ends)          v[i] += x @ a[i][slot].T
    lora_expand(y, v, b, slots, ranks, scales, starts, ends)  y[i] += scale * v[i] @ b[i][slot].T

`y`, `v`, `a` and `b` are lists, with an entry for each output that shares the input (q, k and v, say):

    x       [..., K]       float16, bfloat16 or float32
    a[i]    [S, R_i, K]    the A factors of S slots, in the dtype of x
    b[i]    [S, N_i, R_i]  the B factors, likewise
    v[i]    [..., R_i]     likewise, or float32
    y[i]    [..., N_i]     in the dtype of the factors
    ranks   [outputs, S]   int32, optional. What a slot holds past its rank has no effect; 0 is no adapter
    scales  [outputs, S]   float32, optional

`slots` (int32 or int64) routes the rows. Alone (BGMV), it has the leading dimensions of x or the first few of
them: for x [batch, length, K], a slot for each token or one for each sequence, in any order. With `starts`
and `ends` (SGMV; int32), rows `starts[j]` to `ends[j]` of the flattened x use `slots[j]`. Segments may be
empty, must not overlap, and are clipped to the batch. A row keeps its bits if it is in no segment, its slot
is outside [0, S), or its rank is 0.

    segmented_matmul(y, x, weights, biases, starts, ends)     y[rows j] = x[rows j] @ weights[j].T + biases[j]
    segmented_matmul_at(y, x, addresses, starts, ends, layer, transposed)       y[rows j] += x[rows j] @ w.T

In the last, `w` is entry `layer` of a dense [layers, N, K] array ([layers, K, N] if `transposed`) in the
dtype of x, at the raw address `addresses[j]` (int64; 0 skips the segment). Nothing can check an address.

Routing, ranks and scales are read on the device, so changing their contents neither recompiles nor outdates a
captured graph. Sums are float32 in a fixed order, and an expand may round v to the precision of b. Any
strides work; dense last dimensions and sizes that are multiples of 8 are fastest. Outputs must overlap
neither each other nor an input. The ops are for inference, and record no gradient.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from qops.backends import dispatch
from qops.backends.routing import Routing
from qops.ops.define import define
from qops.scheme import FLOAT_DTYPES, expect

_RANKS, _SCALES = "Tensor slots, Tensor? ranks=None", "Tensor? scales=None"
_SEGMENTS = "Tensor? starts=None, Tensor? ends=None"
_LORA = f"(Tensor(a!)[] y, Tensor x, Tensor[] a, Tensor[] b, {_RANKS}, {_SCALES}, {_SEGMENTS})"
_SHRINK = f"(Tensor(a!)[] v, Tensor x, Tensor[] a, {_RANKS}, {_SEGMENTS})"
_EXPAND = f"(Tensor(a!)[] y, Tensor[] v, Tensor[] b, {_RANKS}, {_SCALES}, {_SEGMENTS})"
_MATMUL = "(Tensor(a!) y, Tensor x, Tensor[] weights, Tensor?[] biases, Tensor starts, Tensor ends)"
_MATMUL_AT = (
    "(Tensor(a!) y, Tensor x, Tensor addresses, Tensor starts, Tensor ends, SymInt layer, bool transposed)"
)

CHECKS: dict[str, Callable[..., None]] = {}  # by op: each refuses bad operands, from their shapes alone


def _check_device(**operands: Tensor | Sequence[Tensor | None] | None) -> None:
    tensors = [
        (name, t)
        for name, value in operands.items()
        for t in (value if isinstance(value, Sequence) else [value])
        if t is not None
    ]
    first_name, first = tensors[0]
    for name, t in tensors:
        if t.device != first.device:
            raise ValueError(f"{first_name} is on {first.device}, but {name} is on {t.device}")


def _check_segments(count: int, starts: Tensor | None, ends: Tensor | None) -> None:
    expect("starts", starts, (count,), (torch.int32,))
    expect("ends", ends, (count,), (torch.int32,))


def _check_adapters(
    lists: dict[str, list[Tensor]], routing: Routing, ranks: Tensor | None, scales: Tensor | None
) -> None:
    """What the three LoRA ops share. `lists` has the outputs first and a stack of factors last."""
    lengths = {name: len(tensors) for name, tensors in lists.items()}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise ValueError(f"expected lists with one entry for each output, but their lengths are {lengths}")
    _check_device(**lists, **routing._asdict(), ranks=ranks, scales=scales)
    for name in lists.keys() & {"a", "b"}:
        for i, stack in enumerate(lists[name]):
            if stack.ndim != 3:
                raise ValueError(f"{name}[{i}] has shape {list(stack.shape)}, expected three dimensions")
    outputs, *_, stacks = lists.values()
    expect("ranks", ranks, (len(stacks), stacks[0].shape[0]), (torch.int32,))
    expect("scales", scales, (len(stacks), stacks[0].shape[0]), (torch.float32,))

    slots, starts, ends = routing
    if (starts is None) != (ends is None):
        raise ValueError("starts and ends must be given together")
    shape = outputs[0].shape[:-1][: slots.ndim] if starts is None else (slots.numel(),)
    expect("slots", slots, tuple(shape), (torch.int32, torch.int64))
    _check_segments(slots.numel(), starts, ends)


def _check_input(x: Tensor) -> None:
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"x has dtype {x.dtype}, expected float16, bfloat16 or float32")
    if x.ndim == 0:
        raise ValueError("x has no dimensions")


def _check_lora(
    y: list[Tensor],
    x: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    slots: Tensor,
    ranks: Tensor | None = None,
    scales: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
) -> None:
    _check_input(x)
    _check_device(x=x, y=y)
    _check_adapters({"y": y, "a": a, "b": b}, Routing(slots, starts, ends), ranks, scales)
    for i in range(len(y)):
        count, rank, n = a[0].shape[0], a[i].shape[1], b[i].shape[1]
        expect(f"a[{i}]", a[i], (count, rank, x.shape[-1]), (x.dtype,))
        expect(f"b[{i}]", b[i], (count, n, rank), (x.dtype,))
        expect(f"y[{i}]", y[i], (*x.shape[:-1], n), (x.dtype,))


def _check_shrink(
    v: list[Tensor],
    x: Tensor,
    a: list[Tensor],
    slots: Tensor,
    ranks: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
) -> None:
    _check_input(x)
    _check_device(x=x, v=v)
    _check_adapters({"v": v, "a": a}, Routing(slots, starts, ends), ranks, None)
    for i in range(len(v)):
        expect(f"a[{i}]", a[i], (a[0].shape[0], a[i].shape[1], x.shape[-1]), (x.dtype,))
        expect(f"v[{i}]", v[i], (*x.shape[:-1], a[i].shape[1]), (x.dtype, torch.float32))


def _check_expand(
    y: list[Tensor],
    v: list[Tensor],
    b: list[Tensor],
    slots: Tensor,
    ranks: Tensor | None = None,
    scales: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
) -> None:
    _check_adapters({"y": y, "v": v, "b": b}, Routing(slots, starts, ends), ranks, scales)
    for i in range(len(y)):
        rows, (_, n, rank) = y[0].shape[:-1], b[i].shape
        expect(f"y[{i}]", y[i], (*rows, n), FLOAT_DTYPES)
        expect(f"b[{i}]", b[i], (b[0].shape[0], n, rank), (y[i].dtype,))
        expect(f"v[{i}]", v[i], (*rows, rank), (y[i].dtype, torch.float32))


def _check_matmul(
    y: Tensor, x: Tensor, weights: list[Tensor], biases: list[Tensor | None], starts: Tensor, ends: Tensor
) -> None:
    _check_input(x)
    _check_device(x=x, y=y, weights=weights, biases=biases, starts=starts, ends=ends)
    expect("y", y, (*x.shape[:-1], *(y.shape[-1:] or [1])), (x.dtype,))
    if len(biases) != len(weights):
        raise ValueError(f"there are {len(weights)} weights, but {len(biases)} biases")
    _check_segments(len(weights), starts, ends)
    for i, (w, bias) in enumerate(zip(weights, biases, strict=True)):
        expect(f"weights[{i}]", w, (y.shape[-1], x.shape[-1]), (x.dtype,))
        expect(f"biases[{i}]", bias, (y.shape[-1],), (x.dtype,))


def _check_matmul_at(
    y: Tensor, x: Tensor, addresses: Tensor, starts: Tensor, ends: Tensor, layer: int, transposed: bool
) -> None:
    check_addresses(y, x, addresses, layer, starts=starts, ends=ends)
    _check_segments(addresses.numel(), starts, ends)


def check_addresses(y: Tensor, x: Tensor, addresses: Tensor, layer: int, **routing: Tensor) -> None:
    _check_input(x)
    _check_device(x=x, y=y, addresses=addresses, **routing)
    expect("y", y, (*x.shape[:-1], *(y.shape[-1:] or [1])), (x.dtype, torch.float32))
    expect("addresses", addresses, (addresses.numel(),), (torch.int64,))
    if layer < 0:
        raise ValueError(f"layer is {layer}, expected 0 or more")


def _matrix(t: Tensor) -> Tensor:
    return t.reshape(math.prod(t.shape[:-1]), t.shape[-1])


@contextlib.contextmanager
def updating(t: Tensor) -> Iterator[Tensor]:
    """An output as a matrix. If its strides allow no such view, the matrix is copied back afterwards."""
    with torch.no_grad(), torch.autocast(t.device.type, enabled=False):
        matrix = _matrix(t)
        yield matrix
        if matrix.data_ptr() != t.data_ptr():
            t.copy_(matrix.view(t.shape))


def _adapt(
    method: str, stack_count: int, table_count: int, outputs: list[Tensor], x: Any, *rest: Any
) -> None:
    """Calls a back end's `method` for each output.

    `rest` is the lists of stacks, `slots`, the tables of ranks and scales, and the segments. The dispatcher
    leaves out any at the end that are None.
    """
    stacks, (slots, *optional) = rest[:stack_count], rest[stack_count:]
    tables = [*optional, None, None][:table_count]
    routing = Routing(slots, *optional[table_count:])
    for i, output in enumerate(outputs):
        factors = [stack[i] for stack in stacks]
        if all(t.numel() for t in (output, slots, *factors)):
            run = getattr(dispatch.lora_backend(output.device), method)
            rows = (None if table is None else table[i] for table in tables)
            with updating(output) as out:
                run(out, _matrix(x if isinstance(x, Tensor) else x[i]), *factors, routing, *rows)


_lora = functools.partial(_adapt, "lora", 2, 2)
_shrink = functools.partial(_adapt, "shrink", 1, 1)
_expand = functools.partial(_adapt, "expand", 1, 2)


def _matmul(y: Tensor, x: Tensor, weights: list[Tensor], *rest: Any) -> None:
    if y.numel() and weights:
        with updating(y) as out:
            dispatch.lora_backend(x.device).segmented_matmul(out, _matrix(x), weights, *rest)


def _matmul_at(y: Tensor, x: Tensor, addresses: Tensor, *rest: Any) -> None:
    if y.numel() and x.numel() and addresses.numel():
        with updating(y) as out:
            dispatch.lora_backend(x.device).segmented_matmul_at(out, _matrix(x), addresses, *rest)


def _define(name: str, schema: str, check: Callable[..., None], run: Callable[..., None]) -> None:
    def in_python(*args: Any) -> None:
        check(*args)
        run(*args)

    CHECKS[name] = check
    define(f"qops::{name}{schema} -> ()", in_python, check)


def _lora_in_python(*args: Any) -> str:
    """Takes a call that the CUDA library hands back. A refusal is returned, as its ABI drops exceptions."""
    try:
        _check_lora(*args)
    except (TypeError, ValueError) as error:
        return str(error)
    _lora(*args)
    return ""


_define("lora", _LORA, _check_lora, _lora)
_define("lora_shrink", _SHRINK, _check_shrink, _shrink)
_define("lora_expand", _EXPAND, _check_expand, _expand)
_define("segmented_matmul", _MATMUL, _check_matmul, _matmul)
_define("segmented_matmul_at", _MATMUL_AT, _check_matmul_at, _matmul_at)
define(f"_qops::lora_in_python{_LORA} -> str", _lora_in_python)
