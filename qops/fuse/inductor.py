"""Hooks the rewrites of qops into Inductor, without touching its config."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

from qops.fuse import hook
from qops.fuse.nodes import CAST, QUANTIZERS


def install() -> None:
    _share_quantized_tokens()
    hook.attach()


@functools.cache
def _share_quantized_tokens() -> None:
    """Inductor does not merge repeated calls of a custom op. This rule does, for the quantizers.

    It runs on the functional graph, where a tensor that was written to between two layers is another node.
    """
    pattern = CallFunctionVarArgs(list(QUANTIZERS))
    register_graph_pattern(pattern, pass_dict=pass_patterns[0])(_reuse_first_call)  # type: ignore[arg-type]


def _reuse_first_call(match: Any, *_: Any, **__: Any) -> None:
    call = match.output_node()
    calls = match.graph.find_nodes(op="call_function", target=call.target)
    first = next(other for other in calls if _same_value(other, call))
    if first is not call:
        call.replace_all_uses_with(first)
        match.graph.erase_node(call)


def _same_value(a: Any, b: Any) -> bool:
    """Looks through the casts that autocast repeats for each layer."""
    if a is b or not (isinstance(a, torch.fx.Node) and isinstance(b, torch.fx.Node)):
        return a == b
    return a.target == b.target and a.target in (*QUANTIZERS, CAST) and all(map(_same_value, a.args, b.args))
