"""Calibrated quantization of a model, one stage at a time. The model changes only once all of it is done."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qops.backends.switch import Switch
from qops.quantize import gptq, outputs, sampling, sensitivity
from qops.quantize.batches import read_batches
from qops.quantize.edits import Edits, commit, trying
from qops.quantize.experts.calibration import Routed, Starved
from qops.quantize.ferry import Ferry
from qops.quantize.hessian import MIN_TOKENS
from qops.quantize.layers import Layer, Stack
from qops.quantize.offload import slots
from qops.quantize.replay import Replay, find_blocks
from qops.quantize.smoothing import find_tied, smooth
from qops.quantize.stage import Input, Stage
from qops.scheme import PlainWeight
from qops.tensor import from_plain

_EMBEDDING = "an embedding shares its weight, so it is rounded to nearest"
_UNREACHED = "the data never reached it, so it is rounded to nearest"
_TOO_FEW = f"it saw under {MIN_TOKENS} distinct tokens, so it is rounded to nearest"
_FAINT = "its inputs are too small to square in float32, so it is rounded to nearest"
_SINGULAR = "its Hessian was singular, and is damped: more varied data would do better"
_NO_GRADIENT = f"gradients reached under {MIN_TOKENS} of its tokens, so it is calibrated without them"


# A model that was quantized under inference mode must still be able to load weights and to train adapters.
@torch.inference_mode(False)
@torch.no_grad()
def calibrate(
    ferry: Ferry,
    layers: Sequence[Layer],
    data: Iterable[Any],
    advance: Callable[[int], object],
    thorough: bool,
) -> tuple[dict[str, bool], dict[str, str]]:
    """Quantizes `layers`. Gives, by name, whether a layer was smoothed too, and where data fell short."""
    model = ferry.model
    for layer in layers:
        if layer.weight.is_meta and not ferry.homes.is_offloaded(layer.slots[0]):
            raise ValueError(f"layer {layer.name!r} is on the meta device, and calibration has to run it")
    batches = read_batches(_own_text(ferry, layers, data) if isinstance(data, str) else data, ferry.device)
    job = _Job(Replay(model, batches, find_blocks(model, layers)), ferry, layers, advance)
    try:
        with _evaluating(model), ferry.running():
            job.run(thorough)
    except BaseException as error:
        if sys.version_info >= (3, 11):
            error.add_note(
                f"Calibration stopped with {len(job.pending)} layers to go. The model is unchanged."
            )
        raise
    short = _UNREACHED, _TOO_FEW, _FAINT
    if starved := [name for name, note in job.notes.items() if note in short or isinstance(note, Starved)]:
        warnings.warn(
            f"{len(starved)} of {len(layers)} layers could not be calibrated, "
            f"such as {starved[0]!r}: {job.notes[starved[0]]}",
            stacklevel=6,
        )
    del job.replay
    commit(job.results, ferry.homes)
    return job.smoothed, {
        layer.name: str(job.notes[layer.name]) for layer in layers if layer.name in job.notes
    }


def _own_text(ferry: Ferry, layers: Sequence[Layer], name: str) -> list[Tensor]:
    if name != sampling.SELF:
        raise TypeError(
            f'calibration must be "{sampling.SELF}" or tokenized inputs, got the str {name!r:.40}'
        )
    sampling.check_can_write(ferry.model)
    with _evaluating(ferry.model), ferry.running():
        return sampling.write_text(ferry.model, sampling.text_shape(ferry.model, layers), ferry.device)


def _force_eager(forced: bool) -> None:
    _stance.close()
    if forced:
        _stance.enter_context(torch.compiler.set_stance("force_eager"))


# The stance is the whole process's, and two threads may calibrate at once.
_stance, _eager = contextlib.ExitStack(), Switch(False, _force_eager)


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout, no updates of running statistics, and no compilation of our hooks."""
    modes = {module: module.training for module in model.modules()}
    may_compile = "torch._dynamo" in sys.modules
    try:
        model.eval()
        with _eager.set(True) if may_compile else contextlib.nullcontext():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


