"""What other programs make of the files that qops writes.

The rules are those of transformers 5.27, compressed-tensors 0.21, GPTQModel 7.7, vLLM 0.35 and SGLang 1.0.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qops.formats.compressed_tensors import Encoding
from qops.quantize.siblings import fused_layers
from qops.scheme import PER_CHANNEL

# Settings at which transformers raises an error, and which other readers pass over. It quotes a dataset
# that it does not know. For a method that it does not know, only the contradiction is seen at all.
STOPS_GPTQ = {"dataset": "mixed schemes, which transformers cannot read: open them with qops or GPTQModel"}
STOPS_QQQ = {"load_in_4bit": True, "load_in_8bit": True}
_ALL = "transformers, vLLM and SGLang refuse"
_MARLIN_GROUPS = (PER_CHANNEL, 32, 64, 128)


def _that_hold(rules: Mapping[str, Any]) -> list[str]:
    return [objection for objection, holds in rules.items() if holds]


def gptq_objections(settings: Mapping[str, Any], format: str) -> list[str]:
    size, symmetric = settings["group_size"], settings["sym"]
    return _that_hold({
        "GPTQModel refuses zero points in GPTQ v1, and takes format='gptq_v2'":
            not symmetric and format == "gptq",
        "vLLM and SGLang refuse GPTQ with zero points, and take compressed-tensors": not symmetric,
        "vLLM refuses act-order": settings["desc_act"],
        f"vLLM and SGLang have no Marlin kernel for groups of {size}": size not in _MARLIN_GROUPS,
    })  # fmt: skip


def qqq_objections(size: int, k: int) -> list[str]:
    return _that_hold({
        f"{_ALL} QQQ's format": True,
        "GPTQModel refuses QQQ's groups, unless they are of 128 and divide K":
            size != PER_CHANNEL and (size != 128 or k % size),
    })  # fmt: skip


def compressed_objections(encoding: Encoding, k: int) -> list[str]:
    name, size, blocks = encoding.weight_type, encoding.group_size, encoding.channels > 1
    if encoding.extended:
        return [f"{_ALL} what is marked qops_extension: the format has no words for it"]
    return _that_hold({
        f"{_ALL} act-order in compressed-tensors, and GPTQModel takes format='gptq_v2'": encoding.act_order,
        f"{_ALL} a last group that is short": size != PER_CHANNEL and k % size and not blocks,
        "vLLM and SGLang refuse FP8 in groups, and take one scale a channel":
            name == "fp8" and size != PER_CHANNEL and not (blocks or encoding.byte_scales),
        "SGLang refuses weight-only FP8 in blocks and MXFP8": blocks or encoding.byte_scales,
        f"vLLM and SGLang have no Marlin kernel for groups of {size}":
            name.startswith("int") and size not in _MARLIN_GROUPS,
        "SGLang refuses W4A8": encoding.activations,
        "vLLM refuses FP8 activations, unless the groups are of 128":
            encoding.activations == "fp8" and size != 128,
    })  # fmt: skip


def fusing_objections(schemes: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """`schemes` has None for a float layer."""
    objections: dict[str, str] = {}
    for parts in fused_layers(schemes).values():
        keys = [key for part in parts if (key := f"{part}.weight_global_scale") in tensors]
        if len({schemes[part] for part in parts}) > 1:
            objection = "vLLM and SGLang refuse layers that they fuse, unless those are quantized alike"
        elif len({tensors[key].item() for key in keys}) > 1:
            objection = "vLLM and SGLang misread layers that they fuse, as their NVFP4 global scales differ"
        else:
            continue
        objections.setdefault(objection, ", ".join(parts))
    return objections


def initializing_objections(model: Any, packed: Collection[str]) -> dict[str, str]:
    """compressed-tensors takes `weight` from the layers in `packed`, which some architectures then read."""
    if not packed:
        return {}
    names: dict[Any, str] = {}
    try:
        with torch.device("meta"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trial = type(model)(copy.deepcopy(model.config))
        for module in trial.modules():
            vars(module).pop("_is_hf_initialized", None)
        for name in packed:
            layer = trial.get_submodule(name)
            if layer not in names:
                del layer.weight
                layer._is_hf_initialized, names[layer] = True, name
        trial.initialize_weights()
    except Exception as error:  # any other failure is the trial's own, such as a class with more arguments
        if isinstance(lacking := getattr(error, "obj", None), nn.Module) and lacking in names:
            objection = "transformers fails on packed layers whose weight the architecture initializes"
            return {objection: names[lacking]}
    return {}
