"""Layers that take one input, and that serving engines fuse into one matrix."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import replace

from torch import Tensor

from qops.quantize.configs import Nvfp4Config
from qops.quantize.layers import Layer

_FUSED = (  # vLLM's and SGLang's name for the whole, and the names of its parts
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("qkv_proj", ("query", "key", "value")),
    ("wqkv", ("wq", "wk", "wv")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("gate_up_proj", ("w1", "w3")),
    ("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    ("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    ("in_proj_ba", ("in_proj_b", "in_proj_a")),
)
_WHOLE = {part: whole for whole, parts in _FUSED for part in parts}


def fused_layers(names: Collection[str]) -> dict[str, list[str]]:
    """The name of each layer that the engines make of several among `names`, and those."""
    fused: dict[str, list[str]] = {}
    for name in names:
        parent, dot, leaf = name.rpartition(".")
        if leaf in _WHOLE:
            fused.setdefault(parent + dot + _WHOLE[leaf], []).append(name)
    return {whole: parts for whole, parts in fused.items() if len(parts) > 1}


def share_global_scales(layers: list[Layer], read: Callable[[Layer], Tensor]) -> list[Layer]:
    """`layers`, with NVFP4 siblings under one global scale: the engines keep only one for a fused matrix."""
    nvfp4 = {layer.name: layer for layer in layers if isinstance(layer.config, Nvfp4Config)}
    peaks: dict[str, float] = {}
    for parts in fused_layers(nvfp4).values():
        weights = (read(nvfp4[part]).detach() for part in parts)
        ends = (abs(end.item()) for w in weights if w.numel() and not w.is_meta for end in w.aminmax())
        # A weight that is not finite is refused under its own name.
        peaks |= dict.fromkeys(parts, max(filter(math.isfinite, ends), default=0.0))
    return [
        replace(layer, config=replace(layer.config, least_peak=peaks[layer.name]))
        if layer.name in peaks and isinstance(layer.config, Nvfp4Config)
        else layer
        for layer in layers
    ]
