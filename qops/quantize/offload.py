"""Reads and replaces a model's tensors where they lie, also if accelerate has offloaded them.

An offloaded module holds its tensors on the meta device, and a hook fills them from a map for each call.
"""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

Slot = tuple[nn.Module, str]  # a module, and the name of one of its own parameters or buffers


def slots(module: nn.Module, recurse: bool = True) -> Iterator[tuple[str, Slot]]:
    for prefix, each in module.named_modules() if recurse else [("", module)]:
        for name, t in itertools.chain(each._parameters.items(), each._buffers.items()):
            if t is not None:
                yield f"{prefix}.{name}".lstrip("."), (each, name)


def hooks_of(module: nn.Module) -> list[Any]:
    """accelerate's hooks that place this module's inputs or tensors."""
    hook = vars(module).get("_hf_hook")
    return [each for each in _unchained(hook) if hasattr(each, "execution_device")]


def _unchained(hook: Any) -> list[Any]:
    return [each for part in hook.hooks for each in _unchained(part)] if hasattr(hook, "hooks") else [hook]


class Homes:
    """Where a model's tensors are kept between calls."""

    def __init__(self, model: nn.Module) -> None:
        self.device: torch.device | None = None  # on which the offloaded modules run, if there are any
        self._offloaded: dict[Slot, tuple[Any, str]] = {}  # the map, and the key in it
        for module in model.modules():
            for hook in (hook for hook in hooks_of(module) if getattr(hook, "offload", False)):
                self.device = torch.device("cpu" if hook.execution_device is None else hook.execution_device)
                for key, slot in slots(module, hook.place_submodules):
                    if getattr(*slot).is_meta:
                        self._offloaded[slot] = _unprefixed(hook.weights_map, key)

    def is_offloaded(self, slot: Slot) -> bool:
        return slot in self._offloaded

    def read(self, slot: Slot, device: torch.device | None = None) -> Tensor:
        t = getattr(*slot).detach()
        if t.is_meta and slot in self._offloaded:
            weights, key = self._offloaded[slot]
            t = weights[key].detach().to(t.dtype)
        return t if device is None or t.is_meta else t.to(device)

    @torch.inference_mode(False)  # or the model could neither load weights nor train adapters
    def write(self, targets: list[Slot], value: Tensor, requires_grad: bool = False) -> None:
        """Makes `value` the parameter in each slot, which frees the old one. They all share it."""
        parameters: dict[torch.device, nn.Parameter] = {}
        value, kept = value.detach(), None
        for slot in targets:
            if slot in self._offloaded:
                weights, key = self._offloaded[slot]
                if kept is None:
                    on_disk = hasattr(weights, "index") and key not in weights.state_dict
                    kept = _paged(value.cpu(), weights.save_folder if on_disk else None)
                getattr(weights, "state_dict", weights)[key] = kept  # which comes before the disk
            if (device := getattr(*slot).device) not in parameters:
                parameters[device] = nn.Parameter(value.to(device), requires_grad)
            setattr(*slot, parameters[device])


def whole_state(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with the values of what is offloaded."""
    homes, state = Homes(model), model.state_dict()
    for key in [key for key, t in state.items() if isinstance(t, Tensor) and t.is_meta]:
        path, _, name = key.rpartition(".")
        state[key] = homes.read((model.get_submodule(path), name))
    return state


def _unprefixed(weights: Any, key: str) -> tuple[Any, str]:
    return (
        _unprefixed(weights.dataset, weights.prefix + key) if hasattr(weights, "prefix") else (weights, key)
    )


def _paged(t: Tensor, folder: str | None) -> Tensor:
    """`t` on the pages of a nameless file in `folder`, which take only memory that is spare."""
    if folder is None:
        return t
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        torch.save(t, file.name)
        return torch.load(file.name, mmap=True, weights_only=True)
