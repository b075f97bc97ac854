"""Times a language model on the CPU, in float and quantized. Contenders take turns, to share any noise."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import qops
from qops.backends import cpu_kernel
from qops.bench import answers

_STEPS = 8  # of decoding, in a round


@dataclass
class Contender:
    name: str
    model: Any
    path: str
    rounds: list[answers.Answer] = field(default_factory=list)


def quantized(model: Any, config: Any) -> Any:
    """A quantized copy, which shares with `model` the weights that stay in float."""
    twin = answers.sharing_weights(model)
    qops.quantize_(twin, config)
    return twin


def race(contenders: Sequence[Contender], prompt: Tensor, rounds: int) -> None:
    for _ in range(rounds):
        for each in contenders:
            with cpu_kernel.forced(each.path):
                each.rounds.append(
                    answers.answer(functools.partial(qops.generate, each.model), prompt, _STEPS + 1)
                )


def error_of(contender: Contender) -> float:
    """Of the last timed logits, against those of the dequantized model."""
    dense, last = answers.sharing_weights(contender.model), contender.rounds[-1]
    for module in dense.modules():
        if isinstance(weight := getattr(module, "weight", None), qops.MarlinQTensor):
            module.weight = nn.Parameter(weight.dequantize())
    return answers.error_of(last.logits, answers.last_logits(dense, last.sequences))


def tolerance(dtype: torch.dtype) -> float:
    """The largest `error_of` that rounding explains. The order of summation sets float32's."""
    return max(32 * torch.finfo(dtype).eps, 2**-13)
