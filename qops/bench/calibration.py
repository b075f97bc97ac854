"""The time and memory of calibrating a few blocks with random weights, and from those, of the whole model."""

from __future__ import annotations

import copy
import time
from typing import Any, NamedTuple

import torch

from qops import quantize_
from qops.bench import llama
from qops.bench.shapes import Architecture
from qops.quantize.configs import Config
from qops.quantize.sampling import SELF


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int | None  # of the GPU's tensors, with all that it holds of the float model


class Outcome(NamedTuple):
    measured: Cost
    whole: Cost
    # Of the last hidden states on the first sequence, over their norm.
    error: float
    uncalibrated_error: float


@torch.no_grad()
def measure(
    sizes: Architecture,
    blocks: int,
    config: Config,
    shape: tuple[int, int],
    device: torch.device,
    dtype: torch.dtype,
    offload: bool = False,
    writes: bool = False,
    thorough: bool = False,
) -> Outcome:
    """Calibrates on random tokens, as [sequences, length], unless the model `writes` its own.

    It takes two blocks to pass outputs on.
    """
    torch.manual_seed(0)
    model = llama.one_block(sizes, device, dtype)
    llama.repeat_block(model, blocks)
    decoder, is_gpu = model.model, device.type == "cuda"
    block_bytes = 0 if offload else sum(p.nbytes for p in decoder.layers[0].parameters())
    batches = torch.randint(sizes.vocab_size, shape, device=device).split(1)
    exact = decoder(batches[0]).last_hidden_state.float().cpu()

    def error_of(quantized: Any) -> float:
        return ((quantized(batches[0]).last_hidden_state.float().cpu() - exact).norm() / exact.norm()).item()

    rounded = copy.deepcopy(decoder)
    quantize_(rounded, config)
    uncalibrated_error = error_of(rounded)
    del rounded

    def now() -> float:
        if is_gpu:
            torch.cuda.synchronize(device)
        return time.perf_counter()

    # The last block stands for those that are missing: the first has no block before it, and warms up.
    last_began: list[float] = []
    decoder.layers[-1].register_forward_pre_hook(lambda *_: None if last_began else last_began.append(now()))
    if offload:
        model.cpu()
    if is_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    began = now()
    data = SELF if writes else batches
    quantize_(model, config, calibration=data, device=device if offload else None, thorough=thorough)
    ended = now()

    peak, missing = (
        torch.cuda.max_memory_allocated(device) if is_gpu else None,
        sizes.num_hidden_layers - blocks,
    )
    whole = Cost(ended - began + missing * (ended - last_began[0]), peak and peak + missing * block_bytes)
    return Outcome(Cost(ended - began, peak), whole, error_of(decoder.to(device)), uncalibrated_error)
