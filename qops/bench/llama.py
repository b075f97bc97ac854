"""transformers' Llama or its kin, with random weights. One block is converted, and then copied."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from qops.bench.shapes import Architecture
from qops.tensor.core import MarlinQTensor, assemble, parts_of

PROMPT, ANSWER = 384, 64  # the tokens of a timed `generate`
CONTEXT = 512  # the length of a decode step's static cache
_ROUTER_SPREAD = 4  # of its logits


def one_block(sizes: Architecture, device: torch.device, dtype: torch.dtype) -> Any:
    settings = {name: size for name, size in sizes._replace(num_hidden_layers=1)._asdict().items() if size}
    if sizes.num_experts:
        settings |= {"moe_intermediate_size": sizes.intermediate_size, "norm_topk_prob": True}
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=dtype).eval()
    if sizes.num_experts:
        # Rounding may change a token's last expert. That one must count for little, or no check could pass.
        nn.init.normal_(model.model.layers[0].mlp.gate.weight, std=_ROUTER_SPREAD / sizes.hidden_size**0.5)
    return model


def repeat_block(model: Any, blocks: int, share_memory: bool = False) -> None:
    """Each copy has memory of its own, as in a real model, unless it is to `share_memory`."""
    layers, config = model.model.layers, model.config
    for index in range(1, blocks):
        shared = {id(w): nn.Parameter(_alias(w), False) for w in layers[0].parameters() if share_memory}
        layers.append(copy.deepcopy(layers[0], {id(config): config, **shared}))
        layers[index].self_attn.layer_idx = index
    config.num_hidden_layers = blocks
    if getattr(config, "layer_types", None):
        config.layer_types *= blocks


def _alias(w: Tensor) -> Tensor:
    """No tensor is the same object, or a compiler would take the blocks for tied."""
    if not isinstance(w, MarlinQTensor):
        return w.detach()
    return assemble({name: t.detach() for name, t in parts_of(w).items()}, w.scheme, w.transposed)


def unshare_memory(model: Any) -> None:
    for w in model.model.layers[1:].parameters():
        w.data = w.detach().clone()
