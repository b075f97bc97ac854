"""Races show as other bits or a hang when calls overlap, and compute-sanitizer finds those that do not."""

import os
import shutil
import subprocess
import sys
import time

import pytest
import torch

from tests.stress.conftest import IS_LONG
from tests.stress.families import families

pytestmark = pytest.mark.gpu
REPLAYS = 50_000 if IS_LONG else 1000  # on each stream
BETWEEN_WAITS = 10  # few enough that a hung GPU blocks no launch
HANG_SECONDS = 60


def wait_for(streams):
    deadline = time.monotonic() + HANG_SECONDS
    while not all(stream.query() for stream in streams):
        assert time.monotonic() < deadline, "the GPU hangs"


def test_graphs_that_share_their_weights_replay_at_once_on_two_streams(tally):
    """Elsewhere, streams share a workspace: https://github.com/vllm-project/vllm/issues/50626"""
    calls = list(families().values())
    expected = torch.cat([call().flatten() for call in calls]).view(torch.int16)
    streams, graphs = [torch.cuda.Stream() for _ in range(2)], [torch.cuda.CUDAGraph() for _ in range(2)]
    matches = torch.zeros(2, dtype=torch.int64, device="cuda")
    for graph, count, step in zip(graphs, matches, (1, -1), strict=True):
        with torch.cuda.graph(graph):
            results = [call() for call in calls[::step]][::step]
            count += (torch.cat([y.flatten() for y in results]).view(torch.int16) == expected).all()
            torch._foreach_zero_(results)  # the next replay must write them again

    torch.cuda.synchronize()
    for _ in range(REPLAYS // BETWEEN_WAITS):
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                for _ in range(BETWEEN_WAITS):
                    graph.replay()
        wait_for(streams)
    assert matches.tolist() == [REPLAYS, REPLAYS]
    tally[f"replays of a graph of {len(calls)} calls"] += 2 * REPLAYS


@pytest.mark.skipif(not IS_LONG, reason="part of the long profile")
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer on the PATH")
@pytest.mark.parametrize(
    ("tool", "pattern"),
    [
        ("memcheck", ""),
        ("synccheck", ""),
        ("racecheck", "^(?!.*stream-K)"),
        # One lane frees a stage for its warp, after a __syncwarp. Where a bulk copy then fills that stage,
        # racecheck reports the reads of the other 31.
        ("racecheck --racecheck-memcpy-async=no", "stream-K"),
    ],
)
def test_compute_sanitizer(tool, pattern):
    options = ["--tool", *tool.split(), "--error-exitcode=1", "--kernel-name=kns=qops", "--print-limit=20"]
    # Without PyTorch's cache each tensor is an allocation of its own, whose bounds memcheck knows.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = ["compute-sanitizer", *options, sys.executable, "-m", "tests.stress.families", pattern]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
