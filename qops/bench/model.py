"""Times decode steps and prefills of a whole model, and checks their logits."""

from __future__ import annotations

import copy
import functools
import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import StaticCache

import qops
from qops.bench import llama, peers, timing
from qops.bench.contenders import Kernel, Layer
from qops.bench.shapes import Architecture
from qops.bench.turns import TURN, Job
from qops.generation.decoding import cache_keyword

DTYPE = torch.bfloat16
CONTENDERS = ("bf16", "tinygemm", "qops", "qops-head8", "qops-unfused")
WHOLE, BLOCKS, EAGER = "compiled", "compiled by block", "eager"
_GROUP_SIZE = 128
_SLACK_BYTES = 3 << 29  # a process's CUDA context, its activations and the reference's block


class Case(NamedTuple):
    batch: int
    tokens: int  # of each sequence: one for a decode step

    def __str__(self) -> str:
        return f"decode-{self.batch}" if self.tokens == 1 else f"prefill-{self.tokens}"

    @property
    def context(self) -> int:
        return llama.CONTEXT if self.tokens == 1 else self.tokens


class Row(NamedTuple):
    contender: str
    mode: str
    case: Case
    ms: float
    error: float  # the worst sequence's logits against the reference's, as a share of their norm


class QuantizeCost(NamedTuple):
    seconds: float
    extra_bytes: int | None  # the peak above the float model, which only a GPU tracks


class Profile(NamedTuple):
    text: str


class KernelLinear(nn.Module):
    """A peer's kernel in the place of an `nn.Linear`."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.call = kernel.call
        self.packed, self.scales = (nn.Parameter(t, requires_grad=False) for t in kernel.operands)

    def forward(self, x: Tensor) -> Tensor:
        return self.call(x.flatten(0, -2), self.packed, self.scales).unflatten(0, x.shape[:-1])


@dataclass(frozen=True)
class Bench:
    sizes: Architecture
    device: torch.device

    @property
    def tolerance(self) -> float:
        """The largest error of a `Row` that rounding explains. Each block adds its own, at random."""
        return 6 * torch.finfo(DTYPE).eps * self.sizes.num_hidden_layers**0.5

    def jobs(self, contenders: Sequence[str], runs: Sequence[tuple[str, Case]]) -> list[Job]:
        """Compiling a whole model is slow, so each such run is a job, and comes first."""
        groups = [[run] for run in runs if run[0] == WHOLE] + [[run for run in runs if run[0] != WHOLE]]
        return [
            Job(
                name,
                functools.partial(self._measure, name, group),
                self._bytes(name, group),
                _queued_seconds(name, group),
            )
            for group in filter(None, groups)
            for name in contenders
        ]

    def profile_job(self, case: Case) -> Job:
        """It must come last: the profiler makes every later launch in its process slower."""
        runs = [(WHOLE, case)]
        return Job("profile", functools.partial(self._measure, "qops", runs, True), self._bytes("qops", runs))

    def quantize_job(self) -> Job:
        return Job("quantize_", self._quantize, self._bytes("bf16", []))

    def _bytes(self, contender: str, runs: Sequence[tuple[str, Case]]) -> int:
        sizes, places = self.sizes, max((case.batch * case.context for _, case in runs), default=0)
        weights = sum(k * n for k, n in sizes.layers) * (2 if contender == "bf16" else 0.54)
        cache = 4 * places * sizes.num_key_value_heads * sizes.head_dim
        vocabulary = sizes.vocab_size * sizes.hidden_size * (6 if contender == "qops-head8" else 4)
        return int(sizes.num_hidden_layers * (weights + cache)) + vocabulary + _SLACK_BYTES

    def _float_block(self) -> Any:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        torch.manual_seed(0)
        return llama.one_block(self.sizes, self.device, DTYPE)

    def _quantize(self) -> Iterator[QuantizeCost | None]:
        model = self._float_block()
        qops.quantize_(copy.deepcopy(model.model.layers[0]), qops.marlin_int4())  # loads PyTorch's kernels
        llama.repeat_block(model, self.sizes.num_hidden_layers)
        yield TURN
        if on_gpu := self.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated() if on_gpu else 0, time.perf_counter()
        qops.quantize_(model, qops.marlin_int4())
        if on_gpu:
            torch.cuda.synchronize()
        extra = torch.cuda.max_memory_allocated() - before if on_gpu else None
        yield QuantizeCost(time.perf_counter() - start, extra)

    @torch.no_grad()
    def _measure(
        self, contender: str, runs: Sequence[tuple[str, Case]], profile: bool = False
    ) -> Iterator[Row | Profile | None]:
        reference = self._float_block()
        model = _convert(reference, contender)
        llama.repeat_block(reference, self.sizes.num_hidden_layers, share_weights=True)
        llama.repeat_block(model, self.sizes.num_hidden_layers)
        for mode, case in runs:
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()  # for the other jobs
            with mock.patch.dict(os.environ, {"QOPS_FUSION": "0"} if contender == "qops-unfused" else {}):
                yield from self._run(contender, mode, case, model, reference, profile)

    def _run(
        self, contender: str, mode: str, case: Case, model: Any, reference: Any, profile: bool
    ) -> Iterator[Row | Profile | None]:
        feed = _feeder(model, case)
        expected = feed(reference).float()
        step = functools.partial(feed, _in_mode(model, mode))
        step()  # compiles

        yield TURN
        if profile:
            yield Profile(f"{contender}, {mode}, {case}\n{_profile(step, self.device)}\n")
            return
        if mode != EAGER and case.tokens == 1:
            us, logits = timing.measure([step], self.device)
        else:
            us, logits = timing.wall_clock(step, self.device)
        error = ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
        yield Row(contender, mode, case, us / 1e3, error)


def _queued_seconds(contender: str, runs: Sequence[tuple[str, Case]]) -> float:
    """A generous bound on one step. tinygemm takes half a millisecond for each token of an 8B model."""
    return 0.1 + max(case.batch * case.tokens for _, case in runs) * (
        1e-3 if contender == "tinygemm" else 1e-4
    )


def _convert(reference: Any, contender: str) -> Any:
    """The contender's model. The block of `reference` is left with its weights, dequantized."""
    model = copy.deepcopy(reference, {id(w): w for w in reference.parameters()})
    linears = {name: m for name, m in reference.model.named_modules() if isinstance(m, nn.Linear)}
    if contender == "tinygemm":
        for name, linear in linears.items():
            kernel = peers.tinygemm(Layer(linear.weight.data, (), _GROUP_SIZE))
            model.model.set_submodule(name, KernelLinear(kernel))
            linear.weight = nn.Parameter(kernel.reference.to(DTYPE))
    elif contender != "bf16":
        head = qops.marlin_int8() if contender == "qops-head8" else None
        qops.quantize_(model, {"lm_head": head, "*": qops.marlin_int4()})
        for name, linear in linears.items():
            linear.weight = nn.Parameter(model.model.get_submodule(name).weight.dequantize())
    return model


