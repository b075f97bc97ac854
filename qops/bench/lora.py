"""Times the fused LoRA op against plain PyTorch and the floor. Tokens are sorted, in equal runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qops.bench import timing
from qops.bench.floor import Floor
from qops.bench.results import FLOOR
from qops.bench.suite import tolerance

Update = Callable[[Tensor, Tensor, Tensor, Tensor], None]  # (y, x, a, b): y += x @ a[slot].T @ b[slot].T

_DECODE_TOKENS = 256  # up to here, a model's x and y are still in the L2 cache


class Case(NamedTuple):
    k: int
    n: int
    rank: int
    m: int
    adapters: int


class Point(NamedTuple):
    case: Case
    contender: str
    us: float | None  # a wrong result has no time
    error: float | None


def _bgmv(case: Case, device: torch.device) -> Update:
    slots = torch.arange(case.m, dtype=torch.int32, device=device) // (case.m // case.adapters)
    return lambda y, x, a, b: torch.ops.qops.lora([y], x, [a], [b], slots)


def _sgmv(case: Case, device: torch.device) -> Update:
    slots, run = torch.arange(case.adapters, dtype=torch.int32, device=device), case.m // case.adapters
    starts, ends = slots * run, (slots + 1) * run
    return lambda y, x, a, b: torch.ops.qops.lora([y], x, [a], [b], slots, None, None, starts, ends)


def _loop(case: Case, device: torch.device) -> Update:
    def update(y: Tensor, x: Tensor, a: Tensor, b: Tensor) -> None:
        for slot, (rows, inputs) in enumerate(zip(y.chunk(len(a)), x.chunk(len(a)), strict=True)):
            rows.addmm_(inputs @ a[slot].T, b[slot].T)

    return update


CONTENDERS = {"qops bgmv": _bgmv, "qops sgmv": _sgmv, "torch loop": _loop}


@torch.no_grad()
def measure(case: Case, floor: Floor, device: torch.device, dtype: torch.dtype) -> Iterator[Point]:
    k, n, rank, m, adapters = case
    generator = torch.Generator(device).manual_seed(0)

    def gaussian(*shape: int, deviation: float = 1.0) -> Tensor:
        return torch.empty(shape, device=device, dtype=dtype).normal_(std=deviation, generator=generator)

    x, start = gaussian(m, k), gaussian(m, n)
    a, b = gaussian(adapters, rank, k, deviation=k**-0.5), gaussian(adapters, n, rank, deviation=rank**-0.5)
    expected = start + (x.float().view(adapters, -1, k) @ a.float().mT @ b.float().mT).view(m, n)
    rms = expected.square().mean().sqrt()

    is_prefill = m > _DECODE_TOKENS
    nbytes = a.nbytes + b.nbytes + is_prefill * (x.nbytes + 2 * start.nbytes)
    y = start.clone()
    copies = [
        (y.clone() if is_prefill else y, x.clone() if is_prefill else x, a.clone(), b.clone())
        for _ in range(timing.copies_needed(nbytes, device))
    ]
    for name, contender in CONTENDERS.items():
        update = contender(case, device)
        # The timed calls add to y over and over, so the check takes a call of its own.
        update(y.copy_(start), x, a, b)
        error = ((y - expected).abs().max() / rms).item()
        calls = [functools.partial(_call, update, *operands) for operands in copies]
        us = timing.measure(calls, device)[0] if error <= tolerance(dtype, device) else None
        yield Point(case, name, us, error)
    yield Point(case, FLOOR, max(nbytes / floor.bytes_per_us, floor.us(0, m, k + n, rank)), None)


def _call(update: Update, y: Tensor, *operands: Tensor) -> Tensor:
    update(y, *operands)
    return y[:0]  # the clock fills what it is given with NaN
