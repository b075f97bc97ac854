"""Finds gate(first) * second, where the kernel can do it in the launch of the two layers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qops.fuse import nodes
from qops.fuse.nodes import CAST, arguments, aten, fake, qops, shape_and_dtype

# A gate is known by its values, since each model and each PyTorch spells it in another way. That is sound for
# smooth functions, which cannot agree at all the probes and then part ways as a clamp would.
SMOOTH: dict[Any, Callable[..., float]] = {
    aten.add.Tensor: operator.add,
    aten.sub.Tensor: operator.sub,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: operator.truediv,
    aten.neg.default: operator.neg,
    aten.exp.default: math.exp,
    aten.tanh.default: math.tanh,
    aten.sigmoid.default: lambda v: 1 / (1 + math.exp(-v)),
    aten.pow.Tensor_Scalar: math.pow,
}
_GATES: dict[str, Callable[[float], float]] = {
    "silu": lambda v: v / (1 + math.exp(-v)),
    "gelu_tanh": lambda v: v / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))),
}
_PROBES = -30.0, -4.3, -1.7, -0.6, 0.01, 0.4, 1.1, 2.9, 7.3, 500.0


def gated_pair(product: Node, layers: list[Node]) -> tuple[str, Node, Node] | None:
    """(gate, first, second) if `product` is gate(first) * second, and nothing else uses a step of that."""
    if product.target is not aten.mul.Tensor or product._erased:
        return None
    for activation, second in product.args, product.args[::-1]:
        if second not in layers or not isinstance(activation, Node):
            continue
        assert isinstance(second, Node)
        steps = _steps(activation, fake(second).dtype)
        first, *others = [node for node in steps if node.target not in (*SMOOTH, CAST)] or [second]
        if others or first is second or first not in layers or not _takes_gate(first, second, product):
            continue
        if any(user not in steps and user is not product for node in (*steps, second) for user in node.users):
            continue
        for name, gate in _GATES.items():
            if all(math.isclose(_evaluate(steps, v), gate(v), rel_tol=1e-7, abs_tol=1e-9) for v in _PROBES):
                return name, first, second
    return None


def _steps(last: Node, dtype: torch.dtype) -> list[Node]:
    """The smooth ops that lead to `last` and the nodes that they start from, in the graph's order."""
    steps, pending = set(), [last]
    while pending:
        node = pending.pop()
        if node not in steps:
            steps.add(node)
            if node.target in SMOOTH or node.target is CAST:
                pending += node.all_input_nodes
    exact = all(getattr(node.meta.get("val"), "dtype", None) in (dtype, torch.float32) for node in steps)
    return sorted(steps) if exact and not any(node.kwargs for node in steps) else []


def _evaluate(steps: list[Node], probe: float) -> float:
    """The value of the last step, where the first is `probe`."""
    values = {steps[0]: probe}
    for node in steps[1:]:
        args: Any = torch.fx.map_arg(node.args, values.__getitem__)
        try:
            values[node] = args[0] if node.target is CAST else SMOOTH[node.target](*args)
        except (ArithmeticError, ValueError):
            return math.nan
    return values[steps[-1]]


def _takes_gate(first: Node, second: Node, product: Node) -> bool:
    """Whether the kernel does this gate itself. A call that it hands back would add launches."""
    y, given = fake(first), arguments(first)
    if not nodes.may_fuse_arithmetic(y.device) or len({*map(shape_and_dtype, (first, second, product))}) > 1:
        return False
    if first.target is qops.linear_a8.default and not _is_one_sum(given):
        return False
    return y.dtype.itemsize == 2 and statically_known_true(y.shape[-1] % 8 == 0)


def _is_one_sum(given: dict[str, Any]) -> bool:
    """Whether the kernel leaves all the scales of a layer with 8-bit activations to its epilogue."""
    x, kind = fake(given["x"]), given["weight_type"]
    if fake(given["token_scales"]).ndim == x.ndim or (kind == "int4" and x.dtype != torch.int8):
        return False
    return kind == "qqq" or statically_known_true(fake(given["scales"]).shape[0] == 1)
