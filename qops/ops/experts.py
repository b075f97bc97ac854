"""`torch.ops.qops.experts`, a whole block of routed experts: its schema, fake and autograd.

`qops.experts` says what it computes. Each weight is the eight arguments of a stacked `PackedWeight`.
"""

from __future__ import annotations

import math
import re
from typing import Any

import torch
from torch import Tensor

from qops.backends import dispatch, experts_reference
from qops.backends.experts_block import ACTIVATIONS, Block
from qops.layout import PackedWeight
from qops.ops.define import announce_trace, define, explain
from qops.ops.weight_only import WEIGHT
from qops.scheme import FLOAT_DTYPES, expect

_PASS_ELEMENTS = 1 << 26  # of a float32 intermediate. A long prompt takes several passes
_FIELDS = len(PackedWeight._fields)
_LAYERS = ", ".join(
    re.sub(r"(\w+)(?=,|$)", rf"{layer}_\1", f"{WEIGHT}, Tensor? bias") for layer in ("gate_up", "down")
)
_ARGUMENTS = (
    f"Tensor x, Tensor topk_ids, Tensor topk_weights, {_LAYERS}, "
    "str activation, float alpha, float limit, float up_offset, bool weight_input"
)
_NAMES = [argument.split()[1] for argument in _ARGUMENTS.split(", ")]
_LEARNED = [_NAMES.index(name) for name in ("x", "topk_weights", "gate_up_bias", "down_bias")]


def experts(x: Tensor, ids: Tensor, weights: Tensor, block: Block) -> Tensor:
    """The block's result for `x` [..., H] of any float dtype, which the result has too."""
    arguments = x, ids, weights, *block.gate_up, block.gate_up_bias, *block.down, *block[3:]
    if torch.compiler.is_compiling():
        return _experts_op(*arguments)
    try:
        if torch.is_grad_enabled() and any(getattr(arguments[i], "requires_grad", False) for i in _LEARNED):
            return _experts_op(*arguments)
        with torch._C._AutoDispatchBelowAutograd():  # as for `linear`
            return _experts_op(*arguments)
    except (RuntimeError, ValueError) as error:
        refusal = error
    explain(refusal, _checked, *arguments)


def _checked(x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Block:
    """The arguments after the routing, once all are known to fit together."""
    gate_up, down = PackedWeight(*rest[:_FIELDS]), PackedWeight(*rest[_FIELDS + 1 : 2 * _FIELDS + 1])
    block = Block(gate_up, rest[_FIELDS], down, *rest[2 * _FIELDS + 1 :])
    given = {
        "topk_ids": ids,
        "topk_weights": weights,
        "gate_up_bias": block.gate_up_bias,
        "down_bias": block.down_bias,
    }
    for name, t in given.items():
        if not isinstance(t, Tensor) and (t is not None or name.startswith("topk")):
            raise TypeError(f"{name} must be a tensor, got {type(t).__name__}")
    for w in gate_up, down:
        w.check(stacked=True)
        if w.weight_type == "qqq":
            raise ValueError("experts take float activations, and qqq weights take int8 ones")
    first, (count, size, width) = gate_up.extent.shape[:3], down.extent.shape[:3]
    if first not in ((count, 2 * width, size), (count, width, size)):
        raise ValueError(
            f"gate_up has shape {list(first)} and down has {[count, size, width]}, "
            "expected [E, 2I, H] (or [E, I, H] without a gate) and [E, H, I]"
        )

    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"x has dtype {x.dtype}, expected float16, bfloat16 or float32")
    if x.ndim == 0 or x.shape[-1] != size:
        raise ValueError(f"x has shape {list(x.shape)}, but the experts take {size} inputs")
    routing = (*x.shape[:-1], ids.shape[-1] if ids.ndim else 1)
    expect("topk_ids", ids, routing, (torch.int32, torch.int64))
    expect("topk_weights", weights, routing, (*FLOAT_DTYPES, torch.float64))
    expect("gate_up_bias", block.gate_up_bias, (count, first[1]), (x.dtype,))
    expect("down_bias", block.down_bias, (count, size), (x.dtype,))
    for name, t in zip(_NAMES[1:], (ids, weights, *rest), strict=True):
        if isinstance(t, Tensor) and t.device != x.device:
            raise ValueError(f"x is on {x.device}, but {name} is on {t.device}")

    if block.activation not in ACTIVATIONS:
        raise ValueError(f"unknown activation {block.activation!r}: expected one of {', '.join(ACTIVATIONS)}")
    if not block.limit > 0:
        raise ValueError(f"limit must be positive, got {block.limit}")
    return block


def _as_matrices(*tensors: Tensor) -> list[Tensor]:
    return [t.reshape(math.prod(t.shape[:-1]), t.shape[-1]) for t in tensors]


def _experts_in_python(x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    block = _checked(x, ids, weights, *rest)
    if x.numel() * ids.numel() * block.num_experts == 0:
        return x.new_zeros(x.shape)
    # An expert of no width leaves only its bias, which is not worth a kernel's attention.
    backend = dispatch.experts_backend(x.device) if block.width else experts_reference
    tokens = max(_PASS_ELEMENTS // (ids.shape[-1] * max(block.gate_up.extent.shape[1:3])), 1)
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch.autocast(x.device.type, enabled=False):
        passes = zip(*(t.split(tokens) for t in _as_matrices(x, ids, weights)), strict=True)
        y, *others = (backend.experts(*operands, block) for operands in passes)
        return (torch.cat([y, *others]) if others else y).view(x.shape).detach()


def _experts_fake(x: Tensor, *rest: Any) -> Tensor:
    announce_trace()
    _checked(x, *rest)
    return x.new_empty(x.shape)


def _gradients(grad_y: Tensor, x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> list[Tensor]:
    block = _checked(x, ids, weights, *rest)
    grad_rows, rows, routes, shares = _as_matrices(grad_y, x, ids, weights)
    with torch.autocast(x.device.type, enabled=False):
        grad_x, grad_weights, *biases = experts_reference.gradients(grad_rows, rows, routes, shares, block)
    return [grad_x.view(x.shape), grad_weights.view(weights.shape), *biases]


def _gradients_fake(grad_y: Tensor, *arguments: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for i in _LEARNED if (t := arguments[i]) is not None]


def _save_for_backward(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*(t if isinstance(t, Tensor) else None for t in inputs))
    ctx.others = [None if isinstance(t, Tensor) else t for t in inputs]


def _backward(ctx: Any, grad_y: Tensor) -> tuple:
    if any(needed and i not in _LEARNED for i, needed in enumerate(ctx.needs_input_grad)):
        raise NotImplementedError("qops::experts has gradients for x, topk_weights and the biases alone")
    arguments = [other if t is None else t for t, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
    present = [i for i in _LEARNED if arguments[i] is not None]
    gradients = dict(zip(present, _gradients_op(grad_y, *arguments), strict=True))
    return tuple(gradients[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad))


_experts_op = define(
    f"qops::experts({_ARGUMENTS}) -> Tensor",
    _experts_in_python,
    _experts_fake,
    hands_back=True,
    backward=_backward,
    setup_context=_save_for_backward,
)
# An op of its own, since a tracer cannot follow a loop over the experts that are in use.
_gradients_op = define(
    f"_qops::experts_backward(Tensor grad_y, {_ARGUMENTS}) -> Tensor[]",
    _gradients,
    _gradients_fake,
    tags=(torch.Tag.cudagraph_unsafe,),
)
