"""Which weights of a model are quantized, and why the others are not. No weight's values are read."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor, nn

from qops.quantize.configs import Config, marlin_int4
from qops.quantize.experts.choice import choose_experts
from qops.quantize.patterns import FILTERED, Configs, Filter, Unforeseen, config_for, is_named, matches
from qops.quantize.roles import ROUTER, is_conv1d, is_linear, spared
from qops.quantize.targets import Layer, Stack
from qops.tensor import MarlinQTensor, UnsupportedError

__all__ = [
    "Configs", "Filter", "Layer", "Stack", "Unforeseen", "choose", "choose_experts", "choose_layers",
    "is_conv1d", "is_linear", "matches",
]  # fmt: skip


def _is_lookup(module: nn.Module) -> bool:
    """Whether this is an embedding that never writes to its weight."""
    return isinstance(module, nn.Embedding) and module.max_norm is None


def choose_layers(
    model: nn.Module, config: Configs, filter_fn: Filter | None = None
) -> tuple[list[Layer], dict[str, str]]:
    """`choose`, for a caller that takes the experts apart."""
    layers, _, reasons = choose(model, config, filter_fn)
    return layers, reasons


def choose(
    model: nn.Module, config: Configs, filter_fn: Filter | None = None
) -> tuple[list[Layer], list[Stack], dict[str, str]]:
    """The weights and the experts to quantize, and the reason for each float matrix that is not among them.

    Reasons go by the module's name, or the parameter's where that is not `weight`. The model may be on the
    meta device.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    stacks, of_experts = choose_experts(model, config, filter_fn)
    # A module that goes by several names has been decided under the first.
    decided = {id(stack.weight) for stack in stacks}
    roles = spared(model)

    def verdict(name: str, module: nn.Module, attribute: str, w: Tensor) -> Config | str:
        role = roles.get(module)
        if attribute != "weight" or not is_linear(module):
            if role and role.what == ROUTER:
                return ROUTER
            return of_experts.get(f"{name}.{attribute}") or _describe(module, attribute, w)
        if filter_fn is not None and not filter_fn(module, name):
            return FILTERED
        chosen = config_for(config, [name], role if filter_fn is None else None)
        return chosen if isinstance(chosen, str) else _obstacle(module, w) or chosen

    # A tied weight has several holders, and one module may go by several names.
    holders: dict[int, dict[str, tuple[nn.Module, Config | str]]] = {}
    for name, module in modules.items():
        for attribute, w in module.named_parameters(recurse=False, remove_duplicate=False):
            is_matrix = attribute == "weight" if nn.parameter.is_lazy(w) else w.ndim >= 2
            if is_matrix and not isinstance(w, MarlinQTensor) and id(w) not in decided:
                label = name if attribute == "weight" else f"{name}.{attribute}".lstrip(".")
                holders.setdefault(id(w), {})[label] = module, verdict(name, module, attribute, w)

    layers: list[Layer] = []
    reasons: dict[str, str] = {}
    for tied in holders.values():
        # An embedding follows its head, if a pattern names that. A filter's yes may be a blanket one.
        if named := [
            use for name, (_, use) in tied.items() if isinstance(use, Config) and is_named(config, name)
        ]:
            tied |= {name: (module, named[0]) for name, (module, _) in tied.items() if _is_lookup(module)}
        uses = {name: (outcome, is_conv1d(module)) for name, (module, outcome) in tied.items()}
        outcome, transposed = next(iter(uses.values()))
        if isinstance(outcome, Config) and len(set(uses.values())) == 1:
            layers.append(Layer({name: module for name, (module, _) in tied.items()}, outcome, transposed))
            continue
        for name, use in uses.items():
            if isinstance(use[0], str):
                reasons[name] = use[0]
            else:
                other = next(other for other in uses if uses[other] != use)
                reasons[name] = Unforeseen(f"tied to {other}, which is not to be quantized in the same way")
                if _is_lookup(tied[other][0]) and not named:
                    reasons[name] = Unforeseen(
                        f"tied to {other}; a pattern that names this layer quantizes both"
                    )
    return layers, stacks, reasons


def _obstacle(module: nn.Module, w: Tensor) -> str | None:
    if nn.parameter.is_lazy(w) or w.numel() == 0:
        return "it has no weights"
    if w.ndim != 2:
        return f"its weight has {w.ndim} dimensions"
    if type(w) is not nn.Parameter:
        return f"its weight is a {type(w).__name__}"
    if _needs_dense_weight(module):
        return f"{type(module).__name__}.forward does more with the weight than multiply by it"
    return None


def _needs_dense_weight(module: nn.Module) -> bool:
    """Tries a subclass's own `forward` on a copy whose tensors are on the meta device."""
    has_own_forward = isinstance(module, nn.Linear) and type(module).forward is not nn.Linear.forward
    if not has_own_forward or any(module.children()):  # the copy would share its children
        return False
    trial: Any = copy.copy(module)
    trial._parameters = {name: p if p is None else p.to("meta") for name, p in module._parameters.items()}
    trial._buffers = {name: b if b is None else b.to("meta") for name, b in module._buffers.items()}
    try:
        x = trial.weight.new_empty(2, trial.weight.shape[1])
        w = MarlinQTensor.from_float(trial.weight, marlin_int4(search=False))
        trial._parameters["weight"] = nn.Parameter(w, requires_grad=False)
        type(module).forward(trial, x)
    except Exception as error:  # any other failure is the trial's own, such as an argument that it lacks
        return isinstance(error, UnsupportedError)
    return False


def _describe(module: nn.Module, attribute: str, w: Tensor) -> str:
    if isinstance(module, nn.Embedding):
        return "an embedding"
    if is_linear(module) or isinstance(module, nn.utils.parametrize.ParametrizationList):
        return "the layer computes its weight from it"
    if not nn.parameter.is_lazy(w) and w.ndim == 3 and not isinstance(module, nn.modules.conv._ConvNd):
        return Unforeseen(f"a 3-D weight of {type(module).__name__}, which has no form that qops runs")
    return f"{type(module).__name__} is not a linear layer"
