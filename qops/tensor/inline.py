"""Has Dynamo trace a quantized layer down to its packed tensors, so that a graph holds no tensor subclass.

Dynamo passes a subclass into the graph whole, and the compiled code then takes it apart in Python on every
call, which costs more than the layer's kernel. So Dynamo, and only Dynamo, is given another `forward` for the
stock layers. No module holds anything new: the parts are read from `weight` at each call, and cannot be
stale. Without this, as for any other use of the weight, the results are the same.
"""

from __future__ import annotations

import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qops.tensor import core
from qops.tensor.core import MarlinQTensor

_STOCK: dict[str, Callable] = {}  # each layer's own `forward`, in a copy that Dynamo does not replace
_writing_graphs: weakref.WeakSet = weakref.WeakSet()


def _linear(self: Any, input: Any) -> Tensor:
    if _takes_parts(input, self.weight):
        return core.linear(input, self.weight, self.bias)
    return _STOCK["Linear"](self, input)


def _conv1d(self: Any, x: Any) -> Tensor:
    if _takes_parts(x, self.weight):
        return core.matmul(x, self.weight, self.bias)
    return _STOCK["Conv1D"](self, x)


def _takes_parts(x: Any, w: Any) -> bool:
    return type(w) is MarlinQTensor and type(x) is Tensor and _parts_are_safe()


def _parts_are_safe() -> bool:
    """An exported program must name the parameter, and a write to it would not reach its parts in time."""
    return not torch.compiler.is_exporting() and _graph_in_progress() not in _writing_graphs


_parts_are_safe._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _Unlisted(dict):
    """A function's attributes, kept from `functools.wraps`. Dynamo would replace the wrapper too."""

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> Any:
        return [name for name in super().keys() if name != "_torchdynamo_inline"]  # noqa: SIM118


def install() -> None:
    """Each new weight calls this, so that a process without one is left as it is."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    layers: tuple[tuple[Any, Callable], ...] = (nn.Linear, _linear), (conv1d, _conv1d)
    for layer, traced in layers:
        if layer and layer.__name__ not in _STOCK and isinstance(f := layer.forward, types.FunctionType):
            copy = types.FunctionType(f.__code__, f.__globals__, None, f.__defaults__, f.__closure__)
            _STOCK[layer.__name__] = copy
            f.__dict__ = _Unlisted(f.__dict__, _torchdynamo_inline=traced)


def _graph_in_progress() -> torch.fx.Graph | None:
    tracing = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    translator = getattr(tracing, "current_tx", None)
    return translator and translator.output.root_tracer.graph


def before_write() -> None:
    """Has a graph that writes to a weight read all parts through their weights, before and after.

    As inputs of their own, the compiler would not know them for the memory that it writes to.
    """
    if (graph := _graph_in_progress()) is None or graph in _writing_graphs:
        return
    _writing_graphs.add(graph)
    inputs = {id(node.meta.get("example_value")): node for node in graph.find_nodes(op="placeholder")}
    for node in inputs.values():
        if isinstance(w := node.meta.get("example_value"), MarlinQTensor):
            for name, part in core.parts_of(w).items():
                for user in list(inputs[id(part)].users) if id(part) in inputs else ():
                    with graph.inserting_before(user):
                        read = graph.call_function(getattr, (node, name))
                    read.meta["example_value"] = part
                    user.replace_input_with(inputs[id(part)], read)


core.ON_NEW_WEIGHT.append(install)
