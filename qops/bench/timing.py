"""Clocks. Each takes `calls` that do the same work, on separate copies of a weight."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Call = Callable[[], Tensor]

_MAX_COPIES = 2048
_GRAPH_US = 1000  # long enough to hide the graph's own launch
_BURST_US = 20_000  # short enough that the card does not throttle
_PATIENCE_US = 800_000  # after which a slow call gets no more samples
_REST_SECONDS = 0.03
_HOST_CALLS = 100  # too few to fill the launch queue, which would make the host wait


def copies_needed(nbytes: int, device: torch.device) -> int:
    """How many copies of a weight make each call read it from memory, as in a model, and not from L2."""
    if device.type == "cpu":
        return 1
    cache = torch.cuda.get_device_properties(device).L2_cache_size
    return min(max(2, math.ceil(3 * cache / nbytes)), _MAX_COPIES)


def measure(calls: Sequence[Call], device: torch.device) -> tuple[float, Tensor]:
    """The median microseconds of one call, and a result that the timed calls themselves computed."""
    return wall_clock(calls[0], device) if device.type == "cpu" else _on_gpu(calls)


def glance(calls: Sequence[Call]) -> float:
    """A rough `measure` on the GPU, in a twentieth of the time, for weeding out candidates."""
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        return _replay_us(_capture(calls)[0], 1) / len(calls)


def host_us(call: Call) -> float:
    """How long the host takes to issue one eager GPU call, without waiting for it."""
    samples = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            call()
        samples.append((time.perf_counter() - start) * 1e6 / _HOST_CALLS)
    return statistics.median(samples)


def wall_clock(call: Call, device: torch.device) -> tuple[float, Tensor]:
    """As `measure`, for calls that the host issues and waits for one at a time."""
    finish = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    y = call()
    finish()
    samples: list[float] = []
    while sum(samples) < (_PATIENCE_US if len(samples) < 5 else _BURST_US):
        start = time.perf_counter()
        y = call()
        finish()
        samples.append((time.perf_counter() - start) * 1e6)
    return statistics.median(samples), y


def _on_gpu(calls: Sequence[Call]) -> tuple[float, Tensor]:
    torch.cuda.synchronize()  # the operands were made on another stream
    with torch.cuda.stream(_capture_stream()):
        calls[0]()  # compiles, and sets up what a library keeps for each stream
        graph, y = _capture(calls)
        lap_us = _replay_us(graph, 1)
        laps = math.ceil(_GRAPH_US / lap_us)
        if laps > 1:
            graph, y = _capture([*calls] * laps)
        y.fill_(math.nan)  # so that a launch which escaped the capture cannot pass for right
        time.sleep(_REST_SECONDS)
        replays = min(max(3, int(_BURST_US / (lap_us * laps))), 15)
        return _replay_us(graph, replays) / (laps * len(calls)), y


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _capture(calls: Sequence[Call]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=_capture_stream()):
        for call in calls[:-1]:
            call()
        y = calls[-1]()
    return graph, y


def _replay_us(graph: torch.cuda.CUDAGraph, replays: int) -> float:
    """The median of that many replays, after one that is not timed."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(marks)) * 1e3
