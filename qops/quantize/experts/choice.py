"""Which stacked experts are quantized, and why the others are not. No weight's values are read."""

from __future__ import annotations

import itertools
from collections import Counter

import torch
from torch import nn

from qops.quantize.configs import Config, QqqConfig
from qops.quantize.experts import Experts, find_experts
from qops.quantize.patterns import FILTERED, Configs, Filter, Unforeseen, check_configs, config_for
from qops.quantize.roles import is_linear, spared
from qops.quantize.targets import Stack, WeightOnly
from qops.scheme import FLOAT_DTYPES


def choose_experts(
    model: nn.Module, config: Configs, filter_fn: Filter | None = None
) -> tuple[list[Stack], dict[str, str]]:
    """The parameters of stacked experts to quantize, in pairs, and the reason for each other by its name."""
    found = find_experts(model)
    names = [name for name, module in model.named_modules(remove_duplicate=False) if is_linear(module)]
    own = {name: [f"{name}.{each}" for each in model.get_submodule(name)._parameters] for name in found}
    check_configs(config, [*names, *found, *itertools.chain(*own.values())])
    if not found:
        return [], {}
    roles = spared(model) if filter_fn is None else {}
    holders = Counter(id(w) for module in model.modules() for w in module._parameters.values())

    def verdict(experts: Experts, attribute: str) -> Config | str:
        name, w = experts.name, getattr(experts.module, attribute)
        if filter_fn is not None and (why := _filtered(filter_fn, experts)):
            return why
        chosen = config_for(config, [name, f"{name}.{attribute}"], roles.get(experts.module))
        if isinstance(chosen, str):
            return chosen
        if hasattr(experts.parent, "parameter_name"):  # PEFT's wrapper
            return "an adapter is added to it"
        if type(w) is not nn.Parameter or w.dtype not in FLOAT_DTYPES:
            return Unforeseen(f"it is a {type(w).__name__} of {w.dtype}")
        if holders[id(w)] > 1:
            return Unforeseen("another module shares it")
        if isinstance(chosen, QqqConfig):
            return Unforeseen(
                'experts take no 8-bit activations, and QQQ has no other form; the pattern "experts" can '
                "give them a weight-only config"
            )
        return WeightOnly(chosen) if _takes_activations(chosen) else chosen

    stacks: list[Stack] = []
    reasons: dict[str, str] = {}
    for name, experts in found.items():
        if isinstance(experts, str):
            asked = isinstance(why := config_for(config, [name], None), Config)
            reasons |= dict.fromkeys(own[name], Unforeseen(experts) if asked else str(why))
            continue
        reasons |= dict.fromkeys(own[name], "a bias")
        verdicts = {attribute: verdict(experts, attribute) for attribute in experts.form.names}
        refused = next((attribute for attribute, each in verdicts.items() if isinstance(each, str)), None)
        for attribute, each in verdicts.items():
            label = f"{name}.{attribute}"
            if isinstance(each, str):
                reasons[label] = each
            elif refused:
                reasons[label] = Unforeseen(f"{refused} stays in float, and experts need both quantized")
            else:
                del reasons[label]
                modules = {label.lstrip("."): experts.module}
                stacks.append(Stack(modules, each, experts.form.transposed, experts, attribute=attribute))
    return stacks, reasons


def _takes_activations(config: Config) -> bool:
    """Whether it rounds them. Only a weight that it has made says so."""
    zero = torch.zeros(1, 1, dtype=torch.float32, device="cpu")
    return config.with_input_peak(0).quantize(zero).scheme.activations is not None


def _filtered(filter_fn: Filter, experts: Experts) -> str | None:
    try:
        return None if filter_fn(experts.module, experts.name) else FILTERED
    except Exception as error:  # release 0.1.0 showed a filter linear layers alone
        return Unforeseen(f"filter_fn raised {type(error).__name__} for {type(experts.module).__name__}")
