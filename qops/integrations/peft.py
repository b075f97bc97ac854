"""Keeps PEFT's adapters off quantized experts, unless a config asks for them there.

PEFT adapts stacked experts by adding to their whole weight in each pass, which needs a float one. A model
without quantized experts takes the same path as before.
"""

from __future__ import annotations

import copy
import functools
import importlib.util
import sys
import warnings
from typing import Any

from torch import nn

from qops.quantize.experts import attached
from qops.quantize.roles import ROUTER, spared

_tuners: Any = sys.modules["peft.tuners.tuners_utils"]  # its package may be only half imported
_inject_adapter = _tuners.BaseTuner.inject_adapter
_inject_parameters: Any = getattr(_tuners.BaseTuner, "_inject_parameters", None)  # early releases adapt none
_CONVERSION = "peft.utils.transformers_weight_conversion"  # from PEFT 0.19


def _taken_for_experts(config: Any, model: nn.Module) -> set[str]:
    """The targets that PEFT would move to the experts. Before 0.22, it goes by their last name alone."""
    if importlib.util.find_spec(_CONVERSION) is None:
        return set()
    trial = copy.deepcopy(config)
    importlib.import_module(_CONVERSION).convert_peft_config_for_transformers(trial, model, None)
    return set(config.target_modules) - set(trial.target_modules)


@functools.wraps(_inject_adapter)
def inject_adapter(self: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """To PEFT, "all-linear" also means the experts and the router, which were linear layers once."""
    config = self.peft_config[adapter_name]
    targets = getattr(config, "target_modules", None)
    if isinstance(targets, str) and targets.lower() == "all-linear" and attached(model):
        warnings.warn(
            '"all-linear" adapts the linear layers, and not the quantized experts or their routers. To train '
            "the experts too, in float, name their parameters in target_parameters",
            stacklevel=2,
        )
        routers = {module for module, role in spared(model).items() if role.what == ROUTER}
        names = _tuners._maybe_include_all_linear_layers(config, model).target_modules
        # With their parents, since PEFT would take a bare "down_proj" for the experts' too.
        config.target_modules = {
            ".".join(name.split(".")[-2:]) for name in names if model.get_submodule(name) not in routers
        }
        if mistaken := _taken_for_experts(config, model):
            config.target_modules -= mistaken
            warnings.warn(
                f'"all-linear" also leaves out {", ".join(sorted(mistaken))}, which this release of PEFT '
                "takes for the experts. PEFT 0.22 tells them apart",
                stacklevel=2,
            )
    return _inject_adapter(self, model, adapter_name, *args, **kwargs)


@functools.wraps(_inject_parameters)
def inject_parameters(self: Any, peft_config: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    targets = tuple(f".{target}" for target in peft_config.target_parameters)
    for name, module in attached(model).items():
        path = f".{name}".replace(".base_layer", "")
        if any(f"{path}.{attribute}".endswith(targets) for attribute in module._qops_form.names):
            from qops.quantize.experts.routed import give_up

            give_up(module, "an adapter is added to them, which no AdapterPool can serve")
    return _inject_parameters(self, peft_config, model, *args, **kwargs)


if _inject_parameters is not None:
    _tuners.BaseTuner.inject_adapter, _tuners.BaseTuner._inject_parameters = inject_adapter, inject_parameters
