"""What the pass needs to know about a node of Inductor's graph.

That graph is functional: a tensor that was written to has become another node.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch._inductor import config
from torch._prims_common import is_contiguous_or_false
from torch.fx import Graph, Node

from qops.backends import dispatch

aten, qops = torch.ops.aten, torch.ops.qops
CAST = torch.ops.prims.convert_element_type.default
LAYERS = qops.linear.default, qops.linear_a8.default
QUANTIZERS = qops.quantize_tokens.default, qops.quantize_scaled.default
ATTEND = torch.ops._qops.attend.default
# These keep every element, in its order.
RESHAPES = {
    aten.alias.default,
    aten.clone.default,
    aten.reshape.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    aten.view.default,
}
# Two calls of one of these on equal arguments are equal, and a call may move up the graph.
PURE = RESHAPES | {
    CAST,
    aten.expand.default,
    aten.permute.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.sym_size.int,
    operator.getitem,
    operator.add,  # of sizes
    operator.floordiv,
    operator.mul,
    operator.sub,
    *QUANTIZERS,
}


def arguments(layer: Node) -> dict[str, Any]:
    """By name, without those that are None."""
    names = (argument.name for argument in layer.target._schema.arguments)  # type: ignore[union-attr]
    given = dict(zip(names, layer.args, strict=False)) | layer.kwargs
    return {name: argument for name, argument in given.items() if argument is not None}


def calls_of(graph: Graph, op: Any) -> list[Node]:
    """An op that writes to its arguments is the first argument of a functional wrapper."""
    return [node for node in graph.nodes if node.args and node.args[0] is op]


def is_ours(node: Node) -> bool:
    ops = (op for op in (node.target, *node.args[:1]) if isinstance(op, torch._ops.OpOverload))
    return any(op.namespace in ("qops", "_qops") for op in ops)


def is_tensor(argument: Any) -> bool:
    """A node may also stand for a size or a number."""
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), Tensor)


def is_contiguous(node: Node) -> bool:
    """As our ops' results are. What takes their place must be too, since a later op may read by strides."""
    return is_contiguous_or_false(fake(node))


def fake(node: Node) -> Tensor:
    return node.meta["val"]


def shape_and_dtype(node: Node) -> Hashable:
    """Symbolic sizes go by name, as comparing them would add guards."""
    return str(getattr(fake(node), "shape", None)), getattr(fake(node), "dtype", None)


def on_hopper(device: torch.device) -> bool:
    return torch.cuda.is_available() and dispatch.obstacle("wgmma", device) is None


def may_fuse_arithmetic(device: torch.device) -> bool:
    """Only on Hopper is our code better than Inductor's, and the user may want each step rounded."""
    return on_hopper(device) and not config.emulate_precision_casts


def add_call(graph: Graph, target: Any, *args: Any) -> Node:
    """A new node at the graph's insertion point."""
    node, fakes = graph.call_function(target, args), torch.fx.map_arg(args, fake)
    with detect_fake_mode(fakes):  # type: ignore[union-attr]
        node.meta["val"] = target(*fakes)
    node.meta["eager_input_vals"] = fakes, {}  # the strides that Inductor has to keep
    return node


def elements(node: Node) -> Hashable:
    """Equal for two nodes that surely hold the same elements in the same order, in whatever shape."""
    if node.target in RESHAPES:
        return elements(node.all_input_nodes[0])
    if node.target is CAST:
        return CAST, elements(node.all_input_nodes[0]), fake(node).dtype
    if node.target in PURE and not node.kwargs:
        return node.target, value(node.args)
    return node


def value(argument: Any) -> Hashable:
    """Equal for two arguments that are surely equal."""
    if isinstance(argument, Node):
        if isinstance(size := argument.meta.get("val"), torch.SymInt):
            return str(size)  # its steps may branch and join again, and take exponential time to follow
        return elements(argument), str(getattr(argument.meta.get("val"), "shape", None))
    return tuple(map(value, argument)) if isinstance(argument, list | tuple) else argument
