"""One decode step for a bucket of rows and length. On a GPU it is one replay of a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qops.generation.cache import Declined, Rings
from qops.generation.decoder import Decoder

# All steps are captured on one stream, and meanwhile PyTorch refuses other threads random numbers.
no_capture = threading.Lock()


class Bucket(NamedTuple):
    rows: int
    capacity: int
    axes: tuple[int, ...]  # that the model's position ids have before their rows
    compiles: bool


class Step:
    """Reads `tokens`, and moves on by one position. Its state is on the device, and it holds no module."""

    @torch.inference_mode(False)  # a later call may be outside that mode
    @torch.no_grad()
    def __init__(
        self,
        decoder: Decoder,
        bucket: Bucket,
        make_cache: Callable[[Tensor, int], Rings],
        compiled: Callable | None,
        device: torch.device,
    ) -> None:
        self.bucket, self.compiled = bucket, compiled
        self.tokens = torch.zeros(bucket.rows, 1, dtype=torch.long, device=device)
        self.positions = self.tokens.new_zeros(*bucket.axes, bucket.rows, 1)
        self.cache = make_cache(self.tokens.new_zeros(bucket.rows, 2, dtype=torch.int32), bucket.capacity)
        self.graph: torch.cuda.CUDAGraph | None = None

        states = self.cache.states.values()
        if states:  # a layer without a past takes another path than a step's
            decoder(self.tokens, self.positions, self.cache, None)
            for state in states:
                state.settle()
        marks = [state.marks() for state in states]

        # The first step is a trial, which also gives each ring its sizes.
        with _OnDeviceOnly() if device.type == "cuda" else contextlib.nullcontext():
            decoder(self.tokens, self.positions, self.cache, None)
        if not all(ring.is_used for ring in self.cache.rings.values()):
            raise Declined("some of its layers do not use the cache")
        if marks != [state.marks() for state in states]:
            raise Declined("its recurrent state is not updated in place")
        if device.type == "cuda":
            with no_capture:
                self._capture(decoder, _capture_stream(device))
        elif compiled:
            self._run(decoder)

    def _capture(self, decoder: Decoder, stream: torch.cuda.Stream) -> None:
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream):
            self._run(decoder)  # compiles, and sets up what a library keeps for each stream
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.logits = self._run(decoder)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _run(self, decoder: Decoder) -> Tensor:
        logits = decoder(self.tokens, self.positions, self.cache, self.compiled)
        self.positions += 1
        self.cache.spans[:, 1] += 1
        self.cache.follow_spans()
        return logits

    def seek(self, starts: Tensor, length: int, positions: Tensor) -> None:
        """Row i has the positions from `starts[i]` up to `length`. The bucket's other rows have none."""
        rows = len(starts)
        self.cache.spans.fill_(length)[:rows, 0] = starts
        self.cache.follow_spans()
        self.positions.zero_()[..., :rows, :] = positions
        self.tokens.zero_()

    def __call__(self, decoder: Decoder, tokens: Tensor) -> Tensor:
        """The logits that follow `tokens` [rows]. The next call may overwrite them."""
        self.tokens[: len(tokens), 0] = tokens
        if self.graph is None:
            return self._run(decoder)[: len(tokens)]
        self.graph.replay()
        return self.logits[: len(tokens)]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _OnDeviceOnly(TorchDispatchMode):
    """Refuses what a graph cannot replay. A capture that fails leaves PyTorch in a worse state."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        results = [t for t in tree_leaves(result) if isinstance(t, Tensor)]
        if not any(t.is_cuda for t in operands + results):
            return result
        if func is torch.ops.aten.index.Tensor:
            waits = any(index.dtype == torch.bool for index in operands[1:])
        else:
            waits = not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(
                func.tags
            )
        if waits or any(t.is_cpu and t.ndim for t in operands) or any(t.is_cpu for t in results):
            raise Declined(f"its step goes through the host, in {func}")
        return result
