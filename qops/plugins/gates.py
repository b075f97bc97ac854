"""Moves an MLP's activation into the epilogue of its `gate_up_proj`, which then returns half the channels.

It rewrites modules and not graphs, since SGLang does not compile by default.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from qops.backends import dispatch
from qops.plugins.methods import Linear
from qops.plugins.weights import hold
from qops.tensor import MarlinQTensor


class _Seen(Exception):
    pass


def fuse_gate(mlp: nn.Module) -> None:
    layer = mlp._modules.get("gate_up_proj")
    method = getattr(layer, "quant_method", None)
    if not isinstance(method, Linear) or not _kernel_takes(layer):
        return
    for holder in mlp.modules():
        for attribute, activation in holder.named_children():
            if (gate := _gate_of(activation)) and _feeds(mlp, layer, activation):
                (weight,) = method.weights
                weight.arrange = lambda w: [half.clone() for half in w.chunk(2)]
                hold(weight.parts, weight.arrange(weight.parts.pop(0).whole), weight.name)
                method.gate = gate
                setattr(holder, attribute, nn.Identity())  # all layers may share the module that was there
                return


def _gate_of(module: nn.Module) -> str | None:
    name = type(module).__name__
    if name == "GeluAndMul" and getattr(module, "approximate", None) == "tanh":
        return "gelu_tanh"
    return "silu" if name == "SiluAndMul" else None


def _kernel_takes(layer: Any) -> bool:
    """Whether the kernel does the gate itself. A call that it hands back would add launches."""
    w, sizes = layer.qops_weight[0].whole, layer.output_partition_sizes
    if len(layer.qops_weight) > 1 or not isinstance(w, MarlinQTensor) or layer.bias is not None:
        return False
    is_simple = w.scheme.activations is None and w.packed.order is None and w.dtype.itemsize == 2
    has_kernel = w.is_cpu or dispatch.obstacle("wgmma", w.device) is None
    return is_simple and has_kernel and list(sizes) == sizes[:1] * 2 and sizes[0] % 8 == 0


@torch.no_grad()
def _feeds(mlp: nn.Module, layer: Any, activation: nn.Module) -> bool:
    """Whether the activation gets the layer's result as it is. Some models clamp or sparsify it first."""
    w, answers = layer.qops_weight[0].whole, []
    probe = torch.linspace(-1000, 1000, len(w), device=w.device).to(w.dtype)[None]

    def give(_: Any, __: Any, result: Any) -> None:
        (result if isinstance(result, Tensor) else result[0]).copy_(probe)

    def take(_: Any, args: Any) -> None:
        answers.append(torch.equal(args[0], probe))
        raise _Seen  # before a later layer waits for the other ranks

    with layer.register_forward_hook(give), activation.register_forward_pre_hook(take):
        try:
            mlp(probe.new_zeros(1, w.shape[1]))
        except Exception:  # any other is the trial's own, such as an argument that it lacks
            return answers == [True]
    return False
