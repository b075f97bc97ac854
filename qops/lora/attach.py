"""Chooses the layers of a model that a pool covers, and puts the pool in their path."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import nn

from qops.lora.layers import Group, Layer, Parent, is_sharded
from qops.lora.override import Override, overrides
from qops.lora.routes import Routes
from qops.quantize.layers import Filter, is_linear, matches
from qops.scheme import FLOAT_DTYPES

Layers = str | Iterable[str] | Filter | None

# Siblings with these names usually share their input. A wrong guess costs time, and changes no result.
_SHARED_INPUTS = (r"[qkv](_proj|_lin)?|w[qkv]|to_[qkv]|query|key|value", r"(gate|up)(_proj)?|w[13]|wi_[01]")


def choose(model: nn.Module, layers: Layers) -> dict[str, Any]:
    """The modules to cover, by name."""
    # Attention's own module never calls its output layer, and an expert's rows are not in the batch's order.
    hidden = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    candidates = {
        name: module
        for name, module in model.named_modules()
        if (is_linear(module) or isinstance(module, nn.Embedding))
        and module not in hidden
        and not {"experts", "router"} & set(name.split("."))
    }
    if layers is None:
        tokens = _token_embedding(model)
        chosen = {name: m for name, m in candidates.items() if is_linear(m) or m is tokens}
    elif callable(layers):
        chosen = {name: m for name, m in candidates.items() if layers(m, name)}
    else:
        patterns = [layers] if isinstance(layers, str) else list(layers)
        for pattern in patterns:
            if not any(matches(pattern, name) for name in candidates):
                raise ValueError(f"{pattern!r} matches no layer; the first names are {list(candidates)[:3]}")
        chosen = {name: m for name, m in candidates.items() if any(matches(p, name) for p in patterns)}
    if not chosen:
        raise ValueError("there is no linear layer or embedding to cover")
    for name, module in chosen.items():
        w: Any = module.weight
        if w.is_meta or w.dtype not in FLOAT_DTYPES:
            raise ValueError(f"{name} has {w.dtype} weights on {w.device}, which a pool cannot cover")
    return chosen


def _token_embedding(model: Any) -> nn.Module | None:
    """Other embeddings, such as those of positions, need not have a row for each sequence."""
    try:
        return model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        embeddings = [m for m in model.modules() if isinstance(m, nn.Embedding)]
        return max(embeddings, key=lambda m: m.num_embeddings, default=None)


def siblings(modules: dict[str, Any]) -> list[dict[str, Any]]:
    """The modules, in groups that can take one launch."""
    groups: dict[Any, dict[str, Any]] = defaultdict(dict)
    for name, module in modules.items():
        parent, _, leaf = name.rpartition(".")
        family = next((names for names in _SHARED_INPUTS if re.fullmatch(names, leaf)), None)
        # Each sharded layer wraps its input anew, so it could not tell that a sibling had the same.
        if family and isinstance(module, nn.Linear) and not is_sharded(module.weight):
            groups[parent, family, module.in_features, module.weight.dtype, module.weight.device][name] = (
                module
            )
        else:
            groups[name][name] = module
    return list(groups.values())


def kind_of(group: dict[str, Any]) -> type[Layer]:
    if not any(is_sharded(module.weight) for module in group.values()):
        return Layer
    from qops.lora.shards import ShardedLayer

    return ShardedLayer


def attach(model: nn.Module, groups: list[Group], routes: Routes) -> None:
    parents = defaultdict(list)
    for group in groups:
        if len(group.layers) > 1:
            parents[model.get_submodule(group.layers[0].name.rpartition(".")[0])].append(group)
        for layer in group.layers:
            layer.install()
    for module in model.modules():
        if module in parents:
            Parent(module, parents[module]).install()
        if isinstance(module, nn.TransformerEncoderLayer):
            _EncoderLayer(module, routes).install()
        if hasattr(type(module), _ExpandInputs.method):
            _Generate(module, routes).install()
            _ExpandInputs(module, routes).install()


def detach(model: nn.Module) -> None:
    for override in overrides(model):
        override.remove()


class _EncoderLayer(Override):
    """Unless it has a hook, PyTorch's encoder layer takes a fast path that calls none of its children."""

    def install(self) -> None:
        super().install()
        self.hook = self.module.register_forward_pre_hook(_do_nothing)

    def remove(self) -> None:
        super().remove()
        self.hook.remove()


def _do_nothing(*_: Any) -> None:
    pass


class _ExpandInputs(Override):
    """Where transformers repeats each prompt for its beams or its samples, this repeats the prompt's slot."""

    method = "_expand_inputs_for_generation"

    def run(self, expand_size: int = 1, *args: Any, **kwargs: Any) -> Any:
        self.routes.repeat(expand_size)
        cls = type(self.module)  # in some releases it is a static method
        expand = self.previous or inspect.getattr_static(cls, self.method).__get__(self.module, cls)
        return expand(expand_size, *args, **kwargs)


class _Generate(Override):
    """Gives the call a block of its own, so that `_ExpandInputs` changes nothing for anyone else."""

    method = "generate"

    def run(self, *args: Any, **kwargs: Any) -> Any:
        # transformers gives a custom loop no streamer, so that of qops.generate brings its own.
        streamer = kwargs.get("streamer", getattr(kwargs.get("custom_generate"), "streamer", None))
        with self.routes.generating(streamer):
            return self.base(*args, **kwargs)
