"""Stacked experts: the modules of transformers that hold all of a layer's experts in two 3-D parameters."""

from __future__ import annotations

import inspect
import sys
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from qops.quantize.experts.form import DOWN, Form, fit_gate
from qops.tensor import MarlinQTensor

_LLAMA4 = "transformers.models.llama4.modeling_llama4"


@dataclass(frozen=True)
class Experts:
    """A module that `qops.experts` can stand in for. It may be float, quantized, or on the meta device."""

    name: str
    module: Any
    parent: Any
    form: Form

    @property
    def weights(self) -> list[Tensor]:
        return [getattr(self.module, name) for name in self.form.names]

    def install(self, gate_up: Tensor, down: Tensor) -> None:
        """Makes these the parameters, in the shapes that `form.shape` gives. Biases stay as they are."""
        for name, w in zip(self.form.names, (gate_up, down), strict=True):
            if not isinstance(w, MarlinQTensor) or w.shape != self.form.shape(name):
                raise ValueError(
                    f"{self.name}.{name} must be quantized with shape {list(self.form.shape(name))}, "
                    f"got a {type(w).__name__} of shape {list(w.shape)}"
                )
        for name, w in zip(self.form.names, (gate_up, down), strict=True):
            setattr(self.module, name, nn.Parameter(w, requires_grad=False))
        self.attach()

    def attach(self) -> None:
        """Has the module run `qops.experts` from now on."""
        if self.form.weight_input:
            from qops.quantize.experts import llama4

            llama4.route(self.parent)
        from qops.quantize.experts import routed  # transformers is an extra

        routed.attach(self.module, self.form)


def find_experts(model: nn.Module) -> dict[str, Experts | str]:
    """Each module with stacked experts, by its first name. A string says why qops cannot run that one."""
    modules = dict(model.named_modules())
    parents = {child: module for module in reversed(modules.values()) for child in module.children()}
    found = {name: experts_in(module, parents.get(module), name) for name, module in modules.items()}
    return {name: experts for name, experts in found.items() if experts is not None}


def experts_in(module: nn.Module, parent: nn.Module | None, name: str) -> Experts | str | None:
    down = module._parameters.get(DOWN)
    if down is None or nn.parameter.is_lazy(down) or down.ndim != 3:
        return None
    form = vars(module).get("_qops_form") or _form_of(module, parent)
    return form if isinstance(form, str) else Experts(name, module, parent, form)


def attach_experts(model: nn.Module) -> None:
    """For each module whose two weights have become quantized."""
    if any(isinstance(w, MarlinQTensor) and w.ndim == 3 for w in model.parameters()):
        for experts in find_experts(model).values():
            if isinstance(experts, Experts) and all(isinstance(w, MarlinQTensor) for w in experts.weights):
                experts.attach()


def attached(model: nn.Module) -> dict[str, Any]:
    """The modules that run `qops.experts`, by name."""
    return {name: module for name, module in model.named_modules() if "_qops_form" in vars(module)}


def detach_experts(model: nn.Module) -> None:
    """Gives modules their own forward and layout back, once their weights are dense."""
    for module in attached(model).values():
        from qops.quantize.experts import routed

        routed.detach(module)
    if llama4 := sys.modules.get(f"{__name__}.llama4"):
        llama4.unroute(model)


def _form_of(module: Any, parent: Any) -> Form | str:
    kind = type(module).__name__
    if is_llama4 := _is_llama4(module, parent):
        gated, transposed, has_bias = True, True, False
    elif _has_interface(module):
        gated, transposed, has_bias = module.has_gate, module.is_transposed, module.has_bias
    else:
        return f"{kind} does not run its experts through transformers' experts interface"
    if getattr(module, "has_post_expert_norm", False):
        return f"{kind} has a norm after each expert"

    count, hidden, width = module.down_proj.shape
    if transposed and not isinstance(module.down_proj, MarlinQTensor):
        hidden, width = width, hidden
    form = Form(count, hidden, width, gated, transposed, has_bias=has_bias, weight_input=is_llama4)
    known = {*form.names, *(f"{name}_bias" for name in form.names if has_bias)}
    if odd := known ^ {name for name, _ in module.named_parameters(remove_duplicate=False)}:
        return f"{kind} differs from the experts that qops runs in its parameter {min(odd)}"
    if not module.down_proj.numel():
        return "it has no weights"

    def own(h: Tensor) -> Tensor:
        if is_llama4:
            gate, up = h.chunk(2, dim=-1)
            return module.act_fn(gate) * up
        return module._apply_gate(h) if gated else module.act_fn(h)

    values = (value for each in module.modules() for value in (vars(type(each)) | vars(each)).values())
    numbers = sorted({float(value) for value in values if type(value) in (int, float) and value > 0})
    return fit_gate(form, own, numbers) or f"{kind} has an activation that qops.experts lacks"


def _has_interface(module: nn.Module) -> bool:
    """Whether the forward is the one that asks the config for an implementation, and no subclass's own."""
    moe, forward = sys.modules.get("transformers.integrations.moe"), type(module).forward
    if moe is None or not inspect.isfunction(forward):
        return False
    return any(
        each is moe.ALL_EXPERTS_FUNCTIONS for each in inspect.getclosurevars(forward).nonlocals.values()
    )


def _is_llama4(module: nn.Module, parent: Any) -> bool:
    """Its routing lies in the parent's forward, so qops replaces that, and must know it exactly."""
    modeling = sys.modules.get(_LLAMA4)
    if modeling is None or type(module) is not modeling.Llama4TextExperts:
        return False
    return getattr(type(parent), "stock", type(parent)) is modeling.Llama4TextMoe
