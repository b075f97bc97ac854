"""One pass over the calibration data, which gathers the inputs of the layers that come next."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qops.quantize.experts.calibration import Routed
from qops.quantize.hessian import Hessian
from qops.quantize.layers import Layer, Stack, is_linear
from qops.quantize.replay import Replay, Stop
from qops.quantize.sensitivity import Sensitivity

_BUDGET = 1 << 30  # once a stage's Hessians take this many bytes, further layers wait for the next
_SAMPLES = 512  # tokens that smoothing tries its scales on


@dataclass
class Input:
    """A tensor that one or more layers take, as q, k and v do."""

    hessian: Hessian
    first_batch: int
    source: nn.Module | None  # the norm or layer of this width that ran last before it: perhaps its maker
    layers: list[Layer] = field(default_factory=list)
    latest: tuple[weakref.ref, int] | None = None  # the tensor that was counted last, and its version
    divisors: Tensor | None = None  # that smoothing has moved into the source

    def has_counted(self, x: Tensor) -> bool:
        return self.latest is not None and self.latest[0]() is x and self.latest[1] == _version(x)


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


class Stage:
    """The first block that is not done, or else the layers outside blocks that run before it."""

    def __init__(
        self,
        replay: Replay,
        pending: Iterable[Layer],
        sensitivities: Mapping[str, Sensitivity],
        tick: Callable[[], object],
    ) -> None:
        self.block: nn.Module | None = None
        self.inputs: list[Input] = []
        self.routed: dict[nn.Module, Routed] = defaultdict(Routed)  # by the module of stacked experts
        self.is_full = False
        self._replay, self._sensitivities = replay, sensitivities
        self._calls = Counter[tuple[str, int]]()  # by layer and batch
        self._members: set[nn.Module] = set()  # of the block
        self._input_of: dict[str, Input] = {}
        self._latest_of_width: dict[int, nn.Module] = {}

        with contextlib.ExitStack() as hooks:
            for layer in pending:
                for module in set(layer.modules.values()):
                    hook = functools.partial(self._record, layer)
                    hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            for module in replay.model.modules():
                if is_linear(module) or getattr(module._parameters.get("weight"), "ndim", 0) == 1:
                    hooks.enter_context(module.register_forward_hook(self._note_source))
            for self._batch in range(len(replay.batches)):
                replay.run(self._batch, self._visit)
                tick()
        for input in self.inputs:
            if not input.hessian.is_finite():
                name = input.layers[0].name
                raise ValueError(
                    f"on the calibration data, the input of layer {name!r} is not finite, "
                    "or too large to square in float32"
                )

    def outcome(self, batch: int) -> Any:
        """All that the stage can affect: the block's output and arguments, or else the model's output."""
        if self.block is None:
            return self._replay.batches[batch].feed(self._replay.model)
        return self._replay.run(batch, self._visit)

    def modules(self) -> set[nn.Module]:
        """The layers whose inputs were gathered, and the sources of those."""
        sources = {input.source for input in self.inputs if input.source is not None}
        return sources | {layer.module for input in self.inputs for layer in input.layers}

    def contains(self, module: nn.Module) -> bool:
        return self.block is None or module in self._members

    def _visit(self, block: nn.Module, call: functools.partial) -> Any:
        if self.block is None:
            if self.inputs or self.routed:
                raise Stop
            self.block, self._members = block, set(block.modules())
        output = call()
        if block is self.block:
            raise Stop(output, call.args, call.keywords)
        return output

    def _note_source(self, module: nn.Module, _: Any, y: Any) -> None:
        if isinstance(y, Tensor) and y.ndim:
            self._latest_of_width[y.size(-1)] = module

    @torch.inference_mode(False)  # a model may turn it on, and the Hessians are written to later
    @torch.no_grad()
    def _record(self, layer: Layer, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if isinstance(layer, Stack):
            if self.contains(module):
                self.routed[module].record(
                    layer, self._replay.batches[self._batch], (*args, *kwargs.values())
                )
            return
        x = next(iter((*args, *kwargs.values())), None)
        if isinstance(x, Tensor) and x.is_nested:  # how nn.TransformerEncoder leaves out padding
            x = torch.cat(x.unbind())
        k = layer.weight.shape[0 if layer.transposed else 1]
        if not (self.contains(module) and isinstance(x, Tensor) and x.shape[-1:] == (k,) and x.numel()):
            return
        batch = self._replay.batches[self._batch]
        device = batch.device or layer.weight.device
        if layer.name not in self._input_of:
            nearby = (each for each in self.inputs if each.hessian.sums.device == device)
            shared = next((each for each in nearby if each.has_counted(x)), None)
            if shared is None:
                self.is_full = sum(each.hessian.sums.nbytes for each in self.inputs) >= _BUDGET
                if self.is_full:
                    return
                shared = Input(Hessian(k, device), self._batch, self._latest_of_width.get(k))
                self.inputs.append(shared)
            shared.layers.append(layer)
            self._input_of[layer.name] = shared

        input, batches = self._input_of[layer.name], self._replay.batches
        if not input.has_counted(x):
            samples = -(-_SAMPLES // len(batches)) if layer.config.smooths_for else 0
            tokens, weights = batch.tokens(x).to(device), None
            if found := self._sensitivities.get(layer.name):
                weights = found.weights(self._batch, self._calls[layer.name, self._batch], len(tokens))
            input.hessian.add(tokens, samples, None if weights is None else weights.to(device))
            input.latest = weakref.ref(x), _version(x)
        self._calls[layer.name, self._batch] += 1
