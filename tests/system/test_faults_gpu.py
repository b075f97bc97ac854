"""Faults that other kernels had on a GPU, with the inputs that showed them."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qops import MarlinQTensor, marlin_int4, quantize_
from qops.layout import pack
from qops.ops import linear
from tests.support.weights import assert_linear, random_plain

pytestmark = pytest.mark.gpu

THOUSAND_RUNS = """
import hashlib, torch
from qops.layout import pack
from qops.ops import linear
from tests.support.weights import random_plain

torch.manual_seed(0)
w = pack(random_plain("int4_g128", 1536, 8960, device="cuda"), torch.bfloat16)
x = torch.randn(1, 8960, dtype=torch.bfloat16, device="cuda")
y = torch.cat([linear(x, w) for _ in range(1000)]).view(torch.int16)
assert (y == y[0]).all() and len(y[0].unique()) > 100
print(hashlib.sha256(y[0].cpu().numpy()).hexdigest())
"""


def layer():
    model = nn.Sequential(nn.Linear(2048, 512, dtype=torch.float16, device="cuda"))
    quantize_(model, marlin_int4())
    return model


def test_every_column_at_every_batch_size_a_hundred_times():
    """Elsewhere, some columns are wrong at some M.

    https://github.com/huggingface/optimum-quanto/issues/332
    """
    plain = random_plain("int4_g128", 512, 1024, torch.float16, "cuda")
    w, x = pack(plain, torch.float16), torch.randn(130, 1024, dtype=torch.float16, device="cuda")
    for m in range(1, 131):
        y = torch.stack([linear(x[:m], w) for _ in range(100)])
        assert_linear(y[0], x[:m], plain)
        assert (y == y[0]).all()


def test_a_thousand_runs_in_each_of_two_processes_give_the_same_bits():
    """Elsewhere, results differ between runs: https://github.com/sgl-project/sglang/issues/39455"""
    children = [subprocess.Popen([sys.executable, "-c", THOUSAND_RUNS], stdout=subprocess.PIPE) for _ in "ab"]
    first, second = (child.communicate()[0] for child in children)
    assert [child.returncode for child in children] == [0, 0]
    assert first == second


@torch.no_grad()
def test_a_graph_replays_new_weights_among_junk():
    """Elsewhere, a graph hangs after new weights are loaded.

    https://github.com/vllm-project/vllm/issues/48438
    """
    model, source, graph = layer(), layer(), torch.cuda.CUDAGraph()
    x = torch.randn(3, 2048, dtype=torch.float16, device="cuda")
    before = model(x)
    with torch.cuda.graph(graph):
        y = model(x)
    model.load_state_dict(source.state_dict())
    junk = [
        torch.full((1 << i,), -1, dtype=torch.int8, device="cuda") for i in range(8, 24) for _ in range(4)
    ]
    graph.replay()
    assert torch.equal(y, source(x)) and not torch.equal(y, before)
    assert all((t == -1).all() for t in junk)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_layer_on_another_gpu_than_the_current_one():
    """Elsewhere, a kernel runs on the wrong GPU: https://github.com/casper-hansen/AutoAWQ/issues/662"""
    plain = random_plain("int4_g128", 256, 1024, torch.float16, "cuda:1")
    w, x = pack(plain, torch.float16), torch.randn(5, 1024, dtype=torch.float16, device="cuda:1")
    with torch.cuda.device(0):
        assert_linear(linear(x, w), x, plain)
        assert torch.cuda.current_device() == 0
        with pytest.raises(ValueError, match="cuda:0"):
            linear(x.to(0), w)


def test_a_weight_keeps_its_bits_between_devices(tmp_path):
    """Elsewhere, a move between devices garbles the weight: https://github.com/pytorch/ao/issues/1117"""
    w = MarlinQTensor.from_float(torch.randn(200, 576, dtype=torch.float16), marlin_int4())
    moved, x = w.cuda(), torch.randn(2, 576, dtype=torch.float16, device="cuda")
    torch.save({"cuda": w, "cpu": moved}, tmp_path / "w.pt")
    loaded = [torch.load(tmp_path / "w.pt", map_location=to, weights_only=True)[to] for to in ("cuda", "cpu")]
    for other in moved, moved.cpu(), *loaded:
        assert torch.equal(other.dequantize().cpu(), w.dequantize())
        assert torch.equal(F.linear(x, other.cuda()), F.linear(x, moved))
