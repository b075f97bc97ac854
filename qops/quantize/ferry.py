"""Runs a model on a device that cannot hold it, by bringing each block there when it is called."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qops.quantize.layers import is_linear
from qops.quantize.offload import Homes, Slot, hooks_of, slots
from qops.quantize.replay import forward_replaced

# Copies stay for the next batch: these many bytes of them, or two blocks if that is more.
_MIN_BUDGET = 1 << 31


class Ferry:
    """Lends a model copies of its tensors on `device`. With no device, the model runs where it is."""

    def __init__(self, model: nn.Module, homes: Homes, device: torch.device | None) -> None:
        self.model, self.homes, self.device = model, homes, device
        self._loads = {module: [slot for _, slot in slots(module)] for module in travellers(model)}
        sizes = (sum(getattr(*slot).nbytes for slot in load) for load in self._loads.values())
        self._budget = max(_MIN_BUDGET, 2 * max(sizes, default=0))
        self._copies: dict[Slot, Tensor] = {}  # from the one that was used longest ago

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """What lies outside the blocks stays on the device, since any code of the model may read it."""
        with contextlib.ExitStack() as stack:
            if self.device is not None:
                for module in self.model.modules():
                    # accelerate would fetch each weight again for every batch, and over calibration's edits.
                    forward: Any = module._old_forward if hooks_of(module) else None
                    if module in self._loads:
                        forward = functools.partial(self._call, module, forward or module.forward)
                    if forward is not None:
                        stack.enter_context(forward_replaced(module, forward))
                travelling = {slot for load in self._loads.values() for slot in load}
                stack.enter_context(self.holding(s for _, s in slots(self.model) if s not in travelling))
                self.unload()
                stack.callback(self.unload)
            yield

    @contextlib.contextmanager
    def holding(self, wanted: Iterable[Slot]) -> Iterator[None]:
        """Puts copies in the place of those tensors that are not on the device, for a while."""
        lent = []
        try:
            for module, name in wanted if self.device is not None else ():
                table: dict = module._parameters if name in module._parameters else module._buffers
                if table[name].device != self.device:
                    lent.append((table, name, table[name]))
                    table[name] = self._copy((module, name))
            yield
        finally:
            for table, name, original in lent:
                table[name] = original

    def unload(self) -> None:
        """Frees the copies that are not lent."""
        self._copies.clear()

    def _call(self, module: nn.Module, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        with self.holding(self._loads[module]):
            return forward(*args, **kwargs)

    def _copy(self, slot: Slot) -> Tensor:
        if (t := self._copies.pop(slot, None)) is None:
            room = self._budget - getattr(*slot).nbytes
            while self._copies and sum(each.nbytes for each in self._copies.values()) > room:
                del self._copies[next(iter(self._copies))]
            t = self.homes.read(slot, self.device)
            t = nn.Parameter(t, requires_grad=False) if slot[1] in slot[0]._parameters else t
        self._copies[slot] = t
        return t


def travellers(module: nn.Module) -> list[nn.Module]:
    """Modules whose tensors only their own call reads: a head, and the blocks of the outermost lists."""
    if isinstance(module, nn.ModuleList | nn.Sequential):
        found = [child for child in module.children() if any(map(is_linear, child.modules()))]
        # A list is never called, and a container's only child may be the whole model.
        whole = [child for child in found if len(found) > 1 and not isinstance(child, nn.ModuleList)]
        return whole + [each for child in found if child not in whole for each in travellers(child)]
    heads = [child for name, child in module.named_children() if name == "lm_head"]
    return heads + [each for child in module.children() if child not in heads for each in travellers(child)]
