"""Saved experts open again in qops, and meet the rules of other readers or say which will refuse them."""

import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

import qops
from tests.checkpoints.checks import (
    assert_identical,
    assert_round_trip,
    logits,
    settings_of,
)
from tests.checkpoints.test_readers import objections, rule_for
from tests.support.moe import experts_of, mixture

SYMMETRIC, INT8 = qops.marlin_int4(symmetric=True, search=False), qops.marlin_int8(search=False)
pytestmark = pytest.mark.filterwarnings("ignore:this checkpoint asks for", "ignore:qops opens this")


def quantized(family, config, **sizes):
    model = mixture(family, **sizes).bfloat16()
    qops.quantize_(model, config)
    return model


def stacks_of(model):
    return [w for w in model.parameters() if isinstance(w, qops.MarlinQTensor) and w.ndim == 3]


@pytest.mark.parametrize(
    ("family", "config", "format"),
    [
        ("mixtral", qops.marlin_int4(search=False), None),
        ("mixtral", {"layers.0": None, "*": qops.marlin_int4(32)}, "gptq_v2"),
        ("deepseek_v3", {"experts.down_proj": INT8, "*": SYMMETRIC}, "gptq"),
        ("exaone_moe", SYMMETRIC, None),
        ("gpt_oss", SYMMETRIC, None),
        ("gpt_oss", {"experts": qops.marlin_mxfp4()}, None),
        ("llama4_text", {"layers.0": None, "*": qops.marlin_fp8(32)}, None),
        ("nemotron_h", qops.marlin_nvfp4(), None),
    ],
)
def test_round_trip(family, config, format, tmp_path):
    """The quantizer fits its groups to H and to I, which here gives the two stacks different ones."""
    sizes = {
        "nemotron_h": {"layers_block_type": ["attention", "moe"], "use_cache": False, "n_routed_experts": 4},
        "exaone_moe": {"num_experts": 4, "n_group": 1, "topk_group": 1},
    }.get(family, {})
    qops.quantize_(model := mixture(family, hidden_size=128, **sizes), config)
    loaded = assert_round_trip(model, tmp_path, format=format)
    assert stacks_of(loaded)
    if format is None:  # in GPTQ, the smaller groups are all that comes back
        assert [w.nbytes for w in stacks_of(loaded)] == [w.nbytes for w in stacks_of(model)]
        assert_identical(logits(loaded), logits(model))
    assert_identical(loaded.dequantize().state_dict(), model.dequantize().state_dict())


