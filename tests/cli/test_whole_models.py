"""`qops quantize` keeps all of a model, whatever its kind, and all that lies beside it."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import qops
from tests.quantize.test_calibration import same_weights
from tests.quantize.test_model import quantized_names
from tests.support.models import KINDS, gemma3, llama, t5, whisper
from tests.support.moe import mixture

pytestmark = pytest.mark.filterwarnings("ignore:qops opens this checkpoint")


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_every_kind_of_model_comes_out_whole(kind, quantize, tmp_path):
    make, inputs, in_float = KINDS[kind]
    model = make().eval()
    model.save_pretrained(tmp_path / "in")
    _, err = quantize(tmp_path / "in", tmp_path / "out", "--scheme", "int8")
    loaded = qops.from_pretrained(tmp_path / "out")
    assert type(loaded) is type(model) and "Left out" not in err
    linears = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    assert quantized_names(loaded) == {name for name in linears if not any(p in name for p in in_float)}
    qops.quantize_(model, qops.marlin_int8())
    assert same_weights(loaded, model)
    assert torch.equal(loaded(**inputs)[0], model(**inputs)[0])


def test_a_vision_language_model_opens_without_qops(quantize, tmp_path):
    gemma3().save_pretrained(tmp_path / "in")
    quantize(tmp_path / "in", tmp_path / "out")
    model, info = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert type(model) is transformers.Gemma3ForConditionalGeneration and not info["missing_keys"]


@pytest.mark.parametrize("calibrated", [False, True])
def test_tensors_that_transformers_does_not_load_are_carried(calibrated, quantize, folder, prose, tmp_path):
    source = shutil.copytree(folder, tmp_path / "in")
    spare = {"mtp.fc.weight": torch.randn(4, 8), "mtp.norm.weight": torch.randn(4)}
    save_file(load_file(folder / "model.safetensors") | spare, source / "model.safetensors")
    flags = ("--calibration", prose) * calibrated
    quantize(source, tmp_path / "out", "--skip", "mlp", "--skip", "[qko]_proj", *flags)
    saved = load_file(tmp_path / "out/model.safetensors")
    assert all(torch.equal(saved[key], t) for key, t in spare.items())
    assert [key for key in saved if "packed" in key] == ["model.layers.0.self_attn.v_proj.weight_packed"]
    assert "mtp.fc" in json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["ignore"]


@pytest.mark.filterwarnings("ignore:.* has tensors that")
def test_a_conversion_names_the_quantized_tensors_that_it_cannot_carry(quantize, tmp_path):
    qops.quantize_(model := llama(), qops.marlin_int4())
    model.save_pretrained(tmp_path / "in", format="gptq_v2")
    spare = {"mtp.fc.qweight": torch.ones(8, 8).int(), "mtp.norm.weight": torch.ones(8)}
    save_file(load_file(file := tmp_path / "in/model.safetensors") | spare, file)
    assert "Left out these tensors: mtp.fc.qweight\n" in quantize(tmp_path / "in", tmp_path / "out")[1]
    assert spare.keys() & load_file(tmp_path / "out/model.safetensors").keys() == {"mtp.norm.weight"}


def test_side_files_are_copied_or_named(quantize, tmp_path):
    llama().save_pretrained(source := tmp_path / "in")
    kept = "preprocessor_config.json", "LICENSE", "modeling.py", "2_Dense/model.safetensors", "extra_head.pt"
    left = "checkpoint-5/optimizer.pt", "onnx/model.onnx", "tf_model.h5"
    for name in (*kept, *left, ".git/HEAD", "../secret"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    (source / "modules.json").write_text('[{"path": ""}, {"path": "2_Dense"}]')
    (source / "notes.txt").symlink_to(tmp_path / "secret")
    _, err = quantize(source, out := source / "int4")
    assert "these files: checkpoint-5, notes.txt (a link out of the folder), onnx, tf_model.h5\n" in err
    assert [(out / name).read_text() for name in kept] == list(kept)
    assert sum(path.is_file() for path in out.rglob("*")) == len(kept) + 4

    (out / "LICENSE").write_text("mine")
    _, err = quantize(source, out, "--overwrite")
    assert f"LICENSE ({out} has its own)" in err and "2_Dense" not in err and "int4," not in err
    assert (out / "LICENSE").read_text() == "mine"


def test_text_calibrates_an_encoder_decoder_but_no_speech_model(quantize, run, folder, prose, tmp_path):
    for name, model in ("t5", t5()), ("whisper", whisper()):
        model.resize_token_embeddings(128, mean_resizing=False)
        model.save_pretrained(tmp_path / name)
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / name)
    _, err = quantize(tmp_path / "t5", tmp_path / "out", "--calibration", prose, "--skip", "DenseReluDense")
    assert "Calibrating on" in err and "never reached" not in err
    # These refusals follow the loading, and so its progress bar.
    for cause, command in {
        "takes input_features": ("quantize", tmp_path / "whisper", tmp_path / "no", "--calibration", prose),
        "an answer needs a causal language model": ("generate", "w1", "--model", tmp_path / "out"),
        "perplexity needs a causal language model": ("eval", tmp_path / "out", "--text", prose),
    }.items():
        code, out, err = run(*command)
        assert (code, out) == (1, "") and cause in err.splitlines()[-1]
    assert not (tmp_path / "no").exists()


@pytest.mark.hub
@torch.no_grad()
def test_a_pretrained_encoder_keeps_its_meaning_and_its_modules(quantize, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    quantize(name, tmp_path, "--scheme", "fp8")
    assert (tmp_path / "1_Pooling/config.json").is_file()
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        "A cat sits on the mat.", return_tensors="pt"
    )
    models = qops.from_pretrained(tmp_path), transformers.AutoModel.from_pretrained(name)
    assert len(quantized_names(models[0])) == 36
    assert torch.cosine_similarity(*(model(**inputs)[0].mean(1) for model in models)) > 0.99


def test_a_mixture_of_experts(quantize, run, folder, prose, tmp_path):
    source, out = shutil.copytree(folder, tmp_path / "in"), tmp_path / "out"
    model = mixture("gpt_oss", vocab_size=128, num_hidden_layers=1, num_local_experts=2)
    model.bfloat16().save_pretrained(source)
    said, _ = quantize(source, out, "--scheme", "mxfp4", "--skip", "self_attn", "--calibration", prose)
    assert "with 2 layers quantized" in said
    assert "model.layers.0.mlp.experts.down_proj_blocks" in load_file(out / "model.safetensors")

    quantize(out, tmp_path / "converted", "--format", "compressed-tensors")
    commands = ("eval", "--text", prose, "--tokens", 20), ("generate", "w1 w2", "-n", 3, "--model")
    for command in commands:
        first, second = (run(*command, each, "--device", "cpu") for each in (out, tmp_path / "converted"))
        assert (first.code, second.code) == (0, 0), first.err + second.err
        assert first.out.strip() and first.out.partition("Size:")[0] == second.out.partition("Size:")[0]
