"""How much a model's output depends on each token and each output of its layers.

The float model runs backward once for each batch, from a random probe. The probe's covariance is the
curvature of the loss, so the squares of the gradients estimate the loss's Hessian at every layer.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary
from tqdm import tqdm

from qops.quantize.batches import Batch
from qops.quantize.edits import trying
from qops.quantize.ferry import travellers
from qops.quantize.hessian import MIN_TOKENS
from qops.quantize.layers import Layer
from qops.quantize.offload import slots
from qops.quantize.outputs import OutputHessian
from qops.quantize.replay import forward_replaced

_MIN_WEIGHT = 0.01  # of the mean. A token that no probe reached may still matter on other data
_ROWS = 256  # of logits at a time, as float32


class Sensitivity:
    """What the gradients say of one layer. It waits on the CPU."""

    def __init__(self, n: int) -> None:
        self.outputs = OutputHessian(n)
        # By batch and call, each token's squared gradient. Layers that take one input share one sum.
        self.energies: dict[int, list[Tensor]] = defaultdict(list)

    @functools.cached_property
    def mean(self) -> Tensor:
        return torch.cat([each for calls in self.energies.values() for each in calls]).mean()

    def weights(self, batch: int, call: int, tokens: int) -> Tensor | None:
        """What each token of a call counts for. None if it has other tokens by now, as an expert may."""
        calls = self.energies[batch]
        is_same = call < len(calls) and len(calls[call]) == tokens
        return calls[call] / self.mean + _MIN_WEIGHT if is_same else None


def measure(model: nn.Module, batches: Sequence[Batch], layers: Sequence[Layer]) -> dict[str, Sensitivity]:
    """By name, the layers that gradients reach from enough tokens. The model keeps no trace of them."""
    taps = _Taps()
    # Autograd refuses what was made under inference mode.
    made_there = [slot for _, slot in slots(model) if _is_inference_parameter(getattr(*slot))]
    with contextlib.ExitStack() as stack:
        stack.enter_context(trying({slot: _alias(getattr(*slot)) for slot in made_there}))
        # A block that runs twice would fill transformers' cache twice.
        for config in (getattr(module, "config", None) for module in model.modules()):
            if getattr(config, "use_cache", None) is True:
                stack.callback(setattr, config, "use_cache", True)
                config.use_cache = False  # type: ignore[union-attr]
        for layer in layers:
            for module in set(layer.modules.values()):
                hook = functools.partial(taps.attach, layer)
                stack.enter_context(module.register_forward_hook(hook, with_kwargs=True, prepend=True))
        for block in travellers(model):
            stack.enter_context(forward_replaced(block, functools.partial(_recomputed, block.forward)))
        for index, batch in enumerate(tqdm(batches, "Probing", unit="batch", delay=2, leave=False)):
            taps.run(model, batch, index)

    for name, found in taps.found.items():
        if not (found.mean.isfinite() and found.outputs.sums.isfinite().all()):
            raise ValueError(
                f"on the calibration data, the gradient at layer {name!r} is not finite: "
                "if the model's dtype is float16, try a wider one"
            )
    return {n: each for n, each in taps.found.items() if each.outputs.tokens >= MIN_TOKENS and each.mean > 0}


class _Taps:
    """Reads the gradients at the layers' outputs. No parameter's is computed."""

    def __init__(self) -> None:
        self.found: dict[str, Sensitivity] = {}
        self._anchor = torch.zeros((), device="cpu", requires_grad=True)  # every output depends on it
        self._energy_of = WeakIdKeyDictionary()  # by input
        self._batch: int | None = None  # None on the way back, when blocks run for a second time

    @torch.enable_grad()
    def run(self, model: Any, batch: Batch, index: int) -> None:
        is_language_model = hasattr(model, "can_generate") and model.can_generate()
        if "use_cache" in batch.kwargs:
            batch = batch._replace(kwargs=batch.kwargs | {"use_cache": False})
        self._batch, self._energy_of = index, WeakIdKeyDictionary()
        result = batch.feed(model)
        self._batch = None
        has_logits = isinstance(result, Mapping) and "logits" in result
        outputs = tree_leaves(result["logits"] if has_logits else result)
        outputs = [y for y in outputs if isinstance(y, Tensor) and y.requires_grad and y.ndim and y.numel()]
        probes = [_probe(y.detach(), batch, index, has_logits and is_language_model) for y in outputs]
        if outputs:
            torch.autograd.grad(outputs, self._anchor, probes, allow_unused=True)

    def attach(self, layer: Layer, _: nn.Module, args: tuple, kwargs: dict[str, Any], y: Any) -> Any:
        x, n = next(iter((*args, *kwargs.values())), None), layer.weight.shape[layer.transposed]
        if not (isinstance(x, Tensor) and isinstance(y, Tensor) and torch.is_grad_enabled()):
            return None
        if y.is_nested or y.shape[-1:] != (n,) or not y.numel():
            return None
        y = y + self._anchor
        if self._batch is not None:
            if layer.name not in self.found:
                self.found[layer.name] = Sensitivity(n)
            zeros = torch.zeros(y.numel() // n, dtype=torch.float32, device="cpu")
            if len(energy := self._energy_of.setdefault(x, zeros)) != len(zeros):
                energy = zeros
            self.found[layer.name].energies[self._batch].append(energy)
            y.register_hook(functools.partial(_count, self.found[layer.name].outputs, energy))
        return y


def _count(outputs: OutputHessian, energy: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None:
        g = gradient.reshape(len(energy), -1).float()
        energy += g.square().sum(1).cpu()
        outputs.add(g)


def _probe(y: Tensor, batch: Batch, seed: int, is_logits: bool) -> Tensor:
    """Noise whose covariance is the Hessian of the KL divergence, or else of the squared error."""
    generator = torch.Generator(y.device).manual_seed(seed)
    probe = torch.empty_like(y, memory_format=torch.contiguous_format)
    probe.bernoulli_(generator=generator).mul_(2).sub_(1)
    if is_logits:
        rows = (t.reshape(-1, y.shape[-1]).split(_ROWS) for t in (probe, y))
        for signs, logits in zip(*rows, strict=True):
            chances = logits.float().softmax(1)
            noise = chances.sqrt().mul_(signs)
            signs.copy_(noise.addcmul_(chances, noise.sum(1, keepdim=True), value=-1))
    return batch.tokens(probe).view_as(y)


def _recomputed(forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Keeps only a block's input for the way back. It gets a copy, which it is free to change."""
    return checkpoint(
        lambda *inputs: forward(*tree_map_only(Tensor, Tensor.clone, inputs), **kwargs),
        *args,
        use_reentrant=False,
    )


def _is_inference_parameter(t: Tensor) -> bool:
    return type(t) is nn.Parameter and not t.is_meta and t.is_inference()


def _alias(t: Tensor) -> Tensor:
    """An ordinary tensor on the same memory."""
    return t.new_empty(0).set_(t.untyped_storage(), t.storage_offset(), t.shape, t.stride())
