"""Training over quantized experts, and programs of release 0.1.0, which left experts in float."""

import copy

import peft
import pytest
import torch

import qops
from tests.support.models import IDS
from tests.support.moe import experts_of, mixture

INT4 = qops.marlin_int4(32, search=False)
ONE_LAYER = {"num_hidden_layers": 1, "no_rope_layers": [1]}
ON_EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
each_layout = pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])


def quantized(family, config=INT4):
    qops.quantize_(model := mixture(family, **ONE_LAYER), config)
    return model


def gradients(model):
    model(input_ids=IDS, labels=IDS).loss.backward()
    return {name: w.grad for name, w in model.named_parameters() if w.grad is not None}


def assert_same(got, expected):
    assert got and all(t.any() for t in got.values())
    for name, t in got.items():
        torch.testing.assert_close(t, expected[name], rtol=0, atol=1e-3 * t.abs().max().item())


def turns_float():
    return pytest.warns(UserWarning, match="quantized experts become float again")


@each_layout
def test_gradients_pass_through_quantized_experts_and_reach_routers_and_biases(family):
    model = quantized(family)
    expected = gradients(copy.deepcopy(model).dequantize())
    model.gradient_checkpointing_enable()
    got = gradients(model.train())
    assert got.keys() == {n for n, w in model.named_parameters() if not isinstance(w, qops.MarlinQTensor)}
    assert_same(got, expected)


@each_layout
def test_experts_that_are_to_be_trained_become_float_under_their_optimizer(family):
    model = quantized(family)
    expected = gradients(copy.deepcopy(model).dequantize())
    for name, w in model.named_parameters():
        w.requires_grad = name.endswith("experts.gate_up_proj")
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad])
    with turns_float():
        assert_same(gradients(model), expected)
    before = experts_of(model)[0].gate_up_proj.clone()
    optimizer.step()
    assert not torch.equal(experts_of(model)[0].gate_up_proj, before)


def test_data_parallel_training_passes_over_frozen_experts_alone():
    model = quantized("gpt_oss", {"experts": INT4})
    assert "model.layers.0.mlp.experts.down_proj" in set(model._ddp_params_and_buffers_to_ignore)
    experts_of(model)[0].down_proj.requires_grad = True
    with turns_float():
        assert not set(model._ddp_params_and_buffers_to_ignore)


@each_layout
def test_an_adapter_on_experts_trains_loads_and_merges_but_no_pool_serves_it(family, tmp_path):
    config = peft.LoraConfig(r=2, init_lora_weights=False, **ON_EXPERTS)
    earlier = peft.get_peft_model(quantized(family).dequantize(), config)
    earlier.save_pretrained(tmp_path)
    with turns_float():
        model = peft.PeftModel.from_pretrained(quantized(family), tmp_path, is_trainable=True)
    assert_same(gradients(model), gradients(earlier))
    with torch.no_grad():
        torch.testing.assert_close(
            model.merge_and_unload()(IDS).logits, earlier(IDS).logits, atol=1e-3, rtol=0
        )
    with pytest.raises(ValueError, match="a pool serves no adapter of experts"):
        qops.lora.AdapterPool(quantized(family)).load("a", tmp_path)


def test_over_float_experts_all_linear_still_adapts_them_and_they_then_stay_float():
    model = quantized("qwen3_moe", {"experts": None, "*": INT4})
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    assert list(qops.quantize_(model, INT4).skipped.values()).count("an adapter is added to it") == 2
    assert any(".experts." in name for name in gradients(model))


@each_layout
def test_a_state_dict_with_float_experts_loads(family):
    earlier, model = quantized(family, {"experts": None, "*": INT4}), quantized(family)
    with turns_float():
        model.load_state_dict(earlier.state_dict())
    assert torch.equal(model(IDS).logits, earlier(IDS).logits)
