"""Matches a checkpoint's tensors to a model on the meta device, and refuses any that would leave it wrong.

transformers fills a weight that it cannot find with random numbers, and under a quantizer may check no shape.
"""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from qops.checkpoints.claims import check_model
from qops.checkpoints.classes import is_repurposed, task_head
from qops.checkpoints.dialects import QUANTIZED_TENSORS
from qops.checkpoints.dialects.dialect import Dialect, LayerFormat
from qops.checkpoints.files import TensorFiles
from qops.checkpoints.strays import sift
from qops.quantize.layers import Layer, is_conv1d, is_linear
from qops.quantize.model import quantize_weight
from qops.quantize.siblings import share_global_scales
from qops.scheme import PlainWeight, scale_values
from qops.tensor import from_plain


@dataclass(frozen=True)
class StoredLayer:
    """A layer that the checkpoint holds quantized."""

    name: str  # in the checkpoint
    keys: tuple[str, ...]  # those that it reads, and any that transformers is to pass over
    format: LayerFormat

    def load(self, files: TensorFiles, module: nn.Module, device: Any) -> nn.Parameter:
        like, names = module.get_parameter("weight"), self.format.required + self.format.optional
        keys = {name: key for name in names if (key := f"{self.name}.{name}") in self.keys}
        n, k = like.shape[::-1] if is_conv1d(module) else like.shape
        try:
            plain = self.format.read({name: files.read(key).to(device) for name, key in keys.items()}, n, k)
            self._check(plain, n, k)
            scale_dtypes = plain.scales.dtype, like.dtype
            if self.format.scales_follow_model and scale_dtypes == (torch.half, torch.bfloat16):
                plain = replace(plain, scales=plain.scales.bfloat16())
            w = from_plain(plain, like.dtype)
        except (TypeError, ValueError) as error:
            paths = dict.fromkeys(files.entries[key].path for key in keys.values())  # it may span shards
            raise ValueError(f"{' and '.join(paths)}: {self.name}: {error}") from None
        return nn.Parameter(w.t() if is_conv1d(module) else w, requires_grad=False)

    def _check(self, plain: PlainWeight, n: int, k: int) -> None:
        if plain.codes.shape != (n, k):
            raise ValueError(
                f"{self.format.required[0]} holds a weight of shape {list(plain.codes.shape)}, "
                f"but the model's config makes it {[n, k]}"
            )
        tables = scale_values(plain.scheme.weight_type, plain.scales), plain.offsets, plain.channel_scales
        if not all(t is None or t.isfinite().all() for t in tables):
            names = [name for name in self.format.required if name == "s" or "scale" in name]
            raise ValueError(f"{' or '.join(names)} gives scales that are not finite")


@dataclass(frozen=True)
class FloatLayer:
    """A layer to quantize as it is read."""

    keys: tuple[str]
    layer: Layer

    def load(self, files: TensorFiles, module: nn.Module, device: Any) -> nn.Parameter:
        (key,) = self.keys
        w = files.read(key).to(device, module.get_parameter("weight").dtype)
        self.layer.check(w, f"{files.entries[key].path}: {key}")
        return quantize_weight(w, self.layer)


@dataclass(frozen=True)
class MisnamedWeight:
    """A float weight that Quark, under transformers 5, has called `qweight` along with the quantized ones."""

    keys: tuple[str]

    def load(self, files: TensorFiles, module: nn.Module, device: Any) -> nn.Parameter:
        return nn.Parameter(files.read(self.keys[0]).to(device, module.get_parameter("weight").dtype))


Planned = StoredLayer | FloatLayer | MisnamedWeight