@pytest.mark.parametrize(
    ("family", "config", "expected"),
    [
        ("mixtral", SYMMETRIC, []),
        ("glm4_moe", {"experts": SYMMETRIC, "*": INT8}, []),
        ("qwen3_moe", {"layers.0": None, "*": qops.marlin_mxfp4()}, []),
        ("llama4_text", {"layers.0": None, "*": qops.marlin_int4(32)}, []),
        ("gpt_oss", {"experts": qops.marlin_mxfp4()}, []),
        ("qwen3_moe", qops.marlin_fp8(), ["vLLM and SGLang refuse weight-only FP8 in experts"]),
        ("mixtral", {"experts": None, "*": SYMMETRIC}, ["vLLM and SGLang refuse this architecture's float"]),
        ("qwen3_moe", qops.marlin_int4(), ["transformers refuses experts with zero points"]),
        ("qwen3_moe", qops.marlin_nvfp4(), ["transformers refuses NVFP4 experts"]),
        (
            "qwen3_moe",
            {"layers.0": qops.marlin_mxfp4(), "*": SYMMETRIC},
            ["transformers refuses experts whose"],
        ),
        (
            "qwen3_moe",
            {"down_proj": INT8, "*": SYMMETRIC},
            ["experts whose schemes", "all three projections"],
        ),
        (
            "gpt_oss",
            SYMMETRIC,
            ["transformers refuses this architecture's", "vLLM and SGLang refuse gpt-oss"],
        ),
    ],
)
def test_transformers_reads_the_same_weights_or_refuses_as_foretold(family, config, expected, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = quantized(family, config, hidden_size=128)
    said = objections(model, tmp_path)
    assert len(said) == len(expected) and all(map(re.search, expected, said)), said
    if any("transformers refuses" in line for line in said):
        with pytest.raises(
            (ValueError, RuntimeError), match=r"misreads these experts|conversion of the weights"
        ):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        return
    other, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    logits(other)  # which unpacks linear layers
    for theirs, ours in zip(experts_of(other), experts_of(model.dequantize()), strict=True):
        if family == "llama4_text":
            assert_identical(theirs[3].up_proj.weight, ours.gate_up_proj[3, :, 32:].T)
        else:
            assert_identical(dict(theirs.named_parameters()), dict(ours.named_parameters()))


def scheme_in_vllm(settings, name):
    """Its rule for a layer of experts: ignored, or the first target that matches, or that of linear layers."""

    def matches(target):
        return re.match(target[3:], name) if target.startswith("re:") else target == name

    if any(map(matches, settings["ignore"])):
        return None
    targets = {target: group for group in settings["config_groups"].values() for target in group["targets"]}
    return targets[next(filter(matches, targets), "Linear")]["weights"]


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq"])
def test_the_engines_find_each_layers_scheme(format, tmp_path):
    """They put a language model under a prefix of their own."""
    config = {"layers.0.mlp": None, "layers.1.mlp": INT8, "*": SYMMETRIC}
    quantized("qwen3_moe", config, num_hidden_layers=4).save_pretrained(tmp_path, format=format)
    settings = settings_of(tmp_path)
    for layer, bits in enumerate([None, 8, 4, 4]):
        name = f"language_model.model.layers.{layer}.mlp"
        if format == "gptq":
            router, experts = rule_for(settings, f"{name}.gate"), rule_for(settings, f"{name}.experts")
        else:
            router, experts, *others = (
                scheme_in_vllm(settings, f"{name}.{leaf}")
                for leaf in ("gate", "experts.0.gate_proj", "experts.0.up_proj", "experts.0.down_proj")
            )
            assert others == [experts] * 2
        assert router is None and (experts and experts.get("bits", experts.get("num_bits"))) == bits


def test_mixtral_gets_its_own_names_back(fixtures, tmp_path):
    folder = fixtures / "experts/gptq_mixtral_descact_g64"
    said = objections(qops.from_pretrained(folder), tmp_path, format="gptq")
    assert [line.partition(" (")[0] for line in said] == [
        "vLLM refuses act-order",
        "transformers refuses experts in this format",
    ]
    tensors = load_file(folder / "model.safetensors")
    for old, new in ("mlp", "block_sparse_moe"), ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2"):
        tensors = {key.replace(old, new): t for key, t in tensors.items()}
    assert_identical(load_file(tmp_path / "model.safetensors"), tensors)
    with pytest.raises(ValueError, match="experts, which transformers cannot read"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_dequantized_model_saves_as_a_float_one(fixtures, tmp_path):
    qops.from_pretrained(fixtures / "experts/gptq_mixtral_descact_g64").dequantize().save_pretrained(tmp_path)
    assert "model.layers.1.block_sparse_moe.experts.3.w2.weight" in load_file(tmp_path / "model.safetensors")


def test_saves_the_tensors_that_llm_compressor_wrote(fixtures, tmp_path):
    folder = fixtures / "experts/ct_w4a16_qwen3_moe"
    assert objections(qops.from_pretrained(folder), tmp_path) == []
    assert_identical(load_file(tmp_path / "model.safetensors"), load_file(folder / "model.safetensors"))


def test_a_drafters_float_experts_are_listed(tmp_path):
    model = quantized("qwen3_moe", SYMMETRIC)
    drafter = {"mtp.layers.0.mlp.experts.down_proj": torch.ones(4, 8, 8)}
    drafter["model.layers.2.mlp.experts.0.up_proj.weight"] = torch.ones(8, 8)
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | drafter)
    layers = ("mtp.layers.0", "model.layers.2", "model.layers.0")
    found = [scheme_in_vllm(settings_of(tmp_path), f"{name}.mlp.experts.0.up_proj") for name in layers]
    assert [each is None for each in found] == [True, True, False]


@pytest.mark.parametrize(
    ("config", "format", "message"),
    [
        (qops.marlin_mxfp4(), "mxfp4", "holds gpt-oss with all its experts in MXFP4"),
        (qops.marlin_mxfp4(), "gptq", r"cannot save .*0\.mlp\.experts: GPTQ holds integer weights"),
        (qops.marlin_int4(), "qqq", r"cannot save .*0\.mlp\.experts"),
    ],
)
def test_formats_that_cannot_hold_them(config, format, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        quantized("qwen3_moe", config).save_pretrained(tmp_path / "out", format=format)
    assert not (tmp_path / "out").exists()
