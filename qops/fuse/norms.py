"""Finds an RMSNorm between two layers, with its residual add, and makes it a call of `_qops::rms_norm`."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from qops.fuse import nodes
from qops.fuse.nodes import CAST, LAYERS, QUANTIZERS, RESHAPES, add_call, aten, fake, qops
from qops.ops.norm import MAX_INPUTS

_ADDS = aten.add.Tensor, aten.add.Scalar
_OURS = *LAYERS, *QUANTIZERS, torch.ops._qops.linear_many.default


class Mismatch(Exception):
    pass


def need(condition: Any) -> None:
    if not condition:
        raise Mismatch


class Norm:
    """Matches x * rsqrt(mean(x ** 2) + epsilon) * (weight + offset) around `rsqrt`, through any casts."""

    def __init__(self, rsqrt: Node) -> None:
        self.steps: set[Node] = set()
        shifted, self.epsilon = self._sum(*self._arguments(rsqrt, aten.rsqrt.default))
        squares, axes, *keeps_axis = self._arguments(shifted, aten.mean.dim)
        base, exponent = self._arguments(squares, aten.pow.Tensor_Scalar, aten.mul.Tensor)
        self.x = self._before_casts(base)
        need(self._before_casts(exponent) is self.x if squares.target is aten.mul.Tensor else exponent == 2)
        need(fake(self.x).ndim and keeps_axis == [True] and axes in ([-1], [fake(self.x).ndim - 1]))

        scaled, other = self._product_of(rsqrt)
        need(self._before_casts(other) is self.x)
        weighted, weight = self._product_of(self._after_casts(scaled))
        self.result, self.weight, self.offset = self._after_casts(weighted), self._before_casts(weight), 0.0
        if self.weight.target in _ADDS:
            weight, self.offset = self._sum(self.weight)
            self.weight = self._before_casts(weight)

        like, k = fake(self.x), fake(self.x).shape[-1]
        need(like.dtype in (torch.float16, torch.bfloat16) and fake(self.result).dtype == like.dtype)
        need(isinstance(k, int) and k % 8 == 0 and k <= MAX_INPUTS)
        need(self.weight.op in ("placeholder", "get_attr") and self.weight < self.x)
        need((str(list(fake(self.weight).shape)), fake(self.weight).dtype) == (f"[{k}]", like.dtype))
        for step in self.steps:
            need(fake(step).dtype in (like.dtype, torch.float32))
            need(step is self.result or self.steps.issuperset(step.users))

    def _arguments(self, node: Any, *targets: Any) -> Any:
        need(nodes.is_tensor(node) and node.target in targets and not node.kwargs)
        self.steps.add(node)
        return node.args

    def _sum(self, node: Any) -> tuple[Any, float]:
        """The two terms of something plus a constant."""
        term, constant, *alpha = self._arguments(node, *_ADDS)
        need(not alpha and isinstance(constant, int | float))
        return term, constant

    def _before_casts(self, node: Any) -> Node:
        """Stops at the first value of 16 bits."""
        need(nodes.is_tensor(node))
        while node.target is CAST and fake(node).dtype == torch.float32:
            node, _ = self._arguments(node, CAST)
        return node

    def _after_casts(self, node: Node) -> Node:
        while [user.target for user in node.users] == [CAST]:
            (node,) = node.users
            self.steps.add(node)
        return node

    def _product_of(self, factor: Node) -> tuple[Node, Any]:
        """The one user of `factor`, and what that multiplies it by."""
        need(len(factor.users) == 1)
        (product,) = factor.users
        left, right = self._arguments(product, aten.mul.Tensor)
        return product, right if left is factor else left


def fuse_norms(graph: Graph) -> None:
    is_block = bool(nodes.calls_of(graph, nodes.ATTEND))  # of a decode step: the next block takes its results
    for rsqrt in graph.find_nodes(op="call_function", target=aten.rsqrt.default):
        try:
            norm = Norm(rsqrt)
        except Mismatch:
            continue
        # After any other op, Inductor would merge the norm with that, and so save a launch.
        terms = _terms(norm.x)
        leaves = is_block and any(user.op == "output" for user in norm.result.users)
        between_layers = any(map(_is_result, terms)) and (leaves or _is_input(norm.result))
        is_dense = nodes.is_contiguous(norm.x) and nodes.is_contiguous(norm.result)
        if between_layers and is_dense and nodes.may_fuse_arithmetic(fake(norm.x).device):
            _replace(norm, *terms)


def _terms(x: Node) -> list[Node]:
    """The two like tensors of which `x` is the sum, or else itself."""
    terms, kind = x.all_input_nodes, nodes.shape_and_dtype(x)
    is_sum = x.target is aten.add.Tensor and len(terms) == 2 and not x.kwargs
    return terms if is_sum and all(nodes.shape_and_dtype(term) == kind for term in terms) else [x]


def _is_result(node: Node) -> bool:
    if node.target in RESHAPES or node.target is operator.getitem:
        return _is_result(node.all_input_nodes[0])
    # An op that writes to its arguments is the first argument of a functional wrapper.
    return node.target in _OURS or (bool(node.args) and node.args[0] is qops.lora.default)


def _is_input(node: Node) -> bool:
    return any(user.target in _OURS or (user.target in RESHAPES and _is_input(user)) for user in node.users)


def _replace(norm: Norm, x: Node, residual: Node | None = None) -> None:
    graph, results = x.graph, [norm.result, norm.x] if residual else [norm.result]
    with graph.inserting_before(norm.x if residual else norm.x.next):
        operands = x, residual, norm.weight, float(norm.epsilon), float(norm.offset)
        call = add_call(graph, torch.ops._qops.rms_norm.default, *operands)
        for i, result in enumerate(results):
            result.replace_all_uses_with(add_call(graph, operator.getitem, call, i))
    for step in sorted(norm.steps.union(results), reverse=True):
        graph.erase_node(step)
