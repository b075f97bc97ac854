"""Runs a model up to one of its blocks, without computing the earlier blocks again.

Every run is a call of the whole model, so its own code makes the masks, the positions and whatever else a
block takes. A block that is done returns what it returned before. Only the latest output of each list of
blocks is kept; older ones come back as NaN, which shows at once if the model needed them after all.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qops.quantize.batches import Batch
from qops.quantize.layers import Layer, is_linear


class Stop(BaseException):
    """Ends a run early, with its result. As no `Exception`, it passes a model's own handlers."""


# Given a block that is not done, and the call that the model made of it.
Visit = Callable[[nn.Module, functools.partial], Any]


def find_blocks(model: nn.Module, layers: Sequence[Layer]) -> dict[nn.Module, nn.Module]:
    """Each block, with its list: the outermost containers of several modules with layers of their own."""
    holders = {module: layer for layer in layers for module in layer.modules.values()}

    def is_list_of_blocks(module: nn.Module) -> bool:
        if not isinstance(module, nn.ModuleList | nn.Sequential) or any(map(is_linear, module)):
            return False
        if len(set(module)) < len(module):
            return False
        held = [[holders[m] for m in block.modules() if m in holders] for block in module.children()]
        return sum(map(bool, held)) > 1 and all(len(layer.modules) == 1 for each in held for layer in each)

    if is_list_of_blocks(model):
        return dict.fromkeys(model.children(), model)
    return {b: owner for child in model.children() for b, owner in find_blocks(child, layers).items()}


class Replay:
    """A model, its batches, and what its finished blocks gave for each."""

    def __init__(
        self, model: nn.Module, batches: Sequence[Batch], blocks: dict[nn.Module, nn.Module]
    ) -> None:
        self.model, self.batches, self.blocks = model, batches, blocks
        self.done: set[nn.Module] = set()
        # By block and the number of its call. A dict keeps them in the order of the calls.
        self._outputs: list[dict[tuple[nn.Module, int], Any]] = [{} for _ in batches]

    def run(self, index: int, visit: Visit) -> Any:
        """The model's output for a batch, or what `visit` stopped it with."""
        outputs, calls = self._outputs[index], Counter[nn.Module]()
        is_settled = True  # nothing that has run so far will change any more

        def forward(block: nn.Module, original: Callable, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_settled
            call = functools.partial(original, *args, **kwargs)
            if block not in self.done:
                is_settled = False
                return visit(block, call)
            if not is_settled:
                return call()
            calls[block] += 1
            if (key := (block, calls[block])) not in outputs:
                output = call()
                if last := next((k for k in reversed(outputs) if self._are_siblings(k[0], block)), None):
                    outputs[last] = tree_map_only(Tensor, _forget, outputs[last])
                outputs[key] = output
            return tree_map_only(Tensor, _copy, outputs[key])

        with contextlib.ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(forward_replaced(block, functools.partial(forward, block, block.forward)))
            try:
                return self.batches[index].feed(self.model)
            except Stop as stop:
                return stop.args

    def _are_siblings(self, a: nn.Module, b: nn.Module) -> bool:
        return self.blocks[a] is self.blocks[b]


def _forget(t: Tensor) -> Tensor:
    """NaN in the same shape, and in no memory."""
    return t.new_full((), torch.nan).expand_as(t) if t.is_floating_point() else t


def _copy(t: Tensor) -> Tensor:
    """The model may write to what it is given."""
    return t.clone() if any(t.stride()) else t


@contextlib.contextmanager
def forward_replaced(module: nn.Module, forward: Callable) -> Iterator[None]:
    own = vars(module).get("forward")  # accelerate puts its hooks there
    try:
        vars(module)["forward"] = forward
        yield
    finally:
        vars(module).pop("forward", None)
        if own is not None:
            vars(module)["forward"] = own
