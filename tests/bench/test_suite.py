import functools
import importlib

import pytest
import torch
import torch.nn.functional as F

from qops import marlin_int4, qqq_w4a8, w4a8_fp8, w8a8_fp8, w8a8_int8
from qops.bench import suite
from qops.bench.contenders import Kernel
from qops.bench.floor import Floor
from qops.bench.peers import w8a8
from qops.bench.shapes import Shape, shapes_named


@pytest.fixture
def run_against(monkeypatch):
    monkeypatch.setattr(suite, "measure_floor", lambda *_: Floor(bytes_per_us=1e7, flops_per_us=1e9))

    def run_against(peers, dtype=torch.float32, shapes=((4096, 64),)):
        configs = {"int4": marlin_int4(128, symmetric=True)}
        return suite.run([Shape(*s) for s in shapes], [1, 64], configs, peers, torch.device("cpu"), dtype)

    return run_against


def spoiled(spoil):
    return lambda layer: Kernel(spoil, (layer.weight,), layer.weight.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_lost_group_or_one_bad_element_is_wrong(run_against, dtype):
    peers = {
        "lost group": spoiled(lambda x, w: F.linear(x[:, 128:], w[:, 128:])),
        "one nan": spoiled(lambda x, w: F.linear(x, w).put_(torch.tensor(5), x.new_tensor(torch.nan))),
        "one spike": spoiled(lambda x, w: F.linear(x, w).put_(torch.tensor(-1), x.new_tensor(1), True)),
    }
    outcome = run_against(peers, dtype)
    assert [(row.contender, row.m) for row in outcome.wrong] == [(name, m) for name in peers for m in (1, 64)]
    assert {row.contender for row in outcome.rows} == {"qops int4", "dense", "floor"}


def test_a_peer_that_is_absent_or_fails_is_reported(run_against):
    def picky(layer):
        if layer.weight.shape[1] % 128:
            raise RuntimeError("K must be a multiple of 128\nand more")
        return spoiled(F.linear)(layer)

    peers = {"absent": lambda layer: importlib.import_module("no_such_kernels"), "picky": picky}
    outcome = run_against(peers, shapes=[(192, 64), (256, 64)])
    assert outcome.notes == {
        "absent": "not installed (No module named 'no_such_kernels')",
        "picky": "failed on 192x64 (RuntimeError: K must be a multiple of 128)",
    }
    assert {row.k for row in outcome.rows if row.contender == "picky"} == {256}
    assert not outcome.wrong


def test_the_floor_is_the_longer_of_reading_and_multiplying(run_against):
    floor = {row.m: row.us for row in run_against({}).rows if row.contender == "floor"}
    codes, scales = 4096 * 64 // 2, 32 * 64 * 2
    assert floor == pytest.approx({1: (codes + scales) / 1e7, 64: 2 * 64 * 4096 * 64 / 1e9})


def test_llama_shapes():
    assert shapes_named("Llama-3-8B") == [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]


def scaled_mm(q, w, token_scales, channel_scales, out_dtype):
    return (q.double() @ w.double() * token_scales * channel_scales).to(out_dtype)


@pytest.mark.filterwarnings("ignore:qops runs w4a8_fp8 weight-only")
def test_8_bit_schemes_are_held_to_their_own_rounded_activations(monkeypatch, device):
    monkeypatch.setattr(suite, "measure_floor", lambda *_: Floor(bytes_per_us=1e7, flops_per_us=1e9))
    configs = {"qqq": qqq_w4a8(), "fp8": w4a8_fp8(), "int8": w8a8_int8(), "block": w8a8_fp8("block")}
    dtype, shape = (torch.float32, Shape(256, 64)) if device == "cpu" else (torch.float16, Shape(4096, 4096))
    peers = {"w8a8": functools.partial(w8a8, activations="int8", multiply=scaled_mm)}
    outcome = suite.run([shape], [3, 16], configs, peers, torch.device(device), dtype)
    assert not outcome.wrong
    assert {*peers, *(f"qops {name}" for name in configs)} <= {row.contender for row in outcome.rows}
