"""Other projects' quantizers. Each gives a model whose float weights lie on an integer grid."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from qops.quantize.configs import IntegerConfig
from qops.quantize.roles import is_conv1d
from qops.scheme import PER_CHANNEL


class Task(NamedTuple):
    """What every contender is given."""

    layers: Collection[str]  # the names of those to quantize
    config: IntegerConfig
    windows: Sequence[Tensor]  # of calibration text, each [1, tokens]
    tokenizer: Any


class Effort(NamedTuple):
    """How long the peers search. The defaults are their own."""

    steps: int = 200  # AutoRound's, for each block
    batch: int = 8  # windows in each of those
    grid: int = 20  # exponents that AWQ tries


def auto_round(model: Any, task: Task, effort: Effort) -> Any:
    from auto_round import AutoRound

    tuner = AutoRound(
        model,
        task.tokenizer,
        bits=task.config.bits,
        group_size=task.config.group_size,
        sym=task.config.symmetric,
        layer_config={name: {"bits": 16} for name in _spared(model, task)},
        dataset=list(task.windows),
        nsamples=len(task.windows),
        seqlen=task.windows[0].numel(),
        iters=effort.steps,
        batch_size=effort.batch,
        device_map=str(model.device),
        amp=model.dtype != torch.float32,
        enable_torch_compile=False,  # a compiler's own processes would escape the clock
        low_cpu_mem_usage=False,
    )
    return tuner.quantize()[0]


def gptq(model: Any, task: Task, _: Effort) -> Any:
    from llmcompressor.modifiers.gptq import GPTQModifier

    return _compress(model, task, [GPTQModifier(**_scheme(model, task))])


def awq(model: Any, task: Task, effort: Effort) -> Any:
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQMapping, AWQModifier

    # It has no table of GPT-2's norms and the layers that they feed.
    gpt2 = [AWQMapping("re:.*ln_1$", ["re:.*c_attn$"]), AWQMapping("re:.*ln_2$", ["re:.*c_fc$"])]
    scaling = AWQModifier(mappings=gpt2 if model.config.model_type == "gpt2" else None, n_grid=effort.grid)
    # It pins memory, which raises where there is no GPU.
    unpinned = mock.patch("llmcompressor.pipelines.cache.IntermediatesCache.pin_memory")
    with unpinned if model.device.type == "cpu" else contextlib.nullcontext():
        return _compress(model, task, [scaling, QuantizationModifier(**_scheme(model, task))])


def _scheme(model: nn.Module, task: Task) -> dict[str, Any]:
    groups = {"strategy": "group", "group_size": task.config.group_size}
    weights: dict[str, Any] = {
        "num_bits": task.config.bits,
        "type": "int",
        "symmetric": task.config.symmetric,
    }
    weights |= {"strategy": "channel"} if task.config.group_size == PER_CHANNEL else groups
    group = {"targets": ["Linear"], "weights": weights}
    return {"config_groups": {"group_0": group}, "ignore": _spared(model, task)}


def _compress(model: Any, task: Task, recipe: list[Any]) -> Any:
    from compressed_tensors.quantization import fake_quantize
    from llmcompressor import oneshot

    samples: Any = [{"input_ids": window[0]} for window in task.windows]
    oneshot(model, processor=task.tokenizer, dataset=torch.utils.data.DataLoader(samples), recipe=recipe)
    # Its layers round their weights anew in every call.
    for layer in map(model.get_submodule, task.layers):
        tables = layer.weight_scale, getattr(layer, "weight_zero_point", None)
        layer.weight.data.copy_(fake_quantize(layer.weight, *tables, layer.quantization_scheme.weights))
    return model


def _spared(model: nn.Module, task: Task) -> list[str]:
    return [name for name, m in model.named_modules() if isinstance(m, nn.Linear) and name not in task.layers]


class Peer(NamedTuple):
    package: str
    module: str
    quantize: Callable[[Any, Task, Effort], Any]


PEERS = {
    "auto-round": Peer("auto-round", "auto_round", auto_round),
    "gptq": Peer("llmcompressor", "llmcompressor", gptq),
    "awq": Peer("llmcompressor", "llmcompressor", awq),
}


def with_linear_layers(model: Any) -> Any:
    """Makes `nn.Linear`s of GPT-2's `Conv1D`s, which llm-compressor passes over."""
    for name, module in list(model.named_modules()):
        if is_conv1d(module):
            linear = nn.Linear(module.nx, module.nf, device="meta")
            linear.weight, linear.bias = nn.Parameter(module.weight.T.contiguous()), module.bias
            model.set_submodule(name, linear)
    return model


def check_grid(model: nn.Module, task: Task, peer: str) -> None:
    """A peer that leaves a layer in float, or takes finer groups, would win unfairly."""
    size: Any = task.config.group_size
    for name in task.layers:
        w = model.get_parameter(f"{name}.weight")
        for group in (w,) if size == PER_CHANNEL else w.split(size, dim=1):
            levels = int(group.sort().values.diff().count_nonzero(1).max()) + 1
            if levels > 1 << task.config.bits:
                raise RuntimeError(f"{peer} left {levels} different values in a group of layer {name!r}")
