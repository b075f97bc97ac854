"""Times a whole model in each of the calls that users make, and checks its logits."""

from __future__ import annotations

import copy
import functools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import qops
from qops.bench import answers, calls, llama, peers
from qops.bench.calls import CALLS, Case
from qops.bench.contenders import Kernel, Layer
from qops.bench.results import write_csv
from qops.bench.shapes import Architecture
from qops.bench.table import markdown
from qops.bench.workers import Crash, Job
from qops.quantize.model import model_bytes
from qops.quantize.offload import slots

DTYPE = torch.bfloat16
CONTENDERS = ("bf16", "tinygemm", "qops", "qops-head8", "qops-unfused")
_RIVALS = ("bf16", "tinygemm")
_GROUP_SIZE = 128
_SAMPLES = 3


class Run(NamedTuple):
    mode: str
    case: Case
    whole: bool  # whether the whole model is compiled

    def __str__(self) -> str:
        if self.case.tokens == 1:
            return f"{self.case}, {CALLS[self.mode].label}"
        return f"{self.case}, {self.mode}{' by block' * (self.mode == 'compiled' and not self.whole)}"


class Row(NamedTuple):
    model: str
    contender: str
    mode: str
    case: Case
    ms: float
    error: float  # see `answers.error_of`
    first_call_s: float


class Note(NamedTuple):
    text: str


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


def runs_of(modes: Sequence[str], cases: Sequence[Case], whole: Sequence[Case]) -> list[Run]:
    """Only the `whole` cases get the calls that compile all blocks. The others compile one."""
    runs = []
    for case in cases:
        for mode in modes:
            if case.tokens > 1:
                runs += [Run(mode, case, mode == "compiled" and case in whole)] * (
                    mode in ("compiled", "eager")
                )
            elif case in whole or not CALLS[mode].compiles_all:
                runs.append(Run(mode, case, CALLS[mode].compiles_all))
            elif mode == "compiled":
                runs.append(Run("generate", case, False))
    return list(dict.fromkeys(runs))


@dataclass(frozen=True)
class Bench:
    name: str
    sizes: Architecture
    device: torch.device

    @property
    def tolerance(self) -> float:
        """The largest error of a `Row` that rounding explains. Each block adds its own, at random."""
        return 6 * torch.finfo(DTYPE).eps * self.sizes.num_hidden_layers**0.5

    def jobs(self, contenders: Sequence[str], runs: Sequence[Run]) -> list[Job]:
        """Runs share a job where they share a compilation."""
        groups: dict[Any, list[Run]] = {}
        for run in runs:
            mode = "compiled" if run.mode == "plain" else run.mode
            groups.setdefault((mode, run.case) if run.whole else None, []).append(run)
        return [
            Job(name, functools.partial(self._prepare, name, group))
            for group in groups.values()
            for name in contenders
            if not (name == "tinygemm" and self.sizes.num_experts)  # it has no kernel for experts
        ]

    def profile_job(self, run: Run) -> Job:
        """It must come last: the profiler makes every later launch in its process slower."""
        return Job("profile", functools.partial(self._prepare, "qops", [run], profile=True))

    def quantize_job(self) -> Job:
        return Job("quantize_", self._prepare_to_quantize)

    def _float_block(self) -> Any:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        torch.manual_seed(0)
        return llama.one_block(self.sizes, self.device, DTYPE)

    def _prepare_to_quantize(self) -> Callable[[], list[Note]]:
        model = self._float_block()
        qops.quantize_(copy.deepcopy(model.model.layers[0]), qops.marlin_int4())  # loads PyTorch's kernels
        return functools.partial(self._quantize, model)

    def _quantize(self, model: Any) -> list[Note]:
        llama.repeat_block(model, self.sizes.num_hidden_layers)
        if on_gpu := self.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated() if on_gpu else 0, time.perf_counter()
        qops.quantize_(model, qops.marlin_int4())
        peak = ""
        if on_gpu:
            torch.cuda.synchronize()
            extra = torch.cuda.max_memory_allocated() - before
            peak = f", and at most {extra / 1e6:,.0f} MB beyond the float model"
        return [
            Note(f"{self.name}: quantize_ with marlin_int4() took {time.perf_counter() - start:.2f} s{peak}.")
        ]

    def _prepare(self, contender: str, runs: Sequence[Run], profile: bool = False) -> Callable[[], list[Any]]:
        """Until their turn comes, the blocks share their memory, so that many jobs fit on one GPU."""
        torch.compiler.reset()
        reference = self._float_block()
        model = _convert(reference, contender)
        for each in reference, model:
            llama.repeat_block(each, self.sizes.num_hidden_layers, share_memory=True)
        fusion = mock.patch.dict(os.environ, {"QOPS_FUSION": "0"} if contender == "qops-unfused" else {})
        timers = []
        for run in runs:
            twin, start = _twin(model) if run.case.tokens > 1 else model, time.perf_counter()
            with fusion, torch.no_grad():
                timer = _timer(twin, run)
                if run.mode != "eager":
                    timer()
            timers.append((run, timer, time.perf_counter() - start))
        torch.cuda.empty_cache()

        def measure() -> list[Any]:
            llama.unshare_memory(model)
            results: list[Any] = [
                Note(f"{self.name}, {contender}: the weights take {model_bytes(model) / 1e6:,.1f} MB.")
            ]
            for run, timer, first_call in timers:
                with fusion, torch.no_grad():
                    timer()
                    if profile:
                        results.append(
                            Profile(f"{self.name}, {contender}, {run}\n{_profile(timer, self.device)}\n")
                        )
                        continue
                    samples = [timer() for _ in range(_SAMPLES)]
                    error = answers.error_of(samples[-1].logits, samples[-1].expect(reference).float())
                ms = statistics.median(sample.ms for sample in samples)
                results.append(Row(self.name, contender, run.mode, run.case, ms, error, first_call))
            return results

        return measure


