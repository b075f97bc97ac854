"""Calibration of stacked experts: each is rounded for the tokens that were routed to it.

A stage keeps the tokens, and not a Hessian for each expert: DeepSeek-V3's would take 52 GB a layer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.quantize import gptq
from qops.quantize.batches import Batch
from qops.quantize.hessian import MIN_TOKENS, Hessian
from qops.quantize.targets import Stack
from qops.scheme import PlainWeight
from qops.tensor import from_plain

_NAMED = 8  # experts in a note


class Starved(str):
    """The note on a stack of which some experts could not be calibrated."""


class Routed:
    """What one module's experts were given in a stage. It waits on the CPU."""

    def __init__(self) -> None:
        self.stacks: dict[str, Stack] = {}  # by attribute
        self._calls: list[tuple[Tensor, Tensor, Tensor]] = []  # tokens [T, H], ids and weights [T, k]

    def record(self, stack: Stack, batch: Batch, arguments: tuple[Any, ...]) -> None:
        """Each of the module's two stacks sees every call, and the first takes it down."""
        form = stack.experts.form
        self.stacks[stack.attribute] = stack
        if stack.attribute != form.names[0]:
            return
        if form.weight_input:  # each expert is given every token, times a weight that is mostly zero
            x = torch.cat([batch.tokens(each) for each in arguments[0].view(form.count, -1, form.hidden)])
            rows = x.any(1).nonzero()
            x, ids, weights = x[rows[:, 0]], rows // (len(x) // form.count), torch.ones_like(rows)
        else:
            x = batch.tokens(arguments[0])
            # Tensors may come by keyword, in any order.
            ids, weights = sorted(arguments[1:3], key=Tensor.is_floating_point)
            ids = ids.reshape(len(x), -1).masked_fill(~x.any(1, keepdim=True), -1)  # padding goes nowhere
        self._calls.append(
            (x.to("cpu", copy=True), ids.cpu(), weights.reshape(ids.shape).to("cpu", copy=True))
        )

    def solve(
        self, read: Callable[[Stack, str], Tensor], tick: Callable[[], object]
    ) -> list[tuple[Stack, Tensor, str | None]]:
        """Each stack with its quantized weight, and a note. `read` gives a parameter of a stack's module."""
        form = next(iter(self.stacks.values())).experts.form
        stacks = [self.stacks[name] for name in form.names]
        floats = [read(stack, stack.attribute) for stack in stacks]
        bias = form.gate_first(read(stacks[0], f"{form.names[0]}_bias")) if form.has_bias else None
        tokens, ids, weights = map(torch.cat, zip(*self._calls, strict=True))
        self._calls.clear()

        rounded: list[list[Tensor]] = [[], []]
        starved: list[list[int]] = [[], []]
        for expert in range(form.count):
            ws = [form.to_qops(stack.attribute, w[expert]) for stack, w in zip(stacks, floats, strict=True)]
            rows, slots = (ids == expert).nonzero().unbind(1)
            x, shares = tokens[rows].to(ws[0]), weights[rows, slots, None].to(ws[0].device, torch.float32)
            sums = F.linear(x, ws[0], None if bias is None else bias[expert].to(x))
            for i, input in enumerate((x, form.gate.apply(sums.float(), form.gated))):
                # A token's error reaches the output times its routing weight.
                plain = _calibrated(stacks[i], ws[i], input * shares)
                if plain is None:
                    starved[i].append(expert)
                rounded[i].append(from_plain(plain or stacks[i].config.quantize(ws[i]), ws[i].dtype))
            tick()
        return [
            (stack, torch.stack(rounded[i]), _note(starved[i], form.count)) for i, stack in enumerate(stacks)
        ]


def _calibrated(stack: Stack, w: Tensor, x: Tensor) -> PlainWeight | None:
    """One expert's weight, rounded for its inputs `x`. None if those say too little."""
    if not len(x):
        return None
    hessian = Hessian(x.shape[1], x.device)
    hessian.add(x)
    if not hessian.is_finite():
        raise ValueError(
            f"on the calibration data, the input of {stack.name!r} is not finite, "
            "or too large to square in float32"
        )
    if hessian.tokens < MIN_TOKENS or hessian.is_faint():
        return None
    return gptq.refine([w], [stack.config.quantize(w, hessian.importance())], hessian.factor())[0]


def _note(starved: list[int], count: int) -> str | None:
    if not starved:
        return None
    named = ", ".join(map(str, starved[:_NAMED])) + ", ..." * (len(starved) > _NAMED)
    return Starved(
        f"{len(starved)} of its {count} experts ({named}) saw under {MIN_TOKENS} distinct tokens, or only "
        "faint ones, so they are rounded to nearest"
    )
