"""Reads an adapter as PEFT saves it."""

from __future__ import annotations

import functools
import math
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qops.formats.pickles import load_tensors
from qops.limits import MAX_RANK
from qops.lora import settings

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
    ".bias": "bias",  # of a layer that is not adapted
}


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
    trains_biases: bool  # whether those among `base` were trained
    left_out: list[str]  # what the file holds, and its config does not select


def read_adapter(
    path_or_id: str, subfolder: str = "", revision: str | None = None, model: nn.Module | None = None
) -> Adapter:
    """The adapter as PEFT would apply it to `model`. With none, it is every layer, named as in the file."""
    folder = _folder(path_or_id, subfolder, revision)
    config = settings.read_config(folder / _CONFIG)
    trains_biases = config["bias"] not in ("none", None)
    rename, selects = (
        (renaming(model), settings.selection(config, model)) if model is not None else (str, None)
    )
    modules = [name for name, _ in model.named_modules(remove_duplicate=False)] if model is not None else []
    if whole := next((name for name in modules if settings.saved_whole(config, name)), None):
        raise ValueError(
            f"it sets modules_to_save, which is not supported, and that names the model's {whole}"
        )

    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    base, left_out = {}, set()
    for key, t in _read_tensors(folder).items():
        if settings.saved_whole(config, key):
            left_out.add(key.removeprefix(_PREFIX).rpartition(".")[0])
            continue
        suffix = next((suffix for suffix in _ROLES if key.endswith(suffix)), None)
        if suffix is None or (suffix == ".bias" and not trains_biases):
            raise ValueError(f"its tensor {key!r} is no part of a LoRA layer")
        if not t.is_floating_point():
            raise ValueError(f"its tensor {key!r} has dtype {t.dtype}, expected floats")
        name, role = rename(key.removeprefix(_PREFIX).removesuffix(suffix)), _ROLES[suffix]
        if suffix != ".bias" and selects and not selects(name):
            left_out.add(name)
        elif role in ("weight", "bias"):
            base[f"{name}.{role}"] = t
        elif layers[name].setdefault(role, t) is not t:
            raise ValueError(f"its tensor {key!r} is a second copy for {name}")
    if not layers and left_out:
        raise ValueError(
            f"its target_modules, exclude_modules and layers_to_transform select none of its {len(left_out)} "
            f"layers, such as {min(left_out)}"
        )
    if not layers:
        raise ValueError(f"{folder} holds no LoRA factors")
    if config["bias"] == "all" and model is not None:
        biases = [name for name, _ in model.named_parameters() if name.endswith(".bias")]
        if biases and base.keys().isdisjoint(biases):
            raise ValueError(
                f"it sets bias to 'all', but has none of the model's biases, such as {biases[0]}"
            )
    ranks = settings.by_layer(config, "rank_pattern", "r")
    alphas = settings.by_layer(config, "alpha_pattern", "lora_alpha")
    updates = {name: _update(name, tensors, config, ranks, alphas) for name, tensors in layers.items()}
    return Adapter(updates, base, trains_biases, sorted(left_out))


def renaming(model: Any) -> Callable[[str], str]:
    """A layer's name in `model`, given the one that it had under an earlier release of transformers."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(model, modeling.PreTrainedModel):
        return str
    from transformers.conversion_mapping import get_model_conversion_mapping

    from qops.checkpoints.key_map import KeyMap

    names = dict(model.named_modules(remove_duplicate=False))
    keys = functools.cache(lambda: KeyMap(model, get_model_conversion_mapping(model)))

    def rename(name: str) -> str:
        new = name if name in names else keys().renamed(f"{name}.weight").removesuffix(".weight")
        return new if new in names else name

    return rename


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
