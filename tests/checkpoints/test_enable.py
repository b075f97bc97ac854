"""`qops.enable()`, and the way back to float."""

import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.quantizers import AutoQuantizationConfig

import qops
from tests.quantize.test_calibration import same_weights
from tests.quantize.test_model import language_model, quantized_names
from tests.support.models import IDS, llama

CONFIG = qops.marlin_int4(symmetric=True, search=False)
LORA = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj"], "init_lora_weights": False}


@pytest.fixture
def enabled(undo_enable):
    qops.enable()
    qops.enable()


@pytest.fixture
def saved(tmp_path):
    qops.quantize_(model := llama(), CONFIG)
    model.save_pretrained(tmp_path)
    return model


def as_lm_eval_does(folder):
    settings = transformers.AutoConfig.from_pretrained(folder).quantization_config
    options = {"quantization_config": AutoQuantizationConfig.from_dict(settings), "gguf_file": None}
    return AutoModelForCausalLM.from_pretrained(folder, subfolder="", device_map={"": "cpu"}, **options)


LOADERS = {
    "auto": AutoModelForCausalLM.from_pretrained,
    "class": lambda folder: transformers.LlamaForCausalLM.from_pretrained(
        folder, attn_implementation="eager"
    ),
    "lm-eval": as_lm_eval_does,
    "qops": qops.from_pretrained,
}


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq"])
@pytest.mark.parametrize("loader", LOADERS)
def test_any_loader_gives_qops_layers(loader, format, enabled, saved, tmp_path):
    saved.save_pretrained(tmp_path, format=format)
    model = LOADERS[loader](tmp_path)
    assert len(quantized_names(model)) == 7 and same_weights(model, saved)


def test_a_pipeline_finds_settings_beside_the_config(enabled, saved, tmp_path):
    saved.save_pretrained(tmp_path, format="gptq")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    tokenizer = transformers.ByT5Tokenizer()
    pipeline = transformers.pipeline("text-generation", str(tmp_path), tokenizer=tokenizer, device="cpu")
    assert len(quantized_names(pipeline.model)) == 7


@pytest.mark.parametrize(
    "kind", [peft.AutoPeftModelForCausalLM, AutoModelForCausalLM, transformers.LlamaForCausalLM]
)
def test_an_adapter_brings_its_quantized_base(kind, enabled, saved, tmp_path):
    model = peft.get_peft_model(qops.from_pretrained(tmp_path), peft.LoraConfig(**LORA))
    model.save_pretrained(tmp_path / "adapter")
    loaded = kind.from_pretrained(str(tmp_path / "adapter"), device_map="cpu")
    assert sum(isinstance(w, qops.MarlinQTensor) for w in loaded.parameters()) == 7
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)


def test_other_checkpoints_load_as_before(enabled, tmp_path):
    model = llama()
    model.config.quantization_config = {"quant_method": "unheard-of"}
    model.save_pretrained(tmp_path)
    assert same_weights(AutoModelForCausalLM.from_pretrained(tmp_path), model)
    del model.config.quantization_config
    model.save_pretrained(tmp_path)
    assert not hasattr(transformers.LlamaForCausalLM.from_pretrained(tmp_path), "_qops_unloaded")
    assert (
        len(quantized_names(AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=CONFIG))) == 7
    )


def test_a_request_for_float_is_obeyed(enabled, saved, tmp_path):
    asked = transformers.FineGrainedFP8Config(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=asked)
    assert not quantized_names(model) and same_weights(model, saved)


def test_nothing_changes_until_it_is_called(saved, tmp_path):
    qops.from_pretrained(tmp_path)
    assert not quantized_names(AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("loaded", [False, True])
@torch.no_grad()
def test_dequantize_gives_a_float_model(loaded, tmp_path):
    model, configs = language_model("gpt2", tie_word_embeddings=True), {"lm_head": CONFIG, "*": CONFIG}
    model.save_pretrained(tmp_path)
    model = qops.from_pretrained(tmp_path, configs if loaded else {})
    qops.quantize_(model, configs)
    before = copy.deepcopy(model)
    assert model.dequantize() is model
    assert not quantized_names(model) and same_weights(model, before)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert all(w.requires_grad and w.is_contiguous() for w in model.parameters())
    model.half().save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert before.dequantize(torch.bfloat16)(IDS).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("first", ["adapter", "dequantize"])
@torch.no_grad()
def test_an_adapter_merges_after_dequantize(first, saved, tmp_path):
    model = peft.get_peft_model(qops.from_pretrained(tmp_path), peft.LoraConfig(**LORA))
    model.save_pretrained(tmp_path / "adapter")
    expected = model(IDS).logits
    if first == "adapter":
        model.dequantize()
        assert all(w.requires_grad == ("lora_" in name) for name, w in model.named_parameters())
    else:
        model = peft.PeftModel.from_pretrained(
            qops.from_pretrained(tmp_path).dequantize(), tmp_path / "adapter"
        )
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert load_file(tmp_path / "merged/model.safetensors").keys() == llama().state_dict().keys()
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(IDS).logits, expected
    )


@pytest.mark.filterwarnings("ignore:qops opens this checkpoint")
def test_experts(enabled, fixtures, tmp_path):
    """What makes transformers refuse a file must not stop a tool that parses its settings."""
    model = AutoModelForCausalLM.from_pretrained(fixtures / "experts/mxfp4_gpt_oss")
    assert isinstance(model.model.layers[0].mlp.experts.down_proj, qops.MarlinQTensor)
    model.save_pretrained(tmp_path, format="compressed-tensors")
    assert torch.equal(as_lm_eval_does(tmp_path)(IDS).logits, model(IDS).logits)
