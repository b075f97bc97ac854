"""Makes the configs of qops configs of torchao too, so that its `quantize_` takes them."""

from __future__ import annotations

import warnings
from typing import Any

from torch import nn
from torchao.core.config import AOBaseConfig
from torchao.quantization.transform_module import register_quantize_module_handler

from qops.quantize.configs import Config
from qops.quantize.model import quantize_model
from qops.tensor import MarlinQTensor


def _quantize(module: nn.Module, config: Config, *, parameter_name: str = "weight") -> nn.Module:
    """torchao has chosen the layer. It has no report, so what stays in float is a warning."""
    reason = "qops quantizes only the weights of linear layers"
    if parameter_name == "weight":
        reason = quantize_model(module, config, lambda m, _: m is module).skipped.get("", reason)
    if not isinstance(getattr(module, parameter_name, None), MarlinQTensor):
        warnings.warn(f"{type(module).__name__}.{parameter_name} stays in float: {reason}", stacklevel=2)
    return module


def _register(kind: Any) -> None:
    """torchao looks a handler up by the exact type."""
    register_quantize_module_handler(kind)(_quantize)
    for subclass in kind.__subclasses__():
        _register(subclass)


AOBaseConfig.register(Config)
_register(Config)
