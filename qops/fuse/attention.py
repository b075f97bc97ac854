"""Moves the rotary embedding of q and k, and the heads' norms before it, into a call of `_qops::attend`."""

from __future__ import annotations

from typing import Any

from torch.fx import Graph, Node

from qops.fuse import nodes
from qops.fuse.nodes import add_call, aten, fake
from qops.fuse.norms import Mismatch, Norm, need

_SWAP_HEADS = [0, 2, 1, 3]


def fuse_attention(graph: Graph) -> None:
    calls = nodes.calls_of(graph, nodes.ATTEND)
    for call in calls:
        given: dict[str, Any] = dict(call.kwargs)
        try:
            need(given["cos"] is None and nodes.may_fuse_arithmetic(fake(given["q"]).device))
            (q, *angles), (k, *same) = _before_rotation(given["q"]), _before_rotation(given["k"])
            need(nodes.value(angles) == nodes.value(same))
        except Mismatch:
            continue
        given |= {"q": q, "k": k, "cos": angles[0], "sin": angles[1]}
        a, b = _norm_of(q), _norm_of(k)
        if a and b and (a.epsilon, a.offset) == (b.epsilon, b.offset):
            with graph.inserting_before(call):
                q, k = (
                    norm.x
                    if norm.result is heads
                    else add_call(graph, aten.permute.default, norm.x, _SWAP_HEADS)
                    for norm, heads in ((a, q), (b, k))
                )
            given |= {"q": q, "k": k, "q_norm": a.weight, "k_norm": b.weight}
            given |= {"epsilon": float(a.epsilon), "offset": float(a.offset)}
        call.kwargs = given
    if calls:
        graph.eliminate_dead_code()


def _arguments(node: Any, target: Any) -> Any:
    need(isinstance(node, Node) and node.target is target and not node.kwargs)
    return node.args


def _before_rotation(rotated: Node) -> tuple[Node, Node, Node]:
    """(x, cos, sin), if this is x * cos + cat(-x[half:], x[:half]) * sin."""
    (x, cos), (turned, sin) = (
        _arguments(term, aten.mul.Tensor) for term in _arguments(rotated, aten.add.Tensor)
    )
    halves, *axis = _arguments(turned, aten.cat.default)
    need(len(halves) == 2 and axis in ([-1], [3]))
    need(all(map(nodes.is_tensor, (x, cos, sin))))
    dim = fake(rotated).shape[-1]
    need(isinstance(dim, int) and nodes.shape_and_dtype(x) == nodes.shape_and_dtype(rotated))
    for half, start in (halves[1], 0), (_arguments(halves[0], aten.neg.default)[0], dim // 2):
        source, *cut = _arguments(half, aten.slice.Tensor)
        need(source is x and len(cut) == 3 and all(isinstance(value, int) for value in cut))
        need(cut[0] in (-1, 3) and range(dim)[cut[1] : cut[2]] == range(start, start + dim // 2))
    need(nodes.shape_and_dtype(cos) == nodes.shape_and_dtype(sin) and fake(cos).dtype == fake(x).dtype)
    need(fake(cos).ndim == 4 and str(list(fake(cos).shape[1:])) == str([1, 1, dim]))
    return x, cos, sin


def _norm_of(heads: Node) -> Norm | None:
    """Some models normalize the heads before they swap them with the tokens, and others after."""
    swapped = heads.target is aten.permute.default and heads.args[1] == _SWAP_HEADS
    for rsqrt in heads.graph.find_nodes(op="call_function", target=aten.rsqrt.default):
        try:
            norm = Norm(rsqrt)
        except Mismatch:
            continue
        if norm.result is (heads.args[0] if swapped else heads):
            return norm
    return None
