"""The time that the hardware itself sets: to read the weights once, or to do the arithmetic."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F

from qops.bench import timing


class Floor(NamedTuple):
    bytes_per_us: float
    flops_per_us: float

    def us(self, weight_bytes: int, m: int, n: int, k: int) -> float:
        return max(weight_bytes / self.bytes_per_us, 2 * m * n * k / self.flops_per_us)

    def __str__(self) -> str:
        return (
            f"the longer of reading the smallest qops weight at {self.bytes_per_us / 1e3:,.0f} GB/s "
            f"and multiplying at {self.flops_per_us / 1e6:,.2f} TFLOP/s, both measured in this run"
        )


def measure_floor(device: torch.device, dtype: torch.dtype) -> Floor:
    """The best rates that PyTorch reaches here, on work large enough to hide every fixed cost."""
    on_gpu = device.type == "cuda"
    matrix = torch.ones(2**15 if on_gpu else 2**12, 2**13, device=device)  # 1 GiB or 128 MiB
    vector = torch.ones(matrix.shape[1], device=device)
    reads = (matrix.sum, lambda: matrix.sum(1), lambda: matrix @ vector)
    read_us = min(timing.measure([read], device)[0] for read in reads)

    m, k = (4096, 16384) if on_gpu else (512, 512)
    x, w = torch.randn(2, m, k, device=device, dtype=dtype)
    w *= 0.02
    multiply_us, _ = timing.measure([lambda: F.linear(x, w)], device)
    return Floor(matrix.nbytes / read_us, 2 * m * m * k / multiply_us)
