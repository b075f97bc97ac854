import csv

import pytest
import torch

import qops
from qops.bench import experts, timing
from qops.bench.floor import Floor


@pytest.fixture(autouse=True)
def _quick_clocks(monkeypatch):
    monkeypatch.setattr("qops.cli.bench_experts.measure_floor", lambda *_: Floor(1e4, 1e5))
    monkeypatch.setattr(timing, "_BURST_US", 1)


def times(folder):
    with (folder / "experts.csv").open() as file:
        return {(row["contender"], row["routing"], row["tokens"]): row["us"] for row in csv.DictReader(file)}


def test_times_every_point(run, device, tmp_path):
    options = "--shapes", "6x2x128x64", "--tokens", "1,9", "--device", device
    code, out, err = run("bench", "experts", *options, "--out", tmp_path)
    assert code == 0, err
    names = ["qops", "floor"] + ["grouped_mm"] * (
        device == "cpu" or torch.cuda.get_device_capability()[0] in (9, 10)
    )
    assert times(tmp_path).keys() == {
        (name, skew, m) for name in names for skew in experts.SKEWS for m in "19"
    }
    assert all(float(us) > 0 for us in times(tmp_path).values())
    assert (tmp_path / "experts.md").read_text(encoding="utf-8") in out


def test_a_wrong_result_gets_no_time_and_fails_the_run(run, monkeypatch, tmp_path):
    right = qops.experts
    monkeypatch.setattr(qops, "experts", lambda *operands: right(*operands, activation="relu"))
    options = "--shapes", "4x2x64x36", "--tokens", "8", "--routing", "skewed", "--device", "cpu"
    code, out, err = run("bench", "experts", *options, "--out", tmp_path)
    assert (code, err.splitlines()[-1]) == (1, "qops: error: wrong results from qops")
    assert "WRONG" in out and times(tmp_path)["qops", "skewed", "8"] == ""


def test_calls_take_turns_with_the_experts_and_skew_crowds_them():
    shape = experts.MODELS["qwen3-30b-a3b"]
    calls, used = experts.routings(shape, 1, 0.0, 64)
    assert (used, torch.cat([ids for ids, _ in calls]).unique().numel()) == (8, 64)
    uniform, skewed = (experts.routings(shape, 256, skew, 1)[0][0][0] for skew in experts.SKEWS.values())
    assert skewed.flatten().bincount().max() > 2 * uniform.flatten().bincount().max()


@pytest.mark.parametrize("line", ["--shapes 2x4x64x64", "--shapes 64x64", "--routing zipf", "--tokens 0"])
def test_bad_options(refused, tmp_path, line):
    assert repr(line.split()[1]) in refused("bench", "experts", *line.split(), "--out", tmp_path / "new")
    assert not (tmp_path / "new").exists()
