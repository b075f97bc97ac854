import errno
import json
import shutil
from pathlib import Path

import pytest
import torch

import qops
from qops.checkpoints.saving import SavePretrained
from tests.cli.conftest import CONTEXT, WORDS
from tests.quantize.test_calibration import same_weights

transformers = pytest.importorskip("transformers")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_it_writes_what_the_library_would(quantize, folder, tmp_path):
    out, _ = quantize(folder, tmp_path / "a/b", "--scheme", "int4-sym", "--group-size", 64, "--head", "int8")
    configs = {"lm_head": qops.marlin_int8(), "*": qops.marlin_int4(64, symmetric=True)}
    assert "with 8 layers quantized" in out
    assert same_weights(qops.from_pretrained(tmp_path / "a/b"), qops.from_pretrained(folder, configs))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "a/b").chat_template
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["b"]


@pytest.mark.parametrize(("scheme", "config"), [("int4", qops.marlin_int4()), ("qqq", qops.qqq_w4a8())])
def test_it_calibrates_and_keeps_the_dtype(quantize, folder, prose, tmp_path, scheme, config):
    _, err = quantize(folder, tmp_path / "out", "--scheme", scheme, "--calibration", prose, "--tokens", 600)
    assert "Calibrating on 600 tokens" in err
    assert "q_proj and 2 more: its Hessian was singular" in err  # their inputs are the 128 words
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([[WORDS.index(word) for word in prose.read_text().split()[:600]]])
    qops.quantize_(model, config, calibration=ids.split(CONTEXT, dim=1))
    assert same_weights(qops.from_pretrained(tmp_path / "out", dtype=torch.float32), model)
    assert qops.from_pretrained(tmp_path / "out").dtype == torch.bfloat16


def test_a_model_calibrates_itself_with_no_tokenizer(quantize, folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(tmp_path / "bare")
    quantize(tmp_path / "bare", tmp_path / "out", "--calibration", "self", "--dtype", "float32")
    qops.quantize_(model.float(), qops.marlin_int4(), calibration="self")
    assert same_weights(qops.from_pretrained(tmp_path / "out"), model)


def test_thorough_calibration_is_that_of_quantize_(quantize, refused, folder, prose, tmp_path, monkeypatch):
    calls, quantize_ = [], qops.quantize_
    monkeypatch.setattr(qops, "quantize_", lambda *args, **kw: calls.append(kw) or quantize_(*args, **kw))
    assert "add --calibration self" in refused("quantize", folder, tmp_path / "out", "--thorough")
    quantize(folder, tmp_path / "out", "--calibration", prose, "--tokens", 300, "--thorough")
    assert [call["thorough"] for call in calls] == [True]


def test_smoothing_can_be_turned_off(quantize, folder, prose, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    gains = model.model.layers[0].input_layernorm.weight.data
    gains[3] = 100
    model.save_pretrained(tmp_path / "float")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "float")
    for flag in "--smooth", "--no-smooth":
        quantize(tmp_path / "float", tmp_path / flag, "--scheme", "qqq", "--calibration", prose, flag)
        saved = qops.from_pretrained(tmp_path / flag).model.layers[0].input_layernorm.weight
        assert torch.equal(saved, gains) == (flag == "--no-smooth")


def test_it_converts_between_formats(quantize, fixtures, tmp_path):
    source = first = fixtures / "checkpoints" / "awq_gemm_g128"
    for format, method in ("gptq_v2", "gptq"), ("compressed-tensors", "compressed-tensors"):
        quantize(source, source := tmp_path / format, "--format", format)
        assert (
            json.loads((source / "config.json").read_text())["quantization_config"]["quant_method"] == method
        )
        assert same_weights(qops.from_pretrained(source), qops.from_pretrained(first))


def test_it_overwrites_only_a_checkpoint_and_only_if_asked(quantize, refused, folder, prose, tmp_path):
    (out := tmp_path / "out").mkdir()
    quantize(folder, out, "--format", "gptq")
    before = contents(tmp_path)
    assert "pass --overwrite" in refused("quantize", folder, out)
    assert "holds no checkpoint" in refused("quantize", folder, tmp_path, "--overwrite")
    assert "is a file" in refused("quantize", folder, prose, "--overwrite")
    assert "is in use" in refused("quantize", out, out, "--overwrite")
    assert "takes no --scheme" in refused("quantize", out, tmp_path / "other", "--scheme", "int8")
    assert "cannot hold nvfp4" in refused("quantize", folder, out, "--scheme", "nvfp4", "--format", "gptq")
    assert "missing.txt" in refused("quantize", folder, out, "--overwrite", "--calibration", "missing.txt")
    assert contents(tmp_path) == before
    quantize(folder, out, "--overwrite")
    assert not (out / "quantize_config.json").exists()


@pytest.mark.parametrize("config", ['{"port": 8080}', '{"model_type": "llama"}', "[]", "{"])
def test_a_config_alone_is_no_checkpoint(refused, folder, tmp_path, config):
    (tmp_path / "config.json").write_text(config)
    assert "holds no checkpoint" in refused("quantize", folder, tmp_path, "--overwrite")
    assert contents(tmp_path) == {tmp_path / "config.json": config.encode()}


def test_overwriting_takes_the_checkpoint_and_leaves_the_rest(quantize, folder, tmp_path):
    shutil.copytree(folder, out := tmp_path / "out")
    mine = "README.md", "train.py", "optimizer.bin", ".git/HEAD", "checkpoint-5/model.safetensors"
    stale = "pytorch_model.bin", "added_tokens.json", "additional_chat_templates/tools.jinja"
    for name in (*mine, *stale):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(name)
    quantize(folder, out, "--overwrite")
    assert [(out / name).read_text() for name in mine] == list(mine)
    assert not any((out / name).exists() for name in stale)


@pytest.mark.parametrize("way", ["link", "link to a link", "linked folder", "index"])
def test_nothing_that_the_source_needs_is_replaced(refused, folder, tmp_path, way):
    source, out = (shutil.copytree(folder, tmp_path / name) for name in ("source", "out"))
    weights = "model.safetensors"
    (source / weights).unlink()
    if way == "link to a link":
        (out / weights).unlink()
        (out / weights).symlink_to(folder / weights)
    if way == "linked folder":
        (source := tmp_path / "alias").symlink_to(out)
    elif way == "index":
        out = out.rename(source / "out")
        index = {"metadata": {}, "weight_map": {"lm_head.weight": f"out/{weights}"}}
        (source / f"{weights}.index.json").write_text(json.dumps(index))
    else:
        (source / weights).symlink_to(f"../out/{weights}")
    before = contents(tmp_path)
    assert "is in use" in refused("quantize", source, out, "--overwrite")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("step", ["writing", "renaming"])
@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), 1, "No space left"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_a_failure_leaves_the_old_checkpoint(
    run, folder, tmp_path, monkeypatch, step, error, status, message
):
    shutil.copytree(folder, out := tmp_path / "out")
    before, rename = contents(tmp_path), Path.rename

    def write(_, directory, **options):
        (directory / "config.json").write_text("{")
        raise error

    def rename_the_old_only(path, target):
        if path.parent.name == "new" and Path(target).parent == out and path.name == "config.json":
            raise error
        return rename(path, target)

    if step == "writing":
        monkeypatch.setattr(SavePretrained, "__call__", write)
    else:
        monkeypatch.setattr(Path, "rename", rename_the_old_only)
    code, _, err = run("quantize", folder, out, "--overwrite", "--device", "cpu")
    assert code == status
    assert message in err.splitlines()[-1]
    assert contents(tmp_path) == before
