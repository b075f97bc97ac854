import peft
import pytest
import torch
import transformers
from torch import nn

import qops
from qops import marlin_int4, quantize_
from tests.quantize.test_model import quantized_names
from tests.support.models import DECODER, IDS, TEXT, gemma3, llama

CONFIG = marlin_int4(search=False)


def test_a_pattern_can_ask_for_a_whole_part():
    report = quantize_(gemma3(), {"vision_tower": CONFIG})
    assert len(report.quantized) == 6 and all(".vision_tower." in name for name in report.quantized)


def test_roles_are_found_in_any_model():
    experts = nn.ModuleDict({"gate": nn.Linear(64, 2), "experts": nn.ModuleList([nn.Linear(64, 64)])})
    model = nn.ModuleDict({"gate": nn.Linear(64, 64), "moe": experts, "classifier": nn.Linear(64, 2)})
    report = quantize_(model, CONFIG)
    assert {name: why.partition(";")[0] for name, why in report.skipped.items()} == {
        "moe.gate": "a router of experts",
        "classifier": "the model's head",
    }


@pytest.mark.parametrize("base", ["in memory", "float", "quantized"])
def test_a_classifier_trains_its_new_head(base, tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    if base == "in memory":
        quantize_(model := auto.from_config(transformers.LlamaConfig(**DECODER)), CONFIG)
    else:
        quantize_(model := llama(), CONFIG if base == "quantized" else {})
        model.save_pretrained(tmp_path)
        model = qops.from_pretrained(tmp_path, CONFIG if base == "float" else None, auto_class=auto)
    assert len(quantized_names(model)) == 7
    assert 0.01 < model.score.weight.std() < 0.03  # the config's initializer_range is 0.02
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"]))
    model(IDS, labels=torch.tensor([1])).loss.backward()
    assert model.score.modules_to_save["default"].weight.grad.any()
    model.save_pretrained(tmp_path / "adapter")


def test_a_pooler_is_new_too_but_a_lost_head_is_an_error(tmp_path):
    transformers.BertForMaskedLM(transformers.BertConfig(**TEXT)).save_pretrained(tmp_path)
    kind = transformers.BertForSequenceClassification
    model = kind.from_pretrained(tmp_path, num_labels=3, quantization_config=CONFIG)
    assert len(quantized_names(model)) == 6 and model(IDS).logits.isfinite().all()
    model.config.architectures = [kind.__name__]
    model.config.quantization_config = None
    model.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"missing bert\.pooler.*classifier\.weight"):
        qops.from_pretrained(tmp_path, CONFIG)


def test_a_head_can_change_its_size(tmp_path):
    kind = transformers.LlamaForSequenceClassification
    kind(transformers.LlamaConfig(**DECODER)).save_pretrained(tmp_path)
    model = qops.from_pretrained(tmp_path, CONFIG, num_labels=5, ignore_mismatched_sizes=True)
    assert model(IDS).logits.shape == (1, 5) and 0.01 < model.score.weight.std() < 0.03
    with pytest.raises(ValueError, match=r"score\.weight has shape \[2, 64\]"):
        qops.from_pretrained(tmp_path, CONFIG, num_labels=5)
