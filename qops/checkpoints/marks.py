"""What qops leaves on the transformers models within a module. It never imports transformers first."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from qops.checkpoints.stand_in import ResizeTokenEmbeddings, has_quantized_head
from qops.integrations import allow_disk_offload
from qops.integrations.ddp import exempt_quantized_weights
from qops.tensor import MarlinQTensor


def adopt(model: nn.Module) -> None:
    """Lets other libraries save, train and offload a model that has been quantized."""
    exempt_quantized_weights(model)
    allow_disk_offload()
    for module in _pretrained_within(model):
        from qops.checkpoints.saving import SavePretrained

        if any(isinstance(w, MarlinQTensor) for w in module.parameters()):
            module.save_pretrained = SavePretrained(module)
            if has_quantized_head(module):
                module.resize_token_embeddings = ResizeTokenEmbeddings(module)


def mark_smoothed(model: nn.Module) -> None:
    """No tensor shows that a model was smoothed, so its config says it, and so do its checkpoints."""
    for module in _pretrained_within(model):
        module.config.qops_smoothed = True


def is_smoothed(model: nn.Module) -> bool:
    return any(getattr(module.config, "qops_smoothed", False) for module in _pretrained_within(model))


def _pretrained_within(model: nn.Module) -> list[Any]:
    modeling = sys.modules.get("transformers.modeling_utils")
    return [module for module in model.modules() if modeling and isinstance(module, modeling.PreTrainedModel)]
