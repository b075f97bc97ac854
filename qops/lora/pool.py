"""`AdapterPool`: names, slots, and the rules for changing them."""

from __future__ import annotations

import contextlib
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from qops.checkpoints.marks import is_smoothed
from qops.limits import MAX_RANK, MAX_SLOTS
from qops.lora import attach, towers
from qops.lora.layers import Group, Layer, Tenant, dense, is_quantized
from qops.lora.override import overrides
from qops.lora.peft import Adapter, read_adapter
from qops.lora.routes import Routes
from qops.lora.tables import NO_SLOT, Mix

_pools: weakref.WeakSet[AdapterPool] = weakref.WeakSet()


class AdapterPool:
    """Room for `slots` LoRA adapters of up to `max_rank`, which one batch of `model` can mix freely.

    `layers` says which layers to cover: name patterns as in `quantize_`, or a function of (module, name).
    The default is every linear layer and the token embedding. `dora=False` gives up DoRA adapters, and saves
    the step that they add to each layer of a compiled model or a CUDA graph.

    All memory is taken here, on the layers' devices, so nothing that follows moves a tensor or recompiles.
    """

    def __init__(
        self,
        model: nn.Module,
        slots: int = 8,
        max_rank: int = 16,
        *,
        layers: attach.Layers = None,
        dora: bool = True,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"expected an nn.Module, got {type(model).__name__}")
        for name, value in {"slots": slots, "max_rank": max_rank}.items():
            if not isinstance(value, int):
                raise TypeError(f"{name} must be an integer, got {value!r}")
        if not 1 <= slots <= MAX_SLOTS:
            raise ValueError(f"slots must be 1 or more, and at most {MAX_SLOTS}, got {slots}")
        if not 1 <= max_rank <= MAX_RANK:
            raise ValueError(f"max_rank must be from 1 to {MAX_RANK}, got {max_rank}")
        self._model: nn.Module = getattr(model, "_orig_mod", model)  # within torch.compile's wrapper
        if any(o.routes is pool._routes for o in overrides(self._model) for pool in _pools):
            raise ValueError("the model already has an AdapterPool: close() that one first")
        modules = attach.choose(self._model, layers)

        attach.detach(self._model)  # what a dropped pool left, or what came along with a copy of the model
        apart = towers.find(self._model, modules)
        self._routes: Routes = Routes({module.weight.device for module in modules.values()}, bool(apart))
        self._groups = [
            Group(group, self._routes, slots, max_rank, dora, attach.kind_of(group), apart.get(min(group)))
            for group in attach.siblings(modules)
        ]
        self._layers = {layer.name: layer for group in self._groups for layer in group.layers}
        self._slots, self._max_rank = slots, max_rank
        self._loaded: dict[str, int] = {}
        self._in_towers: set[int] = set()  # the slots whose adapters reach a tower
        self._lock = self._routes.lock
        attach.attach(self._model, self._groups, self._routes)
        _pools.add(self)

    @property
    def names(self) -> list[str]:
        """The adapters that are loaded."""
        return list(self._loaded)

    @property
    def nbytes(self) -> int:
        """All the memory that the pool holds, which is the same whether it is full or empty."""
        return sum(g.nbytes for g in self._groups) + self._routes.nbytes

    def __repr__(self) -> str:
        return (
            f"AdapterPool({len(self._loaded)} of {self._slots} slots taken, max_rank={self._max_rank}, "
            f"{len(self._layers)} layers, {tqdm.format_sizeof(self.nbytes, 'B')})"
        )

    @torch.no_grad()
    def load(
        self, name: str, path: str | os.PathLike, *, subfolder: str = "", revision: str | None = None
    ) -> None:
        """Loads a PEFT adapter from a folder or a hub id. If this raises, the pool is as it was."""
        if not isinstance(name, str):
            raise TypeError(f"an adapter's name must be a string, got {name!r}")
        self._free_slot(name)  # before any download
        try:
            adapter = read_adapter(os.fspath(path), subfolder, revision, self._model)
            tenants = self._admit(adapter)
        except ValueError as error:
            raise ValueError(f"cannot load {name!r} from {path}: {error}") from None
        if adapter.left_out:
            warnings.warn(
                f"{name!r} has tensors for {len(adapter.left_out)} layers that its config does not select in "
                f"this model, such as {adapter.left_out[0]}. They are left out, as in PEFT",
                stacklevel=3,
            )
        if is_smoothed(self._model):
            warnings.warn(
                f"the model was smoothed, so {name!r} fits only if it was trained on this very model. "
                "For an adapter of the float model, calibrate with smooth=False",
                stacklevel=3,
            )
        with self._lock:
            slot = self._free_slot(name)
            try:
                for layer, tenant in tenants.items():
                    layer.write(slot, tenant)
            except BaseException:
                self._clear(slot)
                raise
            if any(layer.group.tower for layer in tenants):
                self._in_towers.add(slot)
            self._loaded[name] = slot

    def unload(self, name: str) -> None:
        """Erases an adapter and frees its slot. It must not be in use."""
        with self._lock:
            slot = self._slot_of(name)
            if any(slot in (use.mix.slots or ()) for use in self._routes.blocks.uses):
                raise ValueError(f"{name!r} is in use, so it cannot be unloaded")
            self._clear(slot)
            del self._loaded[name]

    @contextlib.contextmanager
    def use(self, names: Iterable[str | None]) -> Iterator[None]:
        """Gives sequence i of each batch the adapter `names[i]`, or none for None.

        That holds for the code inside the block, and for no other thread, task or generator. Blocks nest,
        and may end in any order. Threads take turns at them: see docs/guide/lora.md.
        """
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise TypeError(f"expected a list with a name or None for each sequence, got {names!r}")
        names = list(names)
        self._check_ready()

        def choose() -> Mix:
            self._check_ready()
            return Mix([NO_SLOT if name is None else self._slot_of(name) for name in names], self._in_towers)

        block = self._routes.enter(choose)
        try:
            yield
        finally:
            self._routes.leave(block)

    def close(self) -> None:
        """Gives the model back as it was, and frees the memory. Graphs captured with the pool die with it."""
        with self._lock:
            if self._routes.blocks.uses:
                raise ValueError("the pool is in use, so it cannot be closed")
            if self._groups:
                attach.detach(self._model)
            for group in self._groups:
                group.layers.clear()  # they point back to it, so the memory would wait for the collector
            self._groups, self._layers, self._loaded = [], {}, {}

    def _check_ready(self) -> None:
        if not self._groups:
            raise ValueError("the pool is closed")
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a CUDA graph cannot capture use() or load(): capture inside the block instead"
            )

    def _slot_of(self, name: str) -> int:
        if name not in self._loaded:
            raise ValueError(f"unknown adapter {name!r}: the pool has {self.names}")
        return self._loaded[name]

    def _free_slot(self, name: str) -> int:
        with self._lock:
            self._check_ready()
            if name in self._loaded:
                raise ValueError(f"{name!r} is already loaded: unload it first")
            if len(self._loaded) == self._slots:
                raise ValueError(
                    f"the pool is full, so it has no slot for {name!r}: unload one of {self.names}"
                )
            return min(set(range(self._slots)) - set(self._loaded.values()))

    def _clear(self, slot: int) -> None:
        for layer in self._layers.values():
            layer.clear(slot)
        self._in_towers.discard(slot)

    def _admit(self, adapter: Adapter) -> dict[Layer, Tenant]:
        if strays := [name for name in adapter.updates if name not in self._layers]:
            exists = strays[0] in dict(self._model.named_modules(remove_duplicate=False))
            cause = "the pool does not cover (see layers=)" if exists else "this model does not have"
            raise ValueError(
                f"it adapts {strays[0]}, which {cause}; {len(strays)} layers are unmatched in all"
            )
        tenants = {self._layers[name]: self._layers[name].admit(u) for name, u in adapter.updates.items()}
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        for key, saved in adapter.base.items():
            if adapter.trains_biases and key.endswith(".bias"):
                if key not in parameters or not _is_same(saved, dense(parameters[key])):
                    raise ValueError(f"it sets bias and has changed {key}, which is not supported")
            elif key not in parameters or not _is_copy(saved, parameters[key]):
                raise ValueError(f"it brings its own {key} (saved as base_layer), which is not the model's")
        return tenants


def routing_of(model: nn.Module) -> Callable[[], contextlib.AbstractContextManager] | None:
    """For code that replays `model` without running its Python. None if no pool reaches into it.

    Within a context that the result gives, the device tables hold the caller's routing, and keep it.
    """
    found = sorted({override.routes for override in overrides(model)}, key=id)  # one order for the locks
    if len(found) <= 1:
        return found[0].held if found else None

    @contextlib.contextmanager
    def held() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for routes in found:
                stack.enter_context(routes.held())
            yield

    return held


def _is_same(a: Tensor, b: Tensor) -> bool:
    """Whether one is the other, cast to its dtype."""
    return torch.equal(a.to(b), b) or torch.equal(b.to(a), a)


def _is_copy(saved: Tensor, w: Any) -> bool:
    """Whether `saved` is `w`, but for the rounding of a dtype or of quantization."""
    if saved.shape != w.shape:
        return False
    if is_quantized(w):
        saved = saved.to(w.device, torch.float32)
        return bool(torch.dist(saved, dense(w).float()) <= 0.2 * saved.norm())  # 4 bits cost about 0.1
    w = dense(w)
    return torch.allclose(saved.to(w), w, rtol=torch.finfo(torch.bfloat16).eps, atol=1e-7)