def _timer(model: Any, run: Run) -> calls.Timer:
    if run.case.tokens == 1:
        return CALLS[run.mode].decoding(model, run.case)
    return calls.prefilling(
        model, run.case, None if run.mode == "eager" else "model" if run.whole else "blocks"
    )


def _twin(model: Any) -> Any:
    """Other modules, with the same parameters."""
    return copy.deepcopy(model, {id(w): w for w in model.parameters()})


def _convert(reference: Any, contender: str) -> Any:
    """The contender's model. The block of `reference` is left with its weights, dequantized."""
    model = _twin(reference)
    linears = {name: m for name, m in reference.model.named_modules() if isinstance(m, nn.Linear)}
    if contender == "tinygemm":
        for name, linear in linears.items():
            kernel = peers.tinygemm(Layer(linear.weight.data, (), _GROUP_SIZE))
            model.model.set_submodule(name, KernelLinear(kernel))
            linear.weight = nn.Parameter(kernel.reference.to(DTYPE))
    elif contender != "bf16":
        head = qops.marlin_int8() if contender == "qops-head8" else None
        qops.quantize_(model, {"lm_head": head, "*": qops.marlin_int4()})
        for name, slot in slots(reference.model):
            if isinstance(w := model.model.get_parameter_or_buffer(name), qops.MarlinQTensor):
                setattr(*slot, nn.Parameter(w.dequantize()))
    return model


def _profile(timer: calls.Timer, device: torch.device) -> str:
    kinds, on_gpu = torch.profiler.ProfilerActivity, device.type == "cuda"
    with torch.profiler.profile(activities=[kinds.CUDA if on_gpu else kinds.CPU]) as profiler:
        timer()
    order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    return profiler.key_averages().table(sort_by=order, row_limit=40, max_name_column_width=120)


@dataclass
class Report:
    benches: Sequence[Bench]
    contenders: Sequence[str]
    runs: Sequence[Run]
    device: str
    notes: list[str]
    rows: list[Row] = field(default_factory=list)
    profiles: str = ""
    failed: set[str] = field(default_factory=set)

    def add(self, result: Row | Note | Profile | Crash) -> str:
        """Returns a line about it."""
        if isinstance(result, Profile):
            self.profiles += result.text
            return "Profiled."
        if isinstance(result, Note):
            self.notes += [result.text] * (result.text not in self.notes)
            return result.text
        if isinstance(result, Crash):
            self.failed.add(result.job)
            self.notes.append(f"FAILED: {result.job}: {result.cause}")
        else:
            label = f"{result.model}, {result.contender}, {result.mode}, {result.case}"
            if result.error <= next(bench.tolerance for bench in self.benches if bench.name == result.model):
                self.rows.append(result)
                first = f"first call {result.first_call_s:.1f} s"
                return f"{label}: {result.ms:.3f} ms, error {result.error:.2g}, {first}"
            self.failed.add(result.contender)
            self.notes.append(f"WRONG: {label}, error {result.error:.2g}")
        return self.notes[-1]

    def write(self, folder: Path) -> None:
        (folder / "model.md").write_text(str(self), encoding="utf-8")
        write_csv(self.rows, folder / "model.csv", Row._fields)
        if self.profiles:
            (folder / "profile.txt").write_text(self.profiles, encoding="utf-8")

    def __str__(self) -> str:
        return "".join(map(self._table, self.benches)) + "".join(f"- {note}\n" for note in self.notes)

    def _table(self, bench: Bench) -> str:
        """A line for each run: every contender's milliseconds, then the speed-ups of qops."""
        names, lines = self.contenders, []
        rivals = [name for name in _RIVALS if name in names and "qops" in names]
        for run in self.runs:
            place = bench.name, run.mode, run.case
            ms = {row.contender: row.ms for row in self.rows if (row.model, row.mode, row.case) == place}
            times = [f"{ms[name]:.3f}" if name in ms else "-" for name in names]
            gains = [
                f"{ms[name] / ms['qops']:.2f}x" if ms.keys() >= {name, "qops"} else "-" for name in rivals
            ]
            lines.append([str(run), *times, *gains])
        title = f"{bench.name}, {bench.sizes.num_hidden_layers} blocks, bfloat16, {self.device}"
        return f"{title}\n\n{markdown(['ms', *names, *(f'qops vs {name}' for name in rivals)], lines)}\n\n"
