import re
import shutil

import pytest
import torch

import qops
from tests.cli.conftest import CONTEXT, WORDS
from tests.lora.adapters import Block, write

transformers = pytest.importorskip("transformers")


@pytest.fixture
def generate(run, folder):
    """The answer and the report, on the CPU unless the options say otherwise."""

    def generate(*options):
        code, out, err = run("generate", "--model", folder, "--device", "cpu", "-n", 8, *options)
        assert code == 0, err
        return out.rsplit("\n\n", 1)

    return generate


def quantized(folder, config):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model, qops.quantize_(model, config)


def greedy(model, text):
    prompt = torch.tensor([[WORDS.index(word) for word in text.split()]])
    return " ".join(WORDS[token] for token in model.generate(prompt, max_new_tokens=8)[0, -8:])


@pytest.mark.parametrize(
    ("options", "config", "text"),
    [
        ("", qops.marlin_int4(), "user: w1 w2 bot:"),
        ("--no-chat --scheme int4-sym --group-size 32", qops.marlin_int4(32, symmetric=True), "w1 w2"),
        ("--scheme mxfp4", qops.marlin_mxfp4(), "user: w1 w2 bot:"),
    ],
)
def test_answers_as_the_quantized_model_does(generate, folder, options, config, text):
    model, _ = quantized(folder, config)
    answer, report = generate("w1 w2", *options.split())
    assert answer == greedy(model, text)
    after = sum(w.nbytes for w in model.parameters()) / 1e6
    assert f"2.9 MB in float32 -> {after:.1f} MB, with 7 layers quantized" in report
    assert re.search(r"[\d.]+ tokens/s \(8 tokens", report)


def test_runs_on_each_device(generate, device):
    answer, report = generate("w1 w2", "--device", device)
    assert len(answer.split()) == 8
    assert report.endswith({"cpu": "eager\n", "cuda": "compiled\n"}[device])


def test_the_head_takes_a_scheme_of_its_own(generate, folder):
    model, _ = quantized(folder, {"lm_head": qops.marlin_int8(), "*": qops.marlin_int4()})
    answer, report = generate("w1 w2", "--head", "int8")
    assert answer == greedy(model, "user: w1 w2 bot:")
    assert "with 8 layers quantized" in report


def test_runs_a_quantized_checkpoint_as_it_is(generate, refused, folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    model, _ = quantized(folder, qops.marlin_int4(64))
    model.save_pretrained(tmp_path)
    assert generate("w3", "--model", tmp_path)[0] == greedy(model, "user: w3 bot:")
    assert "already quantized" in refused("generate", "--model", tmp_path, "--scheme", "int8")


def test_the_answer_ends_with_the_context(generate):
    answer, report = generate("w1 " * (CONTEXT - 1), "--no-chat", "--temperature", 0.8)
    assert len(answer.split()) == 1
    assert "too few to time" in report


@pytest.mark.parametrize(
    ("words", "cause"), [(0, "the prompt has no tokens"), (CONTEXT, f"takes {CONTEXT} in all")]
)
def test_a_prompt_that_cannot_be_answered_is_refused(refused, folder, words, cause):
    assert cause in refused("generate", "w1 " * words, "--no-chat", "--model", folder)


def test_a_folder_without_a_model_is_refused(refused, tmp_path):
    assert str(tmp_path) in refused("generate", "--model", tmp_path)
    assert f"there is no folder {tmp_path / 'absent'}" in refused("generate", "--model", tmp_path / "absent")


@pytest.mark.hub
def test_the_default_model_answers_sensibly(run):
    code, out, err = run("generate", "What is the capital of France?", "-n", 10, "--no-compile")
    assert code == 0, err
    assert "Paris" in out
    assert "with 210 layers quantized" in out


def test_each_adapter_gives_an_answer(generate, folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    write(tmp_path / "a", model, ["model.layers.0.self_attn.v_proj"], rank=20, lora_alpha=200)
    write(tmp_path / "b", model, ["lm_head"], lora_alpha=0)
    (bare, _), (first, report) = generate("w1 w2"), generate("w1 w2", "--adapter", tmp_path / "a")
    assert first != bare and "1 of 1 slots taken, max_rank=20, 1 layers" in report
    both, _ = generate("w1 w2", "--adapter", tmp_path / "a", "--adapter", tmp_path / "b")
    assert both == f"[{tmp_path / 'a'}]\n{first}\n[{tmp_path / 'b'}]\n{bare}"


def test_an_adapter_for_another_model_is_refused(run, folder, tmp_path):
    write(tmp_path / "a", Block())
    code, _, err = run("generate", "--model", folder, "--device", "cpu", "--adapter", tmp_path / "a")
    assert code == 1 and "an adapter is for another model" in err
