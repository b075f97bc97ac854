"""Holds the CUDA cost model's choice against every other tile, split, pairing and use of mail, on this GPU.

Run it as `python -m qops.bench.tiles [SHAPES] [TOKENS]`, with lists as `qops bench` takes them.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import statistics
from collections.abc import Sequence

import torch
import torch.nn.functional as F
import typer

from qops.backends import cuda
from qops.bench import timing
from qops.bench.shapes import shapes_named
from qops.quantize.configs import marlin_int4
from qops.tensor import MarlinQTensor

# Two layers each of Gemma-3-12B, Qwen2.5-14B and Falcon-7B, and three tensor-parallel shards of Llama.
# The cost model was fitted to random shapes, and to none of these at the default token counts.
UNSEEN_SHAPES = (
    "3840x8192,15360x3840,5120x27648,13824x5120,4544x4672,18176x4544,4096x3072,3584x4096,8192x7168"
)
_FINALISTS = 2


def chosen_and_best_us(calls: Sequence[timing.Call], m: int) -> tuple[float, float]:
    device, rough = torch.device("cuda"), {}
    tiles = [
        tile for tile in cuda.tile_names() if min(m, 256) / 4 <= int(tile.split("x")[0]) <= max(2 * m, 16)
    ]
    for tile, split, pair, mail in itertools.product(tiles, range(1, 9), (1, 2), (0, 1)):
        with (
            contextlib.suppress(ValueError),
            cuda.tuning(tile, split, pair=pair, mail=mail),
        ):  # it may not fit
            calls[0]()
            rough[tile, split, pair, mail] = timing.glance(calls)
    times = [timing.measure(calls, device)[0]]
    for tile, split, pair, mail in sorted(rough, key=rough.__getitem__)[:_FINALISTS]:
        with cuda.tuning(tile, split, pair=pair, mail=mail):
            times.append(timing.measure(calls, device)[0])
    return times[0], min(times)


def main(shapes: str = typer.Argument(UNSEEN_SHAPES), tokens: str = typer.Argument("3,24,100,700")) -> None:
    losses = []
    for shape in (shape for name in shapes.split(",") for shape in shapes_named(name)):
        dense = torch.randn(shape.n, shape.k, dtype=torch.bfloat16, device="cuda")
        w = MarlinQTensor.from_float(dense, marlin_int4(search=False))
        weights = [copy.deepcopy(w) for _ in range(timing.copies_needed(w.nbytes, w.device))]
        for m in map(int, tokens.split(",")):
            x = torch.randn(m, shape.k, dtype=w.dtype, device=w.device)
            chosen, best = chosen_and_best_us([functools.partial(F.linear, x, each) for each in weights], m)
            losses.append(chosen / best - 1)
            print(f"{shape} at M = {m}: {chosen:.1f} us, against {best:.1f} at best ({losses[-1]:+.1%})")
    mean, close = statistics.mean(losses), sum(loss <= 0.05 for loss in losses)
    print(f"Mean loss {mean:.1%}, worst {max(losses):.1%}; {close} of {len(losses)} within 5%.")


if __name__ == "__main__":
    typer.run(main)
