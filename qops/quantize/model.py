"""Quantizes a model in place."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from qops.quantize.calibration import calibrate
from qops.quantize.edits import Edits, commit
from qops.quantize.experts import attach_experts, detach_experts
from qops.quantize.ferry import Ferry
from qops.quantize.layers import Configs, Filter, Layer, Stack, choose
from qops.quantize.offload import Homes, slots
from qops.quantize.report import Report
from qops.quantize.sampling import can_write
from qops.quantize.siblings import share_global_scales
from qops.quantize.targets import WeightOnly
from qops.scheme import PER_CHANNEL
from qops.tensor import MarlinQTensor

_SECONDS_BEFORE_PROGRESS = 2
_ADVICE = 'For a better model of the same size, pass calibration="self". It needs no data.'


def quantize_model(
    model: nn.Module,
    config: Configs,
    filter_fn: Filter | None = None,
    calibration: Iterable[Any] | None = None,
    when_smoothed: Callable[[nn.Module], None] | None = None,
    device: torch.device | str | int | None = None,
    thorough: bool = False,
) -> Report:
    """`qops.quantize_`, without what it adds for transformers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, got {type(model).__name__}")
    if thorough and calibration is None:
        raise ValueError('thorough=True is a way to calibrate: pass calibration="self", or data')
    layers, stacks, reasons = choose(model, config, filter_fn)
    skipped = {name: str(why) for name, why in reasons.items()}
    homes = Homes(model)
    # A tensor's device has the index that "cuda" leaves out, and making one shows at once that it exists.
    device = homes.device if device is None else device
    device = None if device is None else torch.empty(0, device=device).device
    if calibration is not None:
        layers = [replace(layer, config=layer.config.with_input_peak(0)) for layer in layers]
    # Each float weight is freed as it is replaced, so nothing can be undone: refuse first.
    for layer in *layers, *stacks:
        name = f"the weight of layer {layer.name!r}" if layer.name else "the model's weight"
        layer.check(homes.read(layer.slots[0]), name)
    layers = [*share_global_scales(layers, lambda layer: homes.read(layer.slots[0])), *stacks]

    skipped |= {n: "already quantized" for n, w in _weights(model).items() if isinstance(w, MarlinQTensor)}
    bytes_before = model_bytes(model)
    smoothed: dict[str, bool] = {}
    notes: dict[str, str] = {}
    with tqdm(
        desc="Quantizing" if calibration is None else "Calibrating",
        total=len(layers),
        unit="layer",
        miniters=0,  # the clock runs on through a long pass over the data
        delay=_SECONDS_BEFORE_PROGRESS,
        leave=False,
    ) as progress:
        try:
            if calibration is not None:
                ferry = Ferry(model, homes, device)
                smoothed, notes = calibrate(ferry, layers, calibration, progress.update, thorough)
            else:
                _round(layers, homes, device, progress.update)
        finally:  # what an interrupt leaves must run
            attach_experts(model)
    if when_smoothed and any(smoothed.values()):
        when_smoothed(model)
    methods = {name: "smoothed, calibrated" if was else "calibrated" for name, was in smoothed.items()}
    quantized = {
        name: ", ".join(filter(None, (_describe(layer), methods.get(layer.name))))
        for layer in layers
        for name in layer.modules
    }
    sizes = {name: _bytes(w) for name, w in _weights(model).items() if name in quantized or name in skipped}
    could_gain = calibration is None and can_write(model) and any(_bits(each.weight) < 8 for each in layers)
    return Report(quantized, skipped, sizes, bytes_before, model_bytes(model), notes, _ADVICE * could_gain)


def _round(
    layers: list[Layer], homes: Homes, device: torch.device | None, advance: Callable[[], object]
) -> None:
    edits: Edits = {}
    for layer in layers:
        slot = layer.slots[0]
        if isinstance(layer, Stack):
            edits[slot] = layer.quantize_whole(homes.read(slot), device)
            if len(edits) == len(layer.experts.form.names):  # a module's two change as one
                commit(edits, homes)
                edits = {}
        else:
            homes.write(layer.slots, quantize_weight(homes.read(slot, device), layer))
        advance()


# A model that was quantized under inference mode must still be able to load weights and to train adapters.
@torch.inference_mode(False)
def quantize_weight(w: Tensor, layer: Layer) -> nn.Parameter:
    """The parameter that takes the place of `w` in `layer`."""
    w = w.detach()
    quantized = MarlinQTensor.from_float(w.t() if layer.transposed else w, layer.config)
    return nn.Parameter(quantized.t() if layer.transposed else quantized, requires_grad=False)


@torch.inference_mode(False)
def dequantize_model(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Makes every quantized weight dense. Each is frozen if the model's first float parameter is."""
    homes, tied = Homes(model), defaultdict(list)
    for _, slot in slots(model):
        if isinstance(w := getattr(*slot), MarlinQTensor):
            tied[id(w)].append(slot)
    trains = next((w.requires_grad for w in model.parameters() if not isinstance(w, MarlinQTensor)), True)
    for targets in tied.values():
        homes.write(targets, homes.read(targets[0]).to(dtype).dequantize().contiguous(), trains)
    detach_experts(model)
    if dtype is not None:
        nn.Module.to(model, dtype)


def model_bytes(model: nn.Module) -> int:
    """The memory of all parameters and buffers, counting tied ones once."""
    return sum(map(_bytes, itertools.chain(model.parameters(), model.buffers())))


def _bytes(t: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(t) else t.nbytes


def _weights(model: nn.Module) -> dict[str, Tensor]:
    """Parameters by the names that a report gives them."""
    parameters = model.named_parameters(remove_duplicate=False)
    return {f".{name}".removesuffix(".weight")[1:]: w for name, w in parameters}


def _bits(w: Tensor) -> int:
    assert isinstance(w, MarlinQTensor)
    return w.scheme.type.bits


def _describe(layer: Layer) -> str:
    w = layer.weight
    assert isinstance(w, MarlinQTensor)
    size = w.scheme.group_size
    groups = "per channel" if size == PER_CHANNEL else f"groups of {size}"
    activations = f", {w.scheme.describe_activations()}" if w.scheme.activations else ""
    if isinstance(layer.config, WeightOnly):
        activations = ", float activations (experts take no 8-bit ones)"
    return f"{w.scheme.weight_type}, {groups}{', zero points' * (w.packed.zeros is not None)}{activations}"