class KeyMap:
    """Where transformers sends each key of a checkpoint, given its renamings and conversions."""

    def __init__(self, model: Any, transforms: list) -> None:
        self.prefix, self.targets = model.base_model_prefix, model.state_dict()
        transforms = copy.deepcopy(transforms)  # they remember having been used
        self.renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        self.converters = [t for t in transforms if isinstance(t, WeightConverter)]

    def renamed(self, key: str) -> str:
        """The key as a converter sees it."""
        return rename_source_key(key, self.renamings, [])[0]

    def resolve(self, key: str) -> tuple[list[str], bool]:
        """The model's tensors that `key` fills, and whether it is merged, split or reshaped on the way."""
        target, pattern = rename_source_key(key, self.renamings, self.converters, self.prefix, self.targets)
        if target not in self.targets:
            return [key] if key in self.targets else [], False
        if pattern is None:
            return [target], False
        patterns = next(c.target_patterns for c in self.converters if pattern in c.source_patterns)
        return [target.replace(patterns[0], other) for other in patterns], True


def plan_layers(
    model: Any, files: TensorFiles, keys: KeyMap, dialect: Dialect | None, chosen: list[Layer]
) -> dict[str, Planned]:
    """The weights that qops reads itself, by their name in the model. The rest are left to transformers."""
    resolved = {key: keys.resolve(key) for key in sorted(files.entries, key=dot_natural_key)}
    homeless = [key for key, (targets, _) in resolved.items() if not targets]

    plan: dict[str, Planned] = {}
    misnamed: dict[str, Planned] = {}
    for name, own in _by_quantized_layer(files, homeless).items():
        targets, converted = keys.resolve(f"{name}.weight")
        if targets and not converted and own == [f"{name}.qweight"] and files.entries[own[0]].floating:
            _check_float(files, own[0], keys.targets[targets[0]], converted)
            misnamed[targets[0]] = MisnamedWeight((own[0],))
        elif targets:
            plan[targets[0]] = _stored_layer(model, files, dialect, name, own, targets[0], converted)
        elif own == [f"{name}.scales"] and (files.read(own[0]) != 1).any():
            path = files.entries[own[0]].path
            raise ValueError(f"{path}: {own[0]} scales an activation function, which is not supported")
    _untie_quantized(model, plan)
    first = next(iter(plan), None)
    plan |= misnamed

    claimed = {key for layer in plan.values() for key in layer.keys}
    chosen = _with_shared_scales(files, resolved, chosen)
    to_quantize = {f"{name}.weight": layer for layer in chosen for name in layer.modules}
    filled = set(plan)
    for key, (targets, converted) in resolved.items():
        if targets and key not in claimed:
            if targets[0] in plan:
                raise ValueError(f"{files.entries[key].path}: {key} is a second copy of {targets[0]}")
            filled.update(targets)
            _check_float(files, key, keys.targets[targets[0]], converted)
            # A stored copy of a tied weight waits until transformers has compared the two and tied them.
            if targets[0] in to_quantize and not converted and targets[0] not in model.all_tied_weights_keys:
                plan[targets[0]] = FloatLayer((key,), to_quantize[targets[0]])
    _check_complete(model, files, keys.targets.keys() - filled)
    check_model(_where(files), model, {name: keys.targets[name] for name in filled}, files.nbytes)
    if dialect is None:
        return plan
    if first is None and not dialect.cache:
        raise ValueError(
            f"{_where(files)} has no quantized layer, though its config says that it is quantized"
        )
    dropped = sift(model, files, dialect, [key for key in homeless if key not in claimed])
    if first is not None and isinstance(layer := plan[first], StoredLayer):
        plan[first] = replace(layer, keys=(*layer.keys, *dropped))
    return plan


def _by_quantized_layer(files: TensorFiles, keys: list[str]) -> dict[str, list[str]]:
    """Those of `keys` whose layer shows that it is quantized, by a tensor's name or by its weight's width."""
    layers = defaultdict(list)
    for key in keys:
        layers[key.rpartition(".")[0]].append(key)
    return {
        name: own
        for name, own in layers.items()
        if any(key.rpartition(".")[2] in QUANTIZED_TENSORS for key in own)
        or ((weight := files.entries.get(f"{name}.weight")) and weight.bits <= 8)
    }


