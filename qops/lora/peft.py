"""Reads an adapter as PEFT saves it. Nothing here knows of a model."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qops.formats.pickles import load_tensors
from qops.formats.rules import Rules
from qops.limits import MAX_RANK

_CONFIG, _SAFETENSORS, _PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_PREFIX = "base_model.model."
_ROLES = {
    ".lora_A.weight": "a",
    ".lora_B.weight": "b",
    ".lora_embedding_A": "a",
    ".lora_embedding_B": "b",
    ".lora_magnitude_vector": "magnitude",
    ".lora_magnitude_vector.weight": "magnitude",
    ".base_layer.weight": "weight",
    ".base_layer.bias": "bias",
}

# PEFT turns on each of its variants with a `use_*` or a `*_config`, so the ones to come are refused too.
_UNSUPPORTED = re.compile(
    r"(?!use_(dora|rslora)$)use_.*|(?!(eva|loftq|corda|runtime)_config$).*_config|modules_to_save|lora_bias"
    r"|layer_replication|trainable_token_indices|target_parameters|alora_invocation_tokens"
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


@dataclass(frozen=True)
class Update:
    """What an adapter does to one layer: it adds `scale * b @ a` to the [N, K] weight."""

    a: Tensor  # [rank, K]
    b: Tensor  # [N, rank]
    scale: float
    magnitude: Tensor | None  # [N]; DoRA's norm for each row of the sum


@dataclass(frozen=True)
class Adapter:
    updates: dict[str, Update]  # by the layer's name
    base: dict[str, Tensor]  # the copies of the model's own parameters that PEFT saves for some layers
    fan_in_fan_out: bool


def read_adapter(path_or_id: str, subfolder: str = "", revision: str | None = None) -> Adapter:
    folder = _folder(path_or_id, subfolder, revision)
    config = _read_config(folder / _CONFIG)
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    base = {}
    for key, t in _read_tensors(folder).items():
        suffix = next((suffix for suffix in _ROLES if key.endswith(suffix)), None)
        if suffix is None:
            raise ValueError(f"its tensor {key!r} is no part of a LoRA layer")
        if not t.is_floating_point():
            raise ValueError(f"its tensor {key!r} has dtype {t.dtype}, expected floats")
        name, role = key.removeprefix(_PREFIX).removesuffix(suffix), _ROLES[suffix]
        if role in ("weight", "bias"):
            base[f"{name}.{role}"] = t
        else:
            layers[name][role] = t
    if not layers:
        raise ValueError(f"{folder} holds no LoRA factors")
    ranks, alphas = _by_layer(config, "rank_pattern", "r"), _by_layer(config, "alpha_pattern", "lora_alpha")
    updates = {name: _update(name, tensors, config, ranks, alphas) for name, tensors in layers.items()}
    return Adapter(updates, base, bool(config.get("fan_in_fan_out")))


def _folder(path_or_id: str, subfolder: str, revision: str | None) -> Path:
    root = Path(path_or_id).expanduser()
    if not root.is_dir():
        from huggingface_hub import snapshot_download

        names = [Path(subfolder, name).as_posix() for name in (_CONFIG, _SAFETENSORS, _PICKLE)]
        try:
            root = Path(snapshot_download(path_or_id, revision=revision, allow_patterns=names))
        except (OSError, ValueError) as error:
            raise ValueError(f"it is not a folder, and the hub did not serve it: {error}") from None
    return root / subfolder


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds a {type(config).__name__}, expected an object")
    for key, value in config.items():
        if (
            (key == "peft_type" and value != "LORA")
            or (key == "bias" and value not in ("none", None))
            or (key == "init_lora_weights" and str(value).lower().startswith(_CHANGES_THE_BASE))
            or (value and _UNSUPPORTED.fullmatch(key))
        ):
            raise ValueError(f"it sets {key} to {value!r}, which is not supported")
    return config


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    path = next((folder / name for name in (_SAFETENSORS, _PICKLE) if (folder / name).is_file()), None)
    if path is None:
        raise ValueError(f"{folder} has neither {_SAFETENSORS} nor {_PICKLE}")
    try:
        return load_file(path) if path.name == _SAFETENSORS else load_tensors(path)
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path} is truncated or corrupt: {error}") from None


def _update(
    name: str, tensors: dict[str, Tensor], config: dict[str, Any], ranks: Callable, alphas: Callable
) -> Update:
    a, b, magnitude = map(tensors.get, ("a", "b", "magnitude"))
    if a is None or b is None:
        raise ValueError(f"{name} has no {'lora_A' if a is None else 'lora_B'}")
    if a.ndim != 2 or b.ndim != 2 or not 0 < len(a) == b.shape[1]:
        raise ValueError(
            f"{name} has factors {list(a.shape)} and {list(b.shape)}, expected [r, K] and [N, r]"
        )
    if (dora := bool(config.get("use_dora"))) == (magnitude is None):
        raise ValueError(f"use_dora is {dora}, but {name} has {'no' if dora else 'a'} lora_magnitude_vector")
    if magnitude is not None and magnitude.shape != b.shape[:1]:
        raise ValueError(f"{name} has magnitudes of shape {list(magnitude.shape)}, expected [{len(b)}]")
    rank, claimed, alpha = len(a), ranks(name), alphas(name)
    if claimed not in (None, rank):
        raise ValueError(f"its config gives {name} the rank {claimed!r}, but the factors have rank {rank}")
    if rank > MAX_RANK:
        raise ValueError(f"its rank for {name} is {rank}, and no pool's max_rank can pass {MAX_RANK}")
    if not isinstance(alpha, int | float) or not abs(alpha) <= torch.finfo(torch.float32).max:
        raise ValueError(f"lora_alpha is {alpha!r} for {name}, expected a number")
    return Update(a, b, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank), magnitude)


def _by_layer(config: dict[str, Any], option: str, default: str) -> Callable[[str], Any]:
    """The first key of `config[option]` that matches a name, or a tail of it after a dot, decides."""
    patterns = config.get(option) or {}
    try:
        rules = Rules(
            (key if re.fullmatch(r"[\w.]+", key) else re.compile(rf"(.*\.)?({key})$"), value)
            for key, value in patterns.items()
        )
    except (AttributeError, re.error):
        raise ValueError(f"{option} is {patterns!r}, expected regular expressions as keys") from None

    def value(name: str) -> Any:
        tails = (name[i + 1 :] for i, letter in enumerate(name) if letter == ".")
        return rules.get([name], config.get(default), tails)

    return value
