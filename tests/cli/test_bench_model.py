import csv

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from qops.bench import llama
from qops.bench import model as suite
from qops.bench.shapes import MODELS, Architecture


@pytest.fixture
def bench(run, monkeypatch, tmp_path):
    """The exit status, the report and the CSV's rows."""
    monkeypatch.setitem(MODELS, "tiny", Architecture(256, 512, 4, 2, 64, 3, 128))

    monkeypatch.setattr(llama, "PROMPT", 8)
    monkeypatch.setattr(llama, "ANSWER", 3)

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


def test_a_mixture_of_experts_and_its_memory(bench, monkeypatch, device):
    monkeypatch.setitem(MODELS, "tiny", Architecture(128, 128, 2, 1, 64, 2, 128, "qwen3_moe", 16, 4))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    code, out, rows = bench(f"--device {device} --modes generate --cases decode-1 --contenders bf16,qops")
    assert (code, rows) == (0, [(name, "generate", "decode-1") for name in ("bf16", "qops")]), out
    assert "bf16: the weights take 3.4 MB" in out and "qops: the weights take 1.0 MB" in out


def test_every_call_is_timed_and_only_the_whole_cases_compile_all_blocks(
    bench, monkeypatch, device, tmp_path
):
    counter, compile = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend=counter))
    modes = "generate", "compiled", "plain", "reduce-overhead", "static"
    options = f"--modes {','.join(modes)} --cases decode-1,decode-2,prefill-8 --contenders qops --profile"
    code, out, rows = bench(f"--device {device} --blocks 2 {options}")
    assert code == 0, out
    others = ("generate", "decode-2"), ("compiled", "prefill-8")
    assert {row[1:] for row in rows} == {*((mode, "decode-1") for mode in modes), *others}
    assert "prefill-8, compiled by block" in out
    assert (tmp_path / "profile.txt").read_text().count("# of Calls") == 3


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
    assert "WRONG: tiny, qops, eager, decode-1" in out and "FAILED: qops-head8: MemoryError: no room" in out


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
