"""What other programs make of the files that qops writes.

The rules are those of transformers 5.27, compressed-tensors 0.21, GPTQModel 7.7, vLLM 0.35 and SGLang 1.0.
"""

from __future__ import annotations

import copy
import enum
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qops.formats.compressed_tensors import Encoding
from qops.quantize.siblings import fused_layers
from qops.scheme import PER_CHANNEL, TOKEN_GROUP

# Settings at which transformers raises an error, and which other readers pass over. It quotes a dataset
# that it does not know, and a ratio that is no number. For a method that it does not know, only the
# contradiction is seen at all.
STOPS_GPTQ = {"dataset": "mixed schemes, which transformers cannot read: open them with qops or GPTQModel"}
STOPS_GPTQ_EXPERTS = {"dataset": "experts, which transformers cannot read: open them with qops or GPTQModel"}
STOPS_COMPRESSED = {"global_compression_ratio": "transformers misreads these experts: use qops"}
STOPS_QQQ = {"load_in_4bit": True, "load_in_8bit": True}
FLOAT_STACKS = "vLLM and SGLang refuse this architecture's float experts in compressed-tensors"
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
    if encoding.is_w8a8:
        return _w8a8_objections(encoding, k)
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


def _w8a8_objections(encoding: Encoding, k: int) -> list[str]:
    in_blocks = encoding.channels > 1
    return _that_hold({
        "vLLM and SGLang refuse W8A8 in groups, and int8 in blocks":
            encoding.group_size != PER_CHANNEL and (encoding.weight_type == "int8" or not in_blocks),
        "vLLM and SGLang scale activations per group for blocks, and else per token or statically":
            encoding.scaling not in (("group",) if in_blocks else ("token", "static")),
        f"{_ALL} activations whose last group is short": encoding.scaling == "group" and k % TOKEN_GROUP,
    })  # fmt: skip


class Route(enum.Enum):
    """What transformers does with an architecture's experts, where a file has their matrices one by one."""

    STACKS = enum.auto()
    KEEPS_APART = enum.auto()
    NONE = enum.auto()


def stacking_objections(schemes: Collection[Any], route: Route) -> tuple[list[str], bool]:
    """transformers', to the schemes of all experts' matrices, and whether it must be made to refuse."""
    encodings = [scheme for scheme in schemes if isinstance(scheme, Encoding)]
    if route is Route.NONE or not encodings:
        what = "this architecture's experts in compressed-tensors" if encodings else "experts in this format"
        return [f"transformers refuses {what}"], True
    if route is Route.KEEPS_APART:
        return [], False
    misread = _that_hold({
        "transformers refuses experts whose schemes differ": len(schemes) > 1,
        "transformers refuses NVFP4 experts": any(each.weight_type == "nvfp4" for each in encodings),
        "transformers refuses experts in MXFP8": any(each.byte_scales for each in encodings),
    })  # fmt: skip
    return misread + _that_hold({
        "transformers refuses experts with zero points, and takes symmetric=True":
            not all(each.symmetric for each in encodings),
        "transformers refuses experts with FP8 in blocks or groups":
            any(each.weight_type == "fp8" and each.group_size != PER_CHANNEL for each in encodings),
    }), bool(misread)  # fmt: skip


def experts_objections(schemes: Collection[Any], is_gpt_oss: bool) -> list[str]:
    """The engines', to the schemes of one layer's matrices."""
    encodings = (scheme for scheme in schemes if isinstance(scheme, Encoding))
    return _that_hold({
        "vLLM and SGLang refuse a layer's experts, unless all three projections are quantized alike":
            len(schemes) > 1,
        "vLLM and SGLang refuse weight-only FP8 in experts":
            any(each.weight_type == "fp8" and not each.byte_scales for each in encodings),
        "vLLM and SGLang refuse gpt-oss, unless its experts are MXFP4 and all else is float": is_gpt_oss,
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