def _with_shared_scales(
    files: TensorFiles, resolved: dict[str, tuple[list[str], bool]], chosen: list[Layer]
) -> list[Layer]:
    """A weight that transformers must assemble first is read as the meta tensor that it still is."""
    sources = {targets[0]: key for key, (targets, converted) in resolved.items() if targets and not converted}

    def read(layer: Layer) -> Tensor:
        key = sources.get(f"{layer.name}.weight")
        return layer.weight if key is None else files.read(key).to(layer.weight.dtype)

    return share_global_scales(chosen, read)


def _stored_layer(
    model: Any,
    files: TensorFiles,
    dialect: Dialect | None,
    name: str,
    own: list[str],
    target: str,
    converted: bool,
) -> StoredLayer:
    path = files.entries[own[0]].path
    model_name, _, attribute = target.rpartition(".")
    module = model.get_submodule(model_name)
    if dialect is None:
        raise ValueError(f"{path}: {own[0]} is quantized, but the checkpoint has no quantization_config")
    if converted or attribute != "weight" or not is_linear(module):
        raise ValueError(
            f"{path}: {own[0]} is quantized, but transformers {'converts' if converted else 'loads'} it into "
            f"{target} of {type(module).__name__}. qops loads quantized linear layers as they are stored: "
            "stacked experts, embeddings and layers that must be split or merged are not supported"
        )

    present = {key.rpartition(".")[2] for key in (*own, f"{name}.weight") if key in files.entries}
    if (layer_format := dialect.layer((name, model_name), module, present)) is None:
        raise ValueError(f"{path}: {own[0]} is quantized, but the config leaves that layer in float")
    if missing := [f"{name}.{tensor}" for tensor in layer_format.required if tensor not in present]:
        raise ValueError(f"{path}: missing {', '.join(missing)}, which the quantization config calls for")
    tensors = dict.fromkeys(("weight", *layer_format.required, *layer_format.optional))
    own = [f"{name}.{tensor}" for tensor in tensors if tensor in present]

    # AutoGPTQ gives a bias of zeros to layers that have none. Any other is part of the model.
    if module.bias is None and (bias := f"{name}.bias") in files.entries:
        if files.read(bias).any():
            like = module.weight
            module.bias = nn.Parameter(like.new_empty(like.shape[is_conv1d(module)]))
        else:
            own.append(bias)
    return StoredLayer(name, tuple(own), layer_format)


def _untie_quantized(model: Any, stored: dict) -> None:
    """A quantized head has a weight of its own, even where the config still ties it to the embedding."""
    for target, source in list(model.all_tied_weights_keys.items()):
        if target in stored and source not in stored:
            del model.all_tied_weights_keys[target]
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _check_float(files: TensorFiles, key: str, like: Tensor, converted: bool) -> None:
    entry = files.entries[key]
    if like.is_floating_point() and key.endswith(".weight") and not (entry.floating and entry.bits > 8):
        raise ValueError(f"{entry.path}: {key} holds {entry.bits}-bit codes, but {key}_scale is missing")
    if not converted and entry.shape != like.shape:
        raise ValueError(
            f"{entry.path}: {key} has shape {list(entry.shape)}, "
            f"but the model's config makes it {list(like.shape)}"
        )


def _check_complete(model: Any, files: TensorFiles, absent: set[str]) -> None:
    ties: dict[str, set[str]] = defaultdict(set)
    for target, source in model.all_tied_weights_keys.items():
        ties[source] |= {source, target}
    shared = {name for names in ties.values() if names - absent for name in names}
    optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    if absent - shared and is_repurposed(model):
        absent = absent - task_head(model)
    missing = sorted(
        (name for name in absent - shared if not any(re.search(pattern, name) for pattern in optional)),
        key=dot_natural_key,
    )
    if missing:
        more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        raise ValueError(
            f"{_where(files)}: missing {', '.join(missing[:5])}{more}, which {type(model).__name__} needs"
        )


def _where(files: TensorFiles) -> str:
    return files.paths[0] if len(files.paths) == 1 else f"the shards in {Path(files.paths[0]).parent}"
