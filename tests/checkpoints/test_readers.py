"""What qops saves meets the rules of other readers, or saving says which of them will refuse it."""

import re
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file

import qops
from tests.checkpoints.checks import INPUT_IDS, assert_identical, quantized_weights, settings_of
from tests.checkpoints.test_saving import quantized, with_weight
from tests.support.writer import Q, tiny

SYMMETRIC = qops.marlin_int4(symmetric=True)
ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"


def objections(model, folder, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.save_pretrained(folder, **options)
    return [line[2:] for w in caught for line in str(w.message).splitlines() if line.startswith("- ")]


@pytest.mark.parametrize(
    ("config", "format", "expected"),
    [
        *((config, None, []) for config in (qops.marlin_int4(), qops.marlin_fp8(), qops.marlin_nvfp4())),
        (SYMMETRIC, "gptq", []),
        (qops.marlin_int4(), "gptq", ["GPTQModel refuses zero points", "vLLM and SGLang refuse GPTQ with"]),
        (qops.marlin_int4(), "gptq_v2", ["vLLM and SGLang refuse GPTQ with zero points"]),
        ({"mlp": qops.marlin_int8(), "*": SYMMETRIC}, "gptq", ["transformers refuses GPTQ layers"]),
        (qops.qqq_w4a8(-1), None, ["transformers, vLLM and SGLang refuse QQQ"]),
        (qops.qqq_w4a8(64), None, ["refuse QQQ", "GPTQModel refuses QQQ's groups"]),
        (qops.qqq_w4a8(64), "compressed-tensors", ["qops_extension"]),
        (qops.w4a8_fp8(64), None, ["SGLang refuses W4A8", "vLLM refuses FP8 activations"]),
        (qops.marlin_fp8(64), None, ["vLLM and SGLang refuse FP8 in groups"]),
        (qops.marlin_fp8(per="block"), None, ["SGLang refuses weight-only FP8 in blocks"]),
        ({"k_proj": None, "*": SYMMETRIC}, None, ["refuse layers that they fuse.*k_proj"]),
    ],
)
def test_saving_names_the_readers_that_will_refuse(config, format, expected, tmp_path):
    said = objections(quantized(config, inner=256), tmp_path, format=format)
    assert len(said) == len(expected) and all(map(re.search, expected, said)), said


@pytest.mark.parametrize("format", ["gptq_v2", "compressed-tensors"])
def test_act_order(format, tmp_path):
    said = objections(with_weight("int4_act_order", f"{MLP}.down_proj"), tmp_path, format=format)
    assert any(re.search(rf"vLLM.* act-order.*{MLP}.down_proj", line) for line in said)


def rule_for(settings, name):
    """As the engines look a layer up: None leaves it in float."""
    for pattern, overrides in settings.get("dynamic", {}).items():
        if re.match(pattern[2:], name):
            return None if pattern[0] == "-" else settings | overrides
    return settings


def test_dynamic_has_rules_for_fused_layers(tmp_path):
    config = {"[qkv]_proj": qops.marlin_int8(), "gate_proj": None, "up_proj": None, "*": SYMMETRIC}
    objections(quantized(config), tmp_path, format="gptq")
    settings = settings_of(tmp_path)
    bits = [rule_for(settings, f"{ATTENTION}.{name}")["bits"] for name in ("qkv_proj", "o_proj")]
    assert bits == [8, 4] and rule_for(settings, f"{MLP}.gate_up_proj") is None
    with pytest.raises(ValueError, match="mixed schemes, which transformers cannot read"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_gptq_lists_its_layers_for_transformers(tmp_path):
    model = quantized({"o_proj": None, "lm_head": SYMMETRIC, "*": SYMMETRIC}, inner=256)
    objections(model, tmp_path, format="gptq")
    settings = settings_of(tmp_path)
    taken = {
        name
        for name, _ in model.named_modules()
        if name.startswith(settings["block_name_to_quantize"])
        and name.endswith(tuple(settings["modules_in_block_to_quantize"][0]))
    }
    assert taken == set(quantized_weights(model))


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq"])
def test_float_experts_and_routers_are_left_out(format, tmp_path):
    sizes = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64}
    model = quantized(
        {"experts": None, "*": SYMMETRIC}, "qwen2_moe", shared_expert_intermediate_size=128, **sizes
    )
    objections(model, tmp_path, format=format)
    settings = settings_of(tmp_path)

    def is_float(name):
        if format == "gptq":
            return rule_for(settings, name) is None
        return any(re.match(entry[3:], name) for entry in settings["ignore"] if entry.startswith("re:"))

    assert all(is_float(f"{MLP}.{name}") for name in ("experts", "experts.0.up_proj", "gate"))
    assert not any(map(is_float, quantized_weights(model)))


def test_fp8_blocks_are_saved_as_blocks(tmp_path):
    objections(quantized(qops.marlin_fp8(per="block"), hidden=256, inner=320), tmp_path)
    (group,) = settings_of(tmp_path)["config_groups"].values()
    assert (group["weights"]["strategy"], group["weights"]["block_structure"]) == ("block", [128, 128])
    assert load_file(tmp_path / "model.safetensors")[f"{MLP}.down_proj.weight_scale"].shape == (2, 3)


@pytest.mark.parametrize("how", ["in place", "calibrated", "while loading"])
def test_fused_layers_share_their_global_scale(how, tmp_path):
    model = tiny(hidden=64, inner=64)
    model.get_submodule(Q).weight.data *= 3
    peak = model.get_submodule(Q).weight.abs().max().float()
    if how == "while loading":
        model.save_pretrained(tmp_path)
        model = qops.from_pretrained(tmp_path, qops.marlin_nvfp4())
    else:
        batches = [INPUT_IDS.repeat(4, 2)] if how == "calibrated" else None
        qops.quantize_(model, qops.marlin_nvfp4(), calibration=batches)
    assert objections(model, tmp_path) == []
    tensors = load_file(tmp_path / "model.safetensors")
    scales = {key.split(".")[-2]: t.item() for key, t in tensors.items() if "global" in key}
    assert scales["q_proj"] == scales["k_proj"] == scales["v_proj"] == pytest.approx(448 * 6 / peak.item())
    assert scales["gate_proj"] == scales["up_proj"] != scales["q_proj"] != scales["o_proj"]


def test_global_scales_that_differ_are_named(tmp_path):
    model = quantized({"q_proj": qops.marlin_nvfp4()})
    model.get_submodule(f"{ATTENTION}.k_proj").weight.data *= 3
    qops.quantize_(model, qops.marlin_nvfp4())
    (said,) = objections(model, tmp_path)
    assert "misread layers that they fuse" in said and Q in said


def test_an_architecture_that_initializes_packed_weights(tmp_path):
    pytest.importorskip("compressed_tensors")
    model, state = quantized(SYMMETRIC, "gpt_bigcode"), torch.get_rng_state()
    (said,) = objections(model, tmp_path)
    assert_identical(torch.get_rng_state(), state)
    assert said.startswith("transformers fails on packed layers") and "c_proj" in said
    with pytest.raises(AttributeError, match="weight"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
