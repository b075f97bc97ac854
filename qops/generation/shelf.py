"""The steps that a model has run, kept for its next call for as long as the model is what it was."""

from __future__ import annotations

import inspect
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qops.backends import dispatch, invariance
from qops.generation.decoder import block_compiler
from qops.generation.step import Bucket, Step
from qops.tensor.core import MarlinQTensor, parts_of

_SHARE_OF_GPU = 16
_CPU_BYTES = 256 << 20
_PLAIN = bool, int, float, str, type(None), torch.dtype, torch.device
# The hooks of a module, which no step has, and what `generate` keeps on a model.
_IGNORED = {name for name in vars(nn.Module()) if "hook" in name} | {"generation_config"}


class Shelf:
    """It must hold no module, or its model would never be freed."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # also over the prompt, since a model may keep state between its layers
        self._steps: list[Step] = []  # the least recent first
        self._state: Any = None
        self._compiled: Callable | None = None

    def compiled(self) -> Callable:
        self._compiled = self._compiled or block_compiler()
        return self._compiled

    def take(self, bucket: Bucket, state: Any) -> Step | None:
        """A step serves one call at a time."""
        with self.lock:
            if state != self._state:
                self._steps, self._state = [], state
            step = next((step for step in self._steps if step.bucket == bucket), None)
            self._steps = [other for other in self._steps if other is not step]
            return step

    def put(self, step: Step, state: Any) -> None:
        device = step.tokens.device
        on_gpu = device.type == "cuda"
        room = (
            torch.cuda.get_device_properties(device).total_memory // _SHARE_OF_GPU if on_gpu else _CPU_BYTES
        )
        with self.lock:
            if step.cache.nbytes <= room and (state is self._state or state == self._state):
                self._steps.append(step)
            while sum(kept.cache.nbytes for kept in self._steps) > room:
                del self._steps[0]


_shelves: weakref.WeakKeyDictionary[nn.Module, Shelf] = weakref.WeakKeyDictionary()


def shelf_of(model: nn.Module) -> Shelf:
    return _shelves.setdefault(model, Shelf())


def state_of(model: Any) -> list[Any]:
    """All that a captured graph has baked in: addresses, the modules' settings, and the modes of qops.

    New values in the same memory need no new graph.
    """
    state: list[Any] = [dispatch.choose(model.device)[0], invariance.required, os.environ.get("QOPS_FUSION")]
    configs = {}
    for module in model.modules():
        attributes = vars(module)
        state.append([_mark(value) for name, value in attributes.items() if name not in _IGNORED])
        if hasattr(config := attributes.get("config"), "__dict__"):
            configs[id(config)] = config
    return state + [_mark(vars(config)) for config in configs.values()]


def _mark(value: Any) -> Any:
    """Equal for two values that a graph cannot tell apart. It keeps neither alive."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, dict):
        return [(_mark(key), _mark(each)) for key, each in value.items()]
    if isinstance(value, list | tuple | set):
        return [_mark(each) for each in value]
    if isinstance(value, MarlinQTensor):
        return value.scheme, value.transposed, _mark(parts_of(value))
    if isinstance(value, Tensor):
        if hasattr(value, "__tensor_flatten__"):
            return [_mark(getattr(value, name)) for name in value.__tensor_flatten__()[0]]
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    if inspect.ismethod(value):
        return _mark(value.__func__), _mark(value.__self__)
    return _Identity(value) if hasattr(value, "__weakref__") else id(value)


class _Identity(weakref.ref):
    """Unlike an id, it is never that of a later object. Unlike a weak reference, it asks no `__eq__`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self() is other() is not None

    __hash__ = None  # type: ignore[assignment]