def _feeder(model: Any, case: Case) -> Callable[[Any], Tensor]:
    """A function that runs a model on the case's tokens, which fill the last places of a static cache."""
    config, keyword = model.config, cache_keyword(model)
    ids = torch.randint(config.vocab_size, (case.batch, case.tokens), device=model.device)
    cache: Any = StaticCache(config, max_cache_len=case.context)
    cache.early_initialization(case.batch, config.num_key_value_heads, config.head_dim, DTYPE, model.device)
    for layer in cache.layers:
        layer.keys.normal_()
        layer.values.normal_()
        layer.cumulative_length.fill_(case.context - case.tokens)
    lengths = [layer.cumulative_length for layer in cache.layers]

    def feed(network: Any) -> Tensor:
        logits = network(input_ids=ids, use_cache=True, logits_to_keep=1, **{keyword: cache}).logits
        # The cache counts on the device, so a graph's replays would overrun it. This is one small kernel.
        torch._foreach_sub_(lengths, case.tokens)
        return logits

    return feed


def _in_mode(model: Any, mode: str) -> Any:
    if mode != BLOCKS:
        return model if mode == EAGER else torch.compile(model)
    # One compilation serves all blocks if none knows its place, so each is handed its own part of the cache.
    keyword = cache_keyword(model)
    twin = copy.deepcopy(model, {id(w): w for w in model.parameters()})
    compiled = torch.compile(lambda block, *args, **kwargs: type(block).forward(block, *args, **kwargs))

    def forward(block: nn.Module, index: int, *args: Any, **kwargs: Any) -> Tensor:
        return compiled(block, *args, **kwargs | {keyword: kwargs[keyword].layers[index]})

    for index, block in enumerate(twin.model.layers):
        block.self_attn.layer_idx = 0
        block.forward = functools.partial(forward, block, index)
    return twin


def _profile(step: timing.Call, device: torch.device) -> str:
    """One step's time by kernel, outside any CUDA graph."""
    kinds, on_gpu = torch.profiler.ProfilerActivity, device.type == "cuda"
    with torch.profiler.profile(activities=[kinds.CUDA if on_gpu else kinds.CPU]) as profiler:
        step().cpu()
    order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    return profiler.key_averages().table(sort_by=order, row_limit=40, max_name_column_width=120)
