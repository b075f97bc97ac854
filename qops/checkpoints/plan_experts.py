"""Finds each layer's experts in a checkpoint, and the parameters that qops fills from them."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose

from qops.checkpoints.dialects.dialect import Dialect
from qops.checkpoints.experts import PROJECTIONS, ROLES, Read, StoredExperts, layer_of
from qops.checkpoints.files import TensorFiles
from qops.checkpoints.key_map import KeyMap
from qops.quantize.experts import Experts, find_experts
from qops.quantize.experts.form import DOWN
from qops.quantize.layers import Stack

# What follows a layer's name in a key that transformers may know as its down projection.
_PROBES = [f"{way}{leaf}.weight" for way in ("0.", "") for leaf, role in ROLES.items() if role == "down"]


@dataclass(frozen=True)
class PlannedExperts:
    """One parameter of a layer's experts."""

    keys: tuple[str, ...]
    stored: StoredExperts
    projection: str
    attribute: str

    def load(self, files: TensorFiles, module: nn.Module, device: Any) -> nn.Parameter:
        with _naming(files, self.keys):
            t = self.make(lambda key: files.read(key).to(device), module.get_parameter(self.attribute))
        return nn.Parameter(t, requires_grad=type(t) is Tensor)

    def make(self, read: Read, like: Tensor) -> Tensor:
        raise NotImplementedError


class QuantizedExperts(PlannedExperts):
    def make(self, read: Read, like: Tensor) -> Tensor:
        return self.stored.weight(self.projection, read, like.dtype)


@dataclass(frozen=True)
class FloatExperts(PlannedExperts):
    """Each is quantized as it is read if there is a `stack`, and else takes its place in the float one."""

    stack: Stack | None

    def make(self, read: Read, like: Tensor) -> Tensor:
        matrices = self.stored.dense(self.projection, read, like.dtype)
        if self.stack:
            return torch.stack([self._quantize(self.stack, e, w) for e, w in enumerate(matrices)])
        whole = None
        for expert, w in enumerate(matrices):
            whole = w.new_empty(like.shape) if whole is None else whole
            whole[expert] = self.stored.form.from_qops(self.attribute, w)
        assert whole is not None
        return whole

    def _quantize(self, stack: Stack, expert: int, w: Tensor) -> Tensor:
        stack.config.check(
            w, " or ".join(part.name for part in self.stored.matrices[self.projection][expert])
        )
        return stack.quantize(w)


class ExpertsBias(PlannedExperts):
    def make(self, read: Read, like: Tensor) -> Tensor:
        bias = self.stored.bias(self.projection, read)
        assert bias is not None
        weight = self.attribute.removesuffix("_bias")
        return self.stored.form.from_qops(weight, bias[..., None]).flatten(1).to(like.dtype)


def plan_experts(
    model: Any,
    files: TensorFiles,
    keys: KeyMap,
    resolved: Mapping[str, tuple[list[str], bool]],
    dialect: Dialect | None,
    stacks: Iterable[Stack],
) -> tuple[dict[str, PlannedExperts], set[str]]:
    """The parameters by name, and the keys of those layers. Other float experts are left to transformers."""
    if not (modules := find_experts(model)):
        return {}, set()
    layers, sources = defaultdict(list), defaultdict(set)
    for key, (targets, _) in resolved.items():
        if layer := layer_of(key):
            layers[layer].append(key)
        for target in targets:
            sources[target.rpartition(".")[0]].add(key)

    plan: dict[str, PlannedExperts] = {}
    taken: set[str] = set()
    by_name = {stack.name: stack for stack in stacks}
    for layer, own in layers.items():
        if (name := _module_for(layer, keys, modules)) is None:
            continue
        entries = {key: files.entries[key] for key in own}
        headers = {key: (entry.shape, entry.floating and entry.bits > 8) for key, entry in entries.items()}
        scales = (key for key in own if dialect and key.endswith(("_scale", "_scale_inv")))
        packed = next((key for key in own if not headers[key][1]), next(scales, None))
        with _naming(files, own):
            if isinstance(experts := modules[name], str):
                if packed:
                    raise ValueError(f"{packed} is quantized, but qops cannot run these experts: {experts}")
                continue
            if not packed and not (sources[name] <= headers.keys() and _only_stacks(keys, own)):
                continue
            if f"{name}.{DOWN}" in plan:
                raise ValueError(f"{own[0]} is a second copy of {name}")
            stored = StoredExperts(dialect, (layer, name), headers, experts.form)
            if packed or f"{name}.{DOWN}" in by_name or not sources[name] >= headers.keys():
                plan |= _parameters(files, experts, stored, by_name)
                taken.update(own)
    return plan, taken


def _module_for(layer: str, keys: KeyMap, modules: Mapping[str, Any]) -> str | None:
    for probe in (DOWN, *_PROBES):
        targets, _ = keys.resolve(f"{layer}.{probe}")
        if len(targets) == 1 and (name := targets[0].removesuffix(f".{DOWN}")) in modules:
            return name
    return None


def _only_stacks(keys: KeyMap, own: list[str]) -> bool:
    """Whether transformers does no more to float experts than qops would."""
    return all(
        type(op) in (Concatenate, MergeModulelist, Transpose) for k in own for op in keys.operations(k)
    )


def _parameters(
    files: TensorFiles, experts: Experts, stored: StoredExperts, stacks: Mapping[str, Stack]
) -> dict[str, PlannedExperts]:
    parts = [part for projection in PROJECTIONS for part in stored.sources(projection)]
    floats = [part.name for part in parts if part.format is None]
    if 0 < len(floats) < len(parts):
        warnings.warn(
            f"{floats[0]} is in float, and {len(parts) - len(floats)} of that layer's {len(parts)} matrices "
            "are quantized. A stack of experts is one or the other, so all of them load in float",
            stacklevel=2,
        )
    plan: dict[str, PlannedExperts] = {}
    for projection, attribute in zip(PROJECTIONS, experts.form.names, strict=True):
        name, keys, biases = (
            f"{experts.name}.{attribute}",
            stored.keys(projection),
            stored.keys(projection, True),
        )
        if experts.form.has_bias and biases:
            plan[f"{name}_bias"] = ExpertsBias(biases, stored, projection, f"{attribute}_bias")
        elif biases:
            stored.bias(projection, files.read)  # which refuses any but zeros
            keys += biases
        if floats:
            plan[name] = FloatExperts(keys, stored, projection, attribute, stacks.get(name))
        else:
            plan[name] = QuantizedExperts(keys, stored, projection, attribute)
        if not floats or name in stacks:  # transformers compares what it is given with this shape
            like = experts.module.get_parameter(attribute)
            setattr(experts.module, attribute, nn.Parameter(like.new_empty(experts.form.shape(attribute))))
    return plan


@contextmanager
def _naming(files: TensorFiles, keys: Iterable[str]) -> Iterator[None]:
    """Adds the files to an error. A layer may span several shards."""
    try:
        yield
    except (TypeError, ValueError) as error:
        paths = dict.fromkeys(files.entries[key].path for key in keys)
        raise ValueError(f"{' and '.join(paths)}: {error}") from None
