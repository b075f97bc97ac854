"""transformers' Llama with random weights. It starts as one block, which is converted and then copied."""

from __future__ import annotations

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from qops.bench.shapes import Architecture

CONTEXT = 512  # the length of a decode step's static cache


def one_block(sizes: Architecture, device: torch.device, dtype: torch.dtype) -> Any:
    settings: dict[str, Any] = sizes._replace(num_hidden_layers=1)._asdict()
    with device:
        return AutoModelForCausalLM.from_config(LlamaConfig(**settings), dtype=dtype).eval()


def repeat_block(model: Any, blocks: int, share_weights: bool = False) -> None:
    """Each copy has memory of its own, as in a real model, unless it is to `share_weights`."""
    layers = model.model.layers
    for index in range(1, blocks):
        kept = [model.config, *(layers[0].parameters() if share_weights else ())]
        layers.append(copy.deepcopy(layers[0], {id(each): each for each in kept}))
        layers[index].self_attn.layer_idx = index
    model.config.num_hidden_layers = blocks
