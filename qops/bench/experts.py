"""Times `qops.experts` against PyTorch's grouped GEMM on bfloat16 weights, and against the floor."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import qops
from qops.bench import timing
from qops.bench.floor import Floor
from qops.bench.results import FLOOR, OURS
from qops.bench.suite import tolerance
from qops.quantize.configs import Config

DTYPE = torch.bfloat16
SKEWS = {"uniform": 0.0, "skewed": 1.0}  # the deviation of the experts' biases, beside 1 for a token's logits
_LEAST_ROUTINGS, _MOST_ROUTINGS = 8, 40


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    width: int


MODELS = {
    "qwen3-30b-a3b": Shape(128, 8, 2048, 768),
    "deepseek-v3-tp8": Shape(256, 8, 7168, 256),  # one shard of 8
    "gpt-oss-20b-padded": Shape(32, 4, 2944, 2944),  # as other kernels need it, with SiLU and no biases
    "mixtral-8x7b": Shape(8, 2, 4096, 14336),
}


class Point(NamedTuple):
    routing: str
    tokens: int
    contender: str
    us: float | None  # a wrong result has no time
    error: float | None


def shape_named(name: str) -> Shape:
    if name.lower() in MODELS:
        return MODELS[name.lower()]
    sizes = re.fullmatch("x".join([r"([1-9]\d*)"] * 4), name.lower())
    if not sizes or int(sizes[2]) > int(sizes[1]):
        raise ValueError(
            f"unknown shape {name!r}: expected EXPERTSxTOP_KxHxI, with no more slots than experts, "
            f"or one of {', '.join(MODELS)}"
        )
    return Shape(*map(int, sizes.groups()))


def grouped_mm(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The block on dense weights, without a wait for the host."""
    keys, rows = ids.flatten().sort()
    experts = torch.arange(len(down), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(keys, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[rows // ids.shape[1]], gate_up.mT, ends).chunk(2, dim=1)
    results = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)
    by_slot = torch.empty_like(results).index_copy_(0, rows, results).unflatten(0, ids.shape)
    return (weights.to(x.dtype)[:, None] @ by_slot)[:, 0]


def _grouped_mm_runs(shape: Shape, device: torch.device) -> bool:
    """It needs rows in multiples of 16 bytes. On other GPUs it reads its offsets on the host."""
    is_capturable = device.type == "cpu" or torch.cuda.get_device_capability(device)[0] in (9, 10)
    return is_capturable and shape.hidden % 8 == shape.width % 8 == 0


def routings(
    shape: Shape, tokens: int, skew: float, distance: int
) -> tuple[list[tuple[Tensor, Tensor]], float]:
    """Ids and weights for a round of calls, and the mean number of experts that a call uses.

    Each call's experts are numbered on from the last one's, so that `distance` others, if there are so many,
    pass through the cache before one returns. That holds from the last call to the first too.
    """
    generator = torch.Generator().manual_seed(tokens)
    calls: list[tuple[Tensor, Tensor]] = []
    used = 0
    while len(calls) < (_MOST_ROUTINGS if 0 < used % shape.experts < distance else _LEAST_ROUTINGS):
        noise = torch.randn(tokens + 1, shape.experts, generator=generator)
        logits, chosen = (noise[1:] + skew * noise[0]).topk(shape.top_k)
        distinct, ids = chosen.unique(return_inverse=True)
        calls.append((((used + ids) % shape.experts).int(), logits.softmax(1)))
        used += len(distinct)
    return calls, used / len(calls)


def _in_float32(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        gate, up = F.linear(x[tokens].float(), gate_up[expert].float()).chunk(2, dim=1)
        y[tokens] += F.linear(F.silu(gate) * up, down[expert].float()) * weights[tokens, slots, None]
    return y


@torch.no_grad()
def measure(
    shape: Shape,
    counts: Sequence[int],
    skews: Sequence[str],
    config: Config,
    floor: Floor,
    device: torch.device,
) -> Iterator[list[Point]]:
    """Every contender's point, for each routing and each token count."""
    experts, top_k, hidden, width = shape
    generator = torch.Generator(device).manual_seed(0)
    gaussian = functools.partial(torch.randn, generator=generator, device=device, dtype=DTYPE)
    sizes = (2 * width, hidden), (hidden, width)
    quantized = [
        qops.MarlinQTensor.from_float(gaussian(experts, n, k).mul_(k**-0.5), config) for n, k in sizes
    ]
    dense, expert_bytes = [w.dequantize() for w in quantized], sum(w.nbytes for w in quantized) // experts
    contenders: dict[str, tuple[Callable[..., Tensor], Sequence[Tensor]]] = {OURS: (qops.experts, quantized)}
    if _grouped_mm_runs(shape, device):
        contenders["grouped_mm"] = grouped_mm, dense

    for name, tokens in ((name, tokens) for name in skews for tokens in counts):
        drawn, used = routings(shape, tokens, SKEWS[name], timing.copies_needed(expert_bytes, device))
        x, routes = gaussian(tokens, hidden), [[t.to(device) for t in route] for route in drawn]
        expected, points = _in_float32(x, *dense, *routes[-1]), []
        for contender, (block, weights) in contenders.items():
            calls = [functools.partial(block, x, *weights, *route) for route in routes]
            # A CPU's clock takes only one call, and a GPU's gives the result of the last.
            us, y = timing.measure(calls if device.type == "cuda" else calls[-1:], device)
            error = ((y - expected).abs().max() / expected.square().mean().sqrt()).item()
            points.append(
                Point(name, tokens, contender, us if error <= tolerance(DTYPE, device) else None, error)
            )
        least = floor.us(round(used * expert_bytes), tokens * top_k, 3 * width, hidden)
        yield [*points, Point(name, tokens, FLOOR, least, None)]
