import csv
import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from qops.bench import model as suite
from qops.bench.shapes import MODELS, Architecture


@pytest.fixture
def bench(run, monkeypatch, tmp_path):
    """The exit status, the report and the CSV's rows."""
    monkeypatch.setitem(MODELS, "tiny", Architecture(256, 512, 4, 2, 64, 3, 128))

    def bench(line):
        code, out, err = run("bench", "model", "--model", "tiny", "--out", tmp_path, *line.split())
        assert (tmp_path / "model.md").read_text(encoding="utf-8") in out, err
        with (tmp_path / "model.csv").open() as file:
            return code, out, [(row["contender"], row["mode"], row["case"]) for row in csv.DictReader(file)]

    return bench


def test_times_every_contender_on_every_case(bench, device):
    code, out, rows = bench(f"--device {device} --modes eager --cases decode-2,prefill-16,quantize")
    names = ["bf16", *["tinygemm"] * (device == "cuda"), "qops", "qops-head8"]
    assert code == 0, out
    assert rows == [(name, "eager", case) for name in names for case in ("decode-2", "prefill-16")]
    assert "qops vs bf16" in out and "quantize_ with marlin_int4() took" in out


def test_a_model_or_a_block_is_compiled_once_and_again_for_its_profile(bench, monkeypatch, device, tmp_path):
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    options = "--modes compiled --cases decode-1,decode-2 --contenders qops --profile"
    code, out, rows = bench(f"--device {device} {options}")
    assert code == 0, out
    assert rows == [("qops", "compiled", "decode-1"), ("qops", "compiled by block", "decode-2")]
    assert counter.frame_count == 3
    assert "# of Calls" in (tmp_path / "profile.txt").read_text()


def test_a_wrong_result_or_a_failure_leaves_the_other_rows(bench, monkeypatch):
    convert = suite._convert

    def spoil(reference, contender):
        model = convert(reference, contender)
        if contender == "qops-head8":
            raise MemoryError("no room")
        if contender == "qops":
            model.model.layers[0].mlp.up_proj.weight.scales.neg_()
        return model

    monkeypatch.setattr(suite, "_convert", spoil)
    code, out, rows = bench("--device cpu --cases decode-1 --contenders qops-head8,qops,bf16")
    assert (code, rows) == (1, [("bf16", "eager", "decode-1")])
    assert "WRONG: qops, eager, decode-1" in out and "FAILED: qops-head8: MemoryError: no room" in out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--model gpt", "unknown model 'gpt'"),
        ("--cases decode-0", "'decode-0'"),
        ("--whole 1", "unknown case '1'"),
        ("--modes fast", "unknown mode 'fast'"),
        ("--contenders tinygemm", "needs a CUDA GPU"),
    ],
)
def test_bad_options(refused, tmp_path, line, cause):
    assert cause in refused("bench", "model", "--device", "cpu", *line.split(), "--out", tmp_path / "new")
    assert not (tmp_path / "new").exists()
