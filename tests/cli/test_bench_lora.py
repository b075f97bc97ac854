import csv
import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from qops.bench import llama, lora
from qops.bench.floor import Floor
from qops.bench.shapes import MODELS, Architecture
from qops.cli import bench


@pytest.fixture(autouse=True)
def _quick_floor(monkeypatch):
    monkeypatch.setattr(bench, "measure_floor", lambda *_: Floor(1e4, 1e5))


def times(folder):
    with (folder / "lora.csv").open() as file:
        return {(row["contender"], row["m"]): row["us"] for row in csv.DictReader(file)}


def test_times_every_contender_on_every_case(run, device, tmp_path):
    shape = "2048x4096" if device == "cuda" else "64x40"
    options = "--shapes", shape, "--ranks", "64", "--batches", "4/2,300/3", "--device", device
    code, out, err = run("bench", "lora", *options, "--out", tmp_path)
    assert code == 0, err
    assert times(tmp_path).keys() == {(name, m) for name in (*lora.CONTENDERS, "floor") for m in ("4", "300")}
    assert all(float(us) > 0 for us in times(tmp_path).values())
    assert (tmp_path / "lora.md").read_text(encoding="utf-8") in out


def test_a_wrong_result_gets_no_time_and_fails_the_run(run, monkeypatch, tmp_path):
    monkeypatch.setitem(lora.CONTENDERS, "idle", lambda *_: lambda *_: None)
    options = "--shapes", "64x40", "--ranks", "4", "--batches", "2/2", "--device", "cpu"
    code, out, err = run("bench", "lora", *options, "--out", tmp_path)
    assert (code, err.splitlines()[-1]) == (1, "qops: error: wrong results from idle")
    assert "WRONG" in out and times(tmp_path)["idle", "2"] == ""


@pytest.mark.parametrize(
    ("line", "cause"),
    [("lora --ranks 0", "'0'"), ("lora --batches 5/2", "'5/2'"), ("--device cpu lora", "go after its name")],
)
def test_bad_options(refused, tmp_path, line, cause):
    assert cause in refused("bench", *line.split(), "--out", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_decode_compiles_one_block_without_the_pool_and_one_with_it(run, monkeypatch, device):
    pytest.importorskip("transformers")
    monkeypatch.setitem(MODELS, "tiny", Architecture(256, 512, 4, 2, 64, 3, 96))
    monkeypatch.setattr(llama, "PROMPT", 8)
    monkeypatch.setattr(llama, "ANSWER", 3)
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    code, out, err = run("bench", "lora-decode", "--model", "tiny", "--batch", 4, "--device", device)
    torch.compiler.reset()
    assert code == 0, err
    assert counter.frame_count == 2
    assert "3 blocks" in out and "4 of 4 slots taken" in out and "4 adapters of rank 16" in out
