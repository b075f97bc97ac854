"""Runs a module's quantized experts on `qops.experts`, and makes them float again for whoever needs that.

transformers picks an implementation by the config, which other modules and models share, and which `generate`
changes. So each quantized module gets a config of its own, and all else keeps the implementation that it had.
"""

from __future__ import annotations

import copy
import types
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from qops.quantize.experts.form import Form
from qops.quantize.offload import Homes
from qops.tensor import MarlinQTensor
from qops.tensor.experts import experts

IMPLEMENTATION = "qops"
KEEP_FLOAT = 'To keep their exact weights, quantize with {"experts": None, "*": config}'


class Pinned:
    """A config as it is, but for the experts' implementation. Pickled models name this class."""

    _experts_implementation = IMPLEMENTATION

    def __init__(self, shared: Any) -> None:
        self.shared = shared

    def __getattr__(self, name: str) -> Any:
        if name == "shared" or name.startswith("__"):  # as copying and unpickling ask, before there is one
            raise AttributeError(name)
        return getattr(self.shared, name)


def attach(module: Any, form: Form) -> None:
    if "_qops_form" in vars(module):
        return
    module._qops_form = form
    if not form.weight_input:
        module.config = Pinned(module.config)


def detach(module: Any) -> None:
    """Undoes `attach`. The parameters stay the objects that they are, since an optimizer may hold them."""
    form, homes = module._qops_form, Homes(module)
    for name in form.names:
        w = getattr(module, name)
        if isinstance(w, MarlinQTensor) or form.transposed or form.interleaved:
            with torch.inference_mode(False), torch.no_grad():
                dense = stock_weight(form, name, homes.read((module, name))).contiguous()
                if w.requires_grad and isinstance(w, MarlinQTensor):
                    torch.utils.swap_tensors(w, nn.Parameter(dense))
                else:
                    homes.write([(module, name)], dense, w.requires_grad)
    _unpin(module)


def _unpin(module: Any) -> None:
    if vars(module).pop("_qops_form").weight_input:
        become(module, type(module).stock)
    else:
        module.config = module.config.shared


def become(module: nn.Module, kind: type[nn.Module]) -> None:
    module.__class__ = kind
    if "_old_forward" in vars(module):  # accelerate's hook has bound the forward of the class before
        vars(module)["_old_forward"] = types.MethodType(kind.forward, module)


def stock_weight(form: Form, name: str, w: Tensor) -> Tensor:
    return form.from_qops(name, w.dequantize() if isinstance(w, MarlinQTensor) else w)


def run(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if "_qops_form" not in vars(module):  # a float module, whose config was given our name
        return type(module).forward.__wrapped__(module, hidden_states, top_k_index, top_k_weights)
    form = module._qops_form
    if not stays_quantized(module):
        return type(module).forward(as_float(module), hidden_states, top_k_index, top_k_weights)
    first, second = form.names
    return experts(
        hidden_states,
        getattr(module, first),
        getattr(module, second),
        top_k_index,
        top_k_weights,
        gate_up_bias=form.gate_first(getattr(module, f"{first}_bias")) if form.has_bias else None,
        down_bias=module.down_proj_bias if form.has_bias else None,
        weight_input=form.weight_input,
        **form.gate._asdict(),
    )


ExpertsInterface.register(IMPLEMENTATION, run)


def stays_quantized(module: Any) -> bool:
    """Whether both weights are quantized, and nobody is about to train them."""
    for name in module._qops_form.names:
        w = getattr(module, name)
        if not isinstance(w, MarlinQTensor) or (w.requires_grad and torch.is_grad_enabled()):
            return False
    return True


@torch.compiler.disable
def as_float(module: Any) -> Any:
    """The module made float, if it is to be trained. Else a float twin, around a dense weight put into it."""
    if torch.is_grad_enabled() and give_up_if_trained(module):
        return module
    form = module._qops_form
    weights = {name: getattr(module, name) for name in form.names}
    twin = copy.copy(module)
    twin._parameters = module._parameters | {name: stock_weight(form, name, w) for name, w in weights.items()}
    _unpin(twin)
    return twin


def give_up_if_trained(module: Any) -> bool:
    if trained := any(isinstance(w, MarlinQTensor) and w.requires_grad for w in module.parameters()):
        give_up(module, "they require a gradient")
    return trained


def give_up(module: Any, why: str) -> None:
    warnings.warn(
        f"quantized experts become float again, and take that memory, because {why}. {KEEP_FLOAT}",
        stacklevel=2,
    )
    detach(module)
