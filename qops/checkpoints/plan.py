"""Matches a checkpoint's tensors to a model on the meta device, and refuses any that would leave it wrong.

transformers fills a weight that it cannot find with random numbers, and under a quantizer may check no shape.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import dot_natural_key

from qops.checkpoints.claims import check_model
from qops.checkpoints.classes import is_repurposed, task_head
from qops.checkpoints.dialects import QUANTIZED_TENSORS
from qops.checkpoints.dialects.dialect import Dialect, LayerFormat
from qops.checkpoints.files import TensorFiles
from qops.checkpoints.key_map import KeyMap
from qops.checkpoints.plan_experts import PlannedExperts, plan_experts
from qops.checkpoints.strays import sift
from qops.quantize.layers import Layer, Stack, is_conv1d, is_linear
from qops.quantize.model import quantize_weight
from qops.quantize.siblings import share_global_scales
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
            tensors = {name: files.read(key).to(device) for name, key in keys.items()}
            plain = self.format.decode(tensors, n, k, like.dtype)
            if self.format.rounding:
                plain = self.format.rounding.applied(plain, tensors)
            w = from_plain(plain, like.dtype) if is_linear(module) else plain.dequantize(like.dtype)
        except (TypeError, ValueError) as error:
            paths = dict.fromkeys(files.entries[key].path for key in keys.values())  # it may span shards
            raise ValueError(f"{' and '.join(paths)}: {self.name}: {error}") from None
        return nn.Parameter(w.t() if is_conv1d(module) else w, requires_grad=False)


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


Planned = StoredLayer | FloatLayer | MisnamedWeight | PlannedExperts


def plan_layers(
    model: Any,
    files: TensorFiles,
    keys: KeyMap,
    dialect: Dialect | None,
    chosen: list[Layer],
    stacks: Sequence[Stack] = (),
) -> dict[str, Planned]:
    """The weights that qops reads itself, by their name in the model. The rest are left to transformers."""
    resolved = {key: keys.resolve(key) for key in sorted(files.entries, key=dot_natural_key)}
    experts, theirs = plan_experts(model, files, keys, resolved, dialect, stacks)
    homeless = [key for key, (targets, _) in resolved.items() if not targets and key not in theirs]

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
    stored = [*plan, *(name for name, each in experts.items() if each.stored.is_quantized)]
    plan |= misnamed | experts

    claimed = {key for layer in plan.values() for key in layer.keys}
    homeless += [key for key in resolved if key in theirs and key not in claimed]
    resolved = {key: found for key, found in resolved.items() if key not in theirs}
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
    if not stored and not dialect.cache:
        raise ValueError(
            f"{_where(files)} has no quantized layer, though its config says that it is quantized"
        )
    dropped = sift(model, files, dialect, [key for key in homeless if key not in claimed])
    if stored and isinstance(layer := plan[stored[0]], StoredLayer | PlannedExperts):
        plan[stored[0]] = replace(layer, keys=(*layer.keys, *dropped))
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
    # A router that is no linear layer may do anything with its weight, which is small.
    beside = model.get_submodule(model_name.rpartition(".")[0])._modules
    is_router = "experts" in beside and not is_linear(module) and model.get_parameter(target).ndim == 2
    if converted or attribute != "weight" or not (is_linear(module) or is_router):
        raise ValueError(
            f"{path}: {own[0]} is quantized, but transformers {'converts' if converted else 'loads'} it into "
            f"{target} of {type(module).__name__}. qops loads quantized linear layers and experts as they "
            "are stored: embeddings, and layers that must be split or merged, are not supported"
        )

    present = {key.rpartition(".")[2] for key in (*own, f"{name}.weight") if key in files.entries}
    if (layer_format := dialect.layer((name, model_name), module, present)) is None:
        raise ValueError(f"{path}: {own[0]} is quantized, but the config leaves that layer in float")
    if missing := [f"{name}.{tensor}" for tensor in layer_format.required if tensor not in present]:
        raise ValueError(f"{path}: missing {', '.join(missing)}, which the quantization config calls for")
    tensors = dict.fromkeys(("weight", *layer_format.required, *layer_format.optional))
    own = [f"{name}.{tensor}" for tensor in tensors if tensor in present]

    # AutoGPTQ gives a bias of zeros to layers that have none. Any other is part of the model.
    if getattr(module, "bias", None) is None and (bias := f"{name}.bias") in files.entries:
        if files.read(bias).any():
            if is_router:
                raise ValueError(f"{path}: {bias} is not zero, but {type(module).__name__} has no bias")
            like = module.weight
            module.bias = nn.Parameter(like.new_empty(like.shape[is_conv1d(module)]))
        else:
            own.append(bias)
    if is_router:
        dialect.warn_once("router", f"routers such as {name} are quantized: qops holds their values in float")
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
