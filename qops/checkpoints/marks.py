"""What qops leaves on the pretrained models within a module. It never imports their library first."""

from __future__ import annotations

import importlib
import itertools
import sys
from typing import Any

import torch
from torch import nn

from qops.checkpoints.stand_in import StandIn
from qops.integrations import allow_disk_offload
from qops.integrations.ddp import exempt_quantized_weights
from qops.quantize.experts import attach_experts
from qops.quantize.model import dequantize_model
from qops.quantize.roles import DIFFUSERS, TRANSFORMERS, is_instance
from qops.tensor import MarlinQTensor


class _Method(str):
    """diffusers takes the name of a method for a member of its enum."""

    value = property(str)


METHOD = _Method("qops")
# Our quantizer for each library's models. They go by name, since they import this module.
_QUANTIZERS = {TRANSFORMERS: "qops.checkpoints.quantizer", DIFFUSERS: "qops.checkpoints.diffusers"}


def register() -> str:
    """Neither library discovers plugins. Importing our quantizer for one registers it there."""
    for (library, _), quantizer in _QUANTIZERS.items():
        if library in sys.modules or library == TRANSFORMERS[0]:
            importlib.import_module(quantizer)
    return METHOD


def adopt(model: nn.Module) -> None:
    """Lets other libraries save, train and offload a model that has been quantized."""
    attach_experts(model)
    exempt_quantized_weights(model)
    allow_disk_offload()
    for module, (base, quantizer) in itertools.product(model.modules(), _QUANTIZERS.items()):
        if is_instance(module, *base) and any(isinstance(w, MarlinQTensor) for w in module.parameters()):
            importlib.import_module(quantizer).equip(module)


def dequantize(model: Any, dtype: torch.dtype | None) -> None:
    """Leaves a float model, which its library saves and trains as any other."""
    dequantize_model(model, dtype)
    for module in _pretrained_within(model):
        unequip(module)
        for name in "quantization_config", "_is_quantized":
            vars(module.config).pop(name, None)


def unequip(model: nn.Module) -> None:
    stand_ins = [name for name, value in vars(model).items() if isinstance(value, StandIn)]
    for name in *stand_ins, "hf_quantizer", "quantization_method", "is_quantized":
        vars(model).pop(name, None)


def mark_smoothed(model: nn.Module) -> None:
    """No tensor shows that a model was smoothed, so its config says it, and so do its checkpoints."""
    for module in _pretrained_within(model):
        module.config.qops_smoothed = True


def is_smoothed(model: nn.Module) -> bool:
    return any(getattr(module.config, "qops_smoothed", False) for module in _pretrained_within(model))


def _pretrained_within(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_instance(module, *TRANSFORMERS)]
