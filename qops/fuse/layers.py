"""Rewrites a graph so that like layers on one input become one call of `_qops::linear_many`."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Hashable

import torch
from torch.fx import Graph, Node

from qops.fuse.gates import SMOOTH, gated_pair
from qops.fuse.nodes import LAYERS, PURE, add_call, arguments, aten, elements, fake, qops, value
from qops.ops.many import MAX_WEIGHTS


def fuse_layers(graph: Graph) -> None:
    for layers in _like_layers(graph):
        for product in dict.fromkeys(user for layer in layers for user in layer.users):
            if (found := gated_pair(product, layers)) and _gather(*sorted(found[1:])):
                gate, *pair = found
                _replace([product], pair, gate)
                layers = [layer for layer in layers if layer not in pair]
        while layers:
            chunk = layers[:1]
            for layer in layers[1:]:
                if len(chunk) < MAX_WEIGHTS and _gather(chunk[0], layer):
                    chunk.append(layer)
            if len(chunk) > 1:
                _replace(chunk, chunk)
            layers = [layer for layer in layers if layer not in chunk]


def drop_autograd(graph: Graph) -> None:
    """The graph has its gradients already, and a layer's autograd kernel would run Python at each call."""
    for op, twin in zip(LAYERS, (torch.ops._qops.linear, torch.ops._qops.linear_a8), strict=True):
        for layer in graph.find_nodes(op="call_function", target=op):
            if fake(layer).is_cuda:
                layer.target = twin.default


def _like_layers(graph: Graph) -> list[list[Node]]:
    """The layers that could share a call, each set in the graph's order."""
    sets, writes = defaultdict(list), 0
    for node in graph.nodes:
        # The few writes that a functional graph keeps, such as those to its inputs, are never crossed.
        writes += isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
        if node.target in LAYERS and (kind := _kind(node)):
            sets[writes, kind].append(node)
    return [layers for layers in sets.values() if len(layers) > 1]


def _kind(layer: Node) -> Hashable | None:
    """All that the layers of one call have in common, or None if the op cannot take this layer."""
    given = arguments(layer)
    if "order" in given or ("zeros" in given and "offsets" in given):
        return None
    if layer.target is qops.linear.default and "token_scales" in given:
        return None
    dtypes = tuple((name, fake(t).dtype) for name, t in given.items() if isinstance(t, Node))
    # Symbolic sizes cannot be hashed, and comparing them would add guards.
    sizes = str(fake(given["extent"]).shape[1]), str(fake(given["scales"]).shape[0])
    return elements(given["x"]), value(given.get("token_scales")), given["weight_type"], dtypes, sizes


def _gather(first: Node, second: Node) -> bool:
    """Moves what the later of two layers needs ahead of the earlier, unless that takes more than pure ops.

    A layer is not among those, so this fails where one depends on the other.
    """
    late, pending = set(), list(second.all_input_nodes)
    while pending:
        node = pending.pop()
        if node >= first and node not in late:
            if node.op != "get_attr" and node.target not in PURE:
                return False
            late.add(node)
            pending += node.all_input_nodes
    for node in sorted(late):
        first.prepend(node)
    return True


def _replace(results: list[Node], layers: list[Node], gate: str = "") -> None:
    """Has one call, where the first of `layers` stood, give `results`."""
    first, given = min(layers), [arguments(layer) for layer in layers]
    graph, shared, add = first.graph, arguments(first), functools.partial(add_call, first.graph)

    def each(*names: str) -> list[Node]:
        return [one[name] for one in given for name in names if name in one]

    def sizes(node: Node) -> list[int | Node]:
        shape = enumerate(fake(node).shape)
        return [size if isinstance(size, int) else add(aten.sym_size.int, node, axis) for axis, size in shape]

    tables = each("extent"), each("codes"), each("scales"), each("zeros", "offsets"), each("channel_scales")
    operands = shared["x"], shared.get("token_scales"), *tables, each("bias"), shared["weight_type"], gate
    with graph.inserting_before(first):
        call = add(torch.ops._qops.linear_many.default, *operands)
        parts = [add(operator.getitem, call, i) for i in range(len(results))]
    for result, part in zip(results, parts, strict=True):
        if str(fake(part).shape) != str(fake(result).shape):
            # A layer's leading sizes are those of its own view of x, which `_gather` has moved up.
            x = arguments(result if result in layers else layers[0])["x"]
            with graph.inserting_before(first):
                part = add(aten.reshape.default, part, [*sizes(x)[:-1], sizes(part)[-1]])
        result.replace_all_uses_with(part)
    for result in results:
        _erase(result)


def _erase(node: Node) -> None:
    """Takes out an unused node, and the gate, layers and views that only it used."""
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for source in inputs:
        ours = source.target in PURE or source.target in SMOOTH or source.target in LAYERS
        if ours and not source.users and not source._erased:
            _erase(source)
