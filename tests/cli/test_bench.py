from types import SimpleNamespace

import pytest
import torch

from qops.backends import reference
from qops.bench import contenders, suite, timing
from qops.bench.floor import Floor
from qops.bench.results import read_csv

pytest.importorskip("matplotlib")


def test_writes_a_table_a_csv_and_a_plot(run, device, tmp_path):
    shapes = "2048x2048,1024x4096" if device == "cuda" else "256x64,128x200"
    peers = {"cuda": ["tinygemm"], "cpu": []}[device]
    code, out, err = run(
        *("bench", "--shapes", shapes, "--tokens", "17,1", "--scheme", "int4,nvfp4"),
        *("--peers", ",".join(peers) or "none", "--device", device, "--out", tmp_path / "new"),
    )
    assert code == 0, err

    dense = "cublas" if device == "cuda" else "dense"
    rows = read_csv(tmp_path / "new" / "bench.csv")
    assert sorted((row.contender, f"{row.k}x{row.n}", row.m) for row in rows) == sorted(
        (name, shape, m)
        for name in ("qops int4", "qops nvfp4", dense, "floor", *peers)
        for shape in shapes.split(",")
        for m in (1, 17)
    ), out
    assert all(row.us > 0 for row in rows)
    assert f"qops nvfp4 vs {dense}" in out
    assert ("host/call" in out) == (device == "cuda")
    assert f"Layer {shapes.split(',')[1]}" in (tmp_path / "new" / "bench.md").read_text(encoding="utf-8")
    assert (tmp_path / "new" / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_a_sweep_times_every_token_count_and_names_the_worst(run, monkeypatch, tmp_path):
    def measure(calls, _):
        y, is_dense = calls[0](), type(calls[0].args[1]) is torch.Tensor
        return 2.0 if is_dense else 4.0 if len(y) == 13 else 1.0, y

    monkeypatch.setattr(timing, "measure", measure)
    monkeypatch.setattr(suite, "measure_floor", lambda *_: Floor(1e4, 1e5))
    code, out, err = run(
        *("bench", "--shapes", "128x64", "--tokens", "3-19,20-40:10", "--scheme", "w8a8-int8"),
        *("--device", "cpu", "--out", tmp_path),
    )
    assert code == 0, err
    assert [row.m for row in read_csv(tmp_path / "bench.csv") if row.contender == "dense"] == [
        *range(3, 21),
        30,
        40,
    ]
    assert "| us at M = | 3 | 4 | 8 | 16 | 40 |" in " ".join(out.split())
    assert "over 20 token counts: 1.87x in the geometric mean, and 0.50x at worst, at M = 13" in out


def test_a_wrong_result_from_the_forced_back_end_fails_the_run(run, monkeypatch, tmp_path):
    right = reference.linear
    monkeypatch.setattr(reference, "linear", lambda x, *rest: right(x, *rest) * (1.01 if len(x) > 1 else 1))
    monkeypatch.setattr(suite, "measure_floor", lambda *_: Floor(1e4, 1e5))
    code, out, err = run(
        *("bench", "--shapes", "128x64", "--tokens", "1,2", "--scheme", "int4"),
        *("--backend", "reference", "--device", "cpu", "--out", tmp_path),
    )
    assert (code, err.splitlines()[-1]) == (1, "qops: error: wrong results from qops int4")
    assert "WRONG: qops int4 on 128x64 at M = 2" in out
    assert [row.m for row in read_csv(tmp_path / "bench.csv") if row.contender == "qops int4"] == [1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--shapes llama-9", "unknown shape 'llama-9'"),
        ("--shapes 0x64", "unknown shape '0x64'"),
        ("--tokens 1,0", "positive integers"),
        ("--tokens many", "'many'"),
        ("--tokens 9-3", "FIRST-LAST[:STEP]"),
        ("--tokens 1-9:0", "FIRST-LAST[:STEP]"),
        ("--scheme int3", "unknown scheme 'int3'"),
        ("--group-size 48", "got 48"),
        ("--scheme mxfp4 --group-size 64", "mxfp4 fixes its own group size"),
        ("--peers exllama", "unknown peer 'exllama'"),
        ("--peers marlin", "marlin needs a CUDA GPU"),
        ("--backend wgmma", "it needs a CUDA GPU"),
        ("--backend fast", "unknown back end 'fast'"),
        ("--device cuda:99", "no device 'cuda:99'"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(refused, tmp_path, options, cause):
    assert cause in refused("bench", "--device", "cpu", "--out", tmp_path / "new", *options.split())
    assert not (tmp_path / "new").exists()


def test_between_gives_every_contender_a_fresh_input(run, monkeypatch, device, tmp_path):
    inputs, linear = [], torch.nn.functional.linear
    monkeypatch.setattr(suite, "measure_floor", lambda *_: Floor(1e4, 1e5))
    monkeypatch.setattr(
        contenders, "F", SimpleNamespace(linear=lambda x, w: inputs.append(x) or linear(x, w))
    )
    shape = "2048x2048" if device == "cuda" else "128x64"
    options = "--shapes", shape, "--tokens", "2", "--scheme", "int4", "--peers", "none", "--device", device
    code, out, err = run("bench", *options, "--between", "--out", tmp_path)
    assert code == 0, err
    assert "with an elementwise kernel before each GEMM" in out
    assert len({x.data_ptr() for x in inputs}) == len(inputs) > 2
