"""Times every contender on every layer at every token count, and checks what it computed."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from tqdm.auto import tqdm

from qops.bench import timing
from qops.bench.contenders import Contender, Kernel, Layer, dense, quantized
from qops.bench.floor import Floor, measure_floor
from qops.bench.results import DENSE, FLOOR, OURS, Row
from qops.bench.shapes import Shape
from qops.quantize.configs import Config


@dataclass
class Outcome:
    floor: Floor
    rows: list[Row] = field(default_factory=list)
    wrong: list[Row] = field(default_factory=list)  # kept out of `rows`: a wrong result has no time
    notes: dict[str, str] = field(default_factory=dict)  # why a peer lacks rows


@torch.no_grad()
def run(
    shapes: Sequence[Shape],
    tokens: Sequence[int],
    configs: Mapping[str, Config],
    peers: Mapping[str, Contender],
    device: torch.device,
    dtype: torch.dtype,
    group_size: int | None = None,
    between: bool = False,
) -> Outcome:
    """Runs qops under each of `configs`, the dense layer, and `peers` with groups of `group_size`.

    With `between`, an ordinary elementwise kernel makes the input of each call, and counts in its time.
    """
    ours = {f"{OURS} {name}": functools.partial(quantized, config=config) for name, config in configs.items()}
    contenders: dict[str, Contender] = {**ours, "dense" if device.type == "cpu" else "cublas": dense, **peers}
    outcome, limit = Outcome(measure_floor(device, dtype)), tolerance(dtype, device)
    generator = torch.Generator(device).manual_seed(0)
    smallest: dict[Shape, int] = {}  # the bytes of the smallest qops weight

    def gaussian(rows: int, k: int, deviation: float) -> Tensor:
        return torch.empty(rows, k, device=device, dtype=dtype).normal_(std=deviation, generator=generator)

    with tqdm(total=len(shapes) * len(contenders), leave=False, disable=None) as progress:
        for shape in shapes:
            layer = Layer(gaussian(shape.n, shape.k, 0.02), tokens, group_size)
            x, sizes = gaussian(max(tokens), shape.k, 1.0), {}
            inputs = [x[:m] for m in tokens]  # a sweep's own tensors would fill the device
            for name, contender in contenders.items():
                progress.set_description(f"{name} on {shape}")
                try:
                    kernel = contender(layer)
                    if between:
                        kernel = kernel._replace(call=functools.partial(_after_elementwise, kernel.call))
                    sizes[name] = kernel.nbytes
                    for row in _rows(name, kernel, inputs):
                        right = row.error is not None and row.error <= limit
                        (outcome.rows if right else outcome.wrong).append(row)
                except Exception as error:
                    if name not in peers:
                        raise
                    outcome.notes.setdefault(name, _excuse(error, shape))
                progress.update()
            smallest[shape] = min(sizes[name] for name in ours)

    # Where the dense layer beat the floor's own probe, that is the better measure of the hardware.
    rates = [2 * row.m * row.n * row.k / row.us for row in outcome.rows if row.contender.startswith(DENSE)]
    outcome.floor = floor = outcome.floor._replace(flops_per_us=max([outcome.floor.flops_per_us, *rates]))
    outcome.rows += [Row(FLOOR, *s, m, floor.us(smallest[s], m, s.n, s.k)) for s in shapes for m in tokens]
    return outcome


def worst_error(y: Tensor, x: Tensor, w: Tensor) -> float:
    """The largest error of any element of `y` against the float32 product, over that product's RMS."""
    expected = x.float() @ w.t()
    rms = torch.linalg.vector_norm(expected) / expected.numel() ** 0.5
    return (expected.sub_(y).abs_().max() / rms).item()


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """The largest `worst_error` that rounding explains. A lost group or a wrong scale is well above it.

    The largest results are about 6 RMS, and each rounding of one costs up to eps / 2 of it. Kernels that
    split K may round a result several times. On the CPU, float32 is left with the error of its long sums.
    """
    if dtype == torch.float32 and device.type == "cpu":
        return 2**-13
    return 16 * torch.finfo(torch.bfloat16 if dtype == torch.float32 else dtype).eps


def _rows(name: str, kernel: Kernel, inputs: Sequence[Tensor]) -> Iterator[Row]:
    (n, k), device = kernel.reference.shape, kernel.reference.device
    count = timing.copies_needed(kernel.nbytes, device)
    copies = [kernel.operands, *map(copy.deepcopy, itertools.repeat(kernel.operands, count - 1))]
    for x in inputs:
        calls = [functools.partial(kernel.call, x, *operands) for operands in copies]
        us, y = timing.measure(calls, device)
        host_us = timing.host_us(calls[0]) if device.type == "cuda" and x is inputs[0] else None
        yield Row(name, k, n, len(x), us, host_us, worst_error(y, kernel.rounded(x), kernel.reference))


def _after_elementwise(call: Callable[..., Tensor], x: Tensor, *operands: Tensor) -> Tensor:
    return call(x * 1, *operands)  # a kernel, where `clone` would be a memory copy


def _excuse(error: Exception, shape: Shape) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"not installed ({error})"
    first_line = str(error).strip().partition("\n")[0]
    return f"failed on {shape} ({type(error).__name__}: {first_line})"