class _Job:
    def __init__(
        self, replay: Replay, ferry: Ferry, layers: Sequence[Layer], advance: Callable[[int], object]
    ) -> None:
        self.replay, self.ferry, self.advance = replay, ferry, advance
        self.tied = find_tied(replay.model)
        self.pending = {layer.name: layer for layer in layers}
        self.results: Edits = {}  # on the CPU, since the device may hold the whole float model
        self.latest: Edits = {}  # the last stage's results in float, which make the next stage's inputs
        self.smoothed: dict[str, bool] = {}
        self.notes: dict[str, str] = {}
        self.sensitivities: dict[str, sensitivity.Sensitivity] = {}

    def run(self, thorough: bool) -> None:
        # The head's inputs say nothing of which errors its embedding can bear.
        self._round(
            _EMBEDDING, lambda layer: any(isinstance(m, nn.Embedding) for m in layer.modules.values())
        )
        if thorough:
            self._probe([layer for layer in self.pending.values() if not isinstance(layer, Stack)])
        while self.pending:
            self._finish(self._gather())

    def _probe(self, layers: Sequence[Layer]) -> None:
        if layers:
            self.sensitivities = sensitivity.measure(self.replay.model, self.replay.batches, layers)
            self.notes |= {each.name: _NO_GRADIENT for each in layers if each.name not in self.sensitivities}
            self.ferry.unload()

    def _gather(self) -> Stage:
        waiting = {layer.module for layer in self.pending.values()}
        self.replay.done = {block for block in self.replay.blocks if waiting.isdisjoint(block.modules())}
        latest, self.latest = self.latest, {}
        with trying(latest):
            try:
                return Stage(self.replay, self.pending.values(), self.sensitivities, lambda: self.advance(0))
            except Exception:
                if not self.replay.done:
                    raise
            # A block may need more than the output of the one before it. If not, the error will come again.
            self.replay = Replay(self.replay.model, self.replay.batches, {})
            return Stage(self.replay, self.pending.values(), self.sensitivities, lambda: self.advance(0))

    def _finish(self, stage: Stage) -> None:
        is_last = stage.block is None and not stage.inputs and not stage.routed
        with self.ferry.holding(slot for module in stage.modules() for _, slot in slots(module)):
            self.latest = smooth(stage, self.tied)
        self.ferry.unload()
        # Norms and biases. The weights among them are about to be rounded.
        self.results |= {key: value.cpu() for key, value in self.latest.items() if value.ndim == 1}
        divisors = {input.source: input.divisors for input in stage.inputs if input.divisors is not None}
        for name, found in self.sensitivities.items():
            if name in self.pending and (module := self.pending[name].module) in divisors:
                found.outputs.divide_outputs(divisors[module])
        while stage.inputs:
            self._solve(stage.inputs.pop(0))
        while stage.routed:
            self._solve_experts(stage.routed.popitem()[1])
        if is_last or (stage.block is not None and not stage.is_full):
            self._round(_UNREACHED, lambda layer: stage.contains(layer.module))

    def _solve(self, input: Input) -> None:
        hessian, names = input.hessian, {layer.name for layer in input.layers}
        if (is_few := hessian.tokens < MIN_TOKENS) or hessian.is_faint():
            self._round(_TOO_FEW if is_few else _FAINT, lambda layer: layer.name in names)
            return
        for layer in input.layers:
            self.smoothed[layer.name] = (layer.module, "weight") in self.latest
        if hessian.is_singular():
            self.notes |= dict.fromkeys(names, _SINGULAR)
        found = {name: self.sensitivities.pop(name).outputs for name in names & self.sensitivities.keys()}
        importance, factor = hessian.shrunk() if found else (hessian.importance(), hessian.factor())
        del hessian.sums  # the largest thing here, beside its factor
        alike, peak = defaultdict(list), hessian.peaks.max().item()
        for layer in input.layers:
            alike[layer.config.with_input_peak(peak), layer.name in found].append(layer)
        for (config, has_gradients), layers in alike.items():
            weights = [self._weight(layer) for layer in layers]
            rounded = [config.quantize(w, importance) for w in weights]
            if has_gradients:
                refined = outputs.refine(weights, rounded, factor, [found[layer.name] for layer in layers])
            else:
                refined = gptq.refine(weights, rounded, factor)
            for layer, plain in zip(layers, refined, strict=True):
                self._keep(layer, plain)

    def _solve_experts(self, routed: Routed) -> None:
        for stack, w, note in routed.solve(self._read, lambda: self.advance(0)):
            self.smoothed[stack.name] = False
            self.notes |= {stack.name: note} if note else {}
            self._store(stack, w)

    def _round(self, why: str, applies: Callable[[Layer], bool]) -> None:
        for layer in list(filter(applies, self.pending.values())):
            self.notes[layer.name] = why
            if isinstance(layer, Stack):
                self._store(layer, layer.quantize_whole(self._read(layer, layer.attribute)), runs=False)
            else:
                self._keep(layer, layer.config.quantize(self._weight(layer)), runs=why in (_TOO_FEW, _FAINT))

    def _read(self, layer: Layer, attribute: str) -> Tensor:
        return self.ferry.homes.read((layer.module, attribute), self.ferry.device)

    def _weight(self, layer: Layer) -> Tensor:
        slot = layer.module, "weight"
        w = self.latest[slot] if slot in self.latest else self.ferry.homes.read(slot, self.ferry.device)
        return w.T if layer.transposed else w

    def _keep(self, layer: Layer, plain: PlainWeight, runs: bool = True) -> None:
        w: Tensor = from_plain(plain, layer.weight.dtype)
        self._store(layer, w.t() if layer.transposed else w, runs)

    def _store(self, layer: Layer, w: Tensor, runs: bool = True) -> None:
        del self.pending[layer.name]
        self.results |= dict.fromkeys(layer.slots, w.cpu())
        if runs and self.pending:
            self.latest |= dict.fromkeys(layer.slots, layer.dense(w))
        self.advance(1)
