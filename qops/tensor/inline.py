"""Has Dynamo trace a quantized layer down to its packed tensors, so that a graph holds no tensor subclass.

Dynamo passes a subclass into the graph whole, and the compiled code then takes it apart in Python on every
call, which costs more than the layer's kernel. So Dynamo, and only Dynamo, is given another `forward` for the
stock layers. No module holds anything new: the parts are read from `weight` at each call, and cannot be
stale. Without this, as for any other use of the weight, the results are the same.
"""

from __future__ import annotations

import sys
import types
import warnings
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
    y = _on_parts(core.linear, self, input)
    return _STOCK["Linear"](self, input) if y is None else y


def _conv1d(self: Any, x: Any) -> Tensor:
    y = _on_parts(core.matmul, self, x)
    return _STOCK["Conv1D"](self, x) if y is None else y


def _on_parts(multiply: Callable, layer: Any, x: Any) -> Tensor | None:
    try:
        w = layer._parameters["weight"]  # in any other spelling, Dynamo would make it an input at once
    except KeyError:
        return None
    return multiply(x, w, layer.bias) if type(x) is Tensor and _open_w() else None


def _open_w() -> bool:
    """Whether the caller's `w` is a quantized weight whose parts the graph may take. Dynamo runs this itself.

    An exported program must name the parameter, and a write to it would not reach its parts in time.
    """
    try:
        tracer = _tracer().output.current_tx
        if torch.compiler.is_exporting() or tracer.output.root_tracer.graph in _writing_graphs:
            return False
        w = tracer.symbolic_locals["w"]
        if w.is_realized():
            return w.python_type() is MarlinQTensor
        if is_quantized := type(w.peek_value()) is MarlinQTensor:
            tracer.symbolic_locals["w"] = _under_one_guard(tracer, w)
        return is_quantized
    except (ImportError, AttributeError) as error:
        warnings.warn(
            f"qops cannot hook into Dynamo of torch {torch.__version__}, so compiled layers take more host "
            f"time ({error})",
            stacklevel=1,
        )
        return False


_open_w._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _under_one_guard(tracer: Any, variable: Any) -> Any:
    """The weight as a plain object with one guard, as a float one has, in place of some twenty."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, SkipGuardSource
    from torch._dynamo.variables import UserDefinedObjectVariable
    from torch._dynamo.variables.builder import VariableBuilder

    w, source = variable.peek_value(), variable.source
    parts = core.parts_of(w)
    if any(part in tracer.output.side_effects for part in parts.values()):
        return variable  # the graph has that input already, and must check that the two stay tied
    # A source that skips its guards would also skip that check, so the inputs get ordinary ones.
    guards = tracer.output.guards.inner
    count = len(guards)
    inputs: Any = {name: VariableBuilder(tracer, AttrSource(source, name))(t) for name, t in parts.items()}
    guards.difference_update(list(guards)[count:])
    install_guard(AttrSource(source, "_signature").make_guard(GuardBuilder.EQUALS_MATCH))
    # Each input costs every call some host time. An extent holds no data, so like weights can share one.
    extents = tracer.output.root_tracer.__dict__.setdefault("qops_extents", {})
    inputs["extent"].proxy = extents.setdefault(w._signature, inputs["extent"].proxy)
    return UserDefinedObjectVariable(w, source=SkipGuardSource(source))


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


def _tracer() -> Any:
    """Dynamo's, or None unless it is at work in this thread."""
    state = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    return getattr(state, "current_tx", None)


def before_write() -> None:
    """Has a graph that writes to a weight read all parts through their weights, before and after.

    As inputs of their own, the compiler would not know them for the memory that it writes to.
    """
    if (tracer := _tracer()) is None:
        return
    graph = tracer.output.root_tracer.graph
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
