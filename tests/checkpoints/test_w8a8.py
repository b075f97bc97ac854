"""W8A8 checkpoints: what each dialect asks for, when qops obeys, and what other readers make of its files."""

import re
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file

import qops
from tests.checkpoints.checks import (
    assert_identical,
    assert_round_trip,
    logits,
    quantized_weights,
    relative_error,
    settings_of,
)
from tests.checkpoints.test_readers import objections
from tests.checkpoints.test_w4a8 import schemes
from tests.support.moe import mixture
from tests.support.writer import Edit, Q, ct_config, ct_fp8, ct_group, ct_int, tiny, write

SCALE = 0.03125
TENSOR, CHANNEL, BLOCK = (None, None), (1, None), (128, 128)
TOKENS, GROUPS = (
    {"strategy": "token", "dynamic": True},
    {"strategy": "group", "group_size": 128, "dynamic": True},
)


def compressed(kind, block, **activations):
    weights = {
        "strategy": {TENSOR: "tensor", CHANNEL: "channel", BLOCK: "block"}[block],
        "num_bits": 8,
        "type": kind,
    }
    weights |= {"block_structure": block} if block == BLOCK else {}
    group = ct_group(input_activations={"num_bits": 8, "type": kind} | activations, **weights)
    return ct_config(group, format=f"{kind}-quantized"), block if kind == "float" else None


def fp8(scheme, block):
    return {"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": block}, block or TENSOR


def checkpoint(folder, settings, block):
    def layer(_, n, k):
        tensors, w = ct_fp8(n, k, block) if block else ct_int(n, k, 8, k, packed=False)
        return tensors | {"input_scale": torch.tensor([SCALE])}, w

    return write(folder, tiny(hidden=256, inner=256), settings, layer)


def scalings(model):
    return {scheme.activations and scheme.scaling for scheme in schemes(model).values()}


CASES = {
    "compressed tokens": (compressed("float", CHANNEL, **TOKENS), "token"),
    "compressed groups": (compressed("float", BLOCK, **GROUPS), "group"),
    "compressed tensor": (compressed("float", TENSOR, strategy="tensor", dynamic=True), "tensor"),
    "compressed static": (compressed("float", TENSOR, strategy="tensor"), SCALE),
    "compressed int8": (compressed("int", CHANNEL, **TOKENS), "token"),
    "compressed int8 static": (compressed("int", CHANNEL, dynamic=False), SCALE),
    "fp8 tokens": (fp8("dynamic", None), "token"),
    "fp8 groups": (fp8("dynamic", BLOCK), "group"),
    "fp8 static": (fp8("static", None), SCALE),
    "modelopt static": (({"quant_algo": "FP8"}, TENSOR), SCALE),
    "modelopt tokens": (({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, CHANNEL), "token"),
}


@pytest.mark.parametrize("case", CASES)
def test_activations_are_rounded_as_the_checkpoint_says_on_request(case, tmp_path):
    expected = checkpoint(tmp_path, *CASES[case][0])
    with pytest.warns(UserWarning, match="runs it weight-only.* pass w8a8=True"):
        assert scalings(qops.from_pretrained(tmp_path)) == {None}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = qops.from_pretrained(tmp_path, w8a8=True)
    assert scalings(model) == {CASES[case][1]}
    assert_identical(quantized_weights(model), expected)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "qops opens this checkpoint")
        assert schemes(assert_round_trip(model, tmp_path)) == schemes(model)


@pytest.mark.parametrize(
    ("stored", "asked"),
    [
        (compressed("int", CHANNEL, symmetric=False, **TOKENS), "asymmetric int8"),
        (compressed("float", CHANNEL, **GROUPS | {"group_size": 64}), "FP8"),
        (compressed("float", CHANNEL, type="int", **TOKENS), "int8"),
        (fp8("dynamic", (64, 64)), "FP8"),
    ],
)
def test_other_activations_are_named_and_left_in_float(stored, asked, tmp_path):
    checkpoint(tmp_path, *stored)
    with pytest.warns(UserWarning, match=f"asks for {asked} activations; qops runs it weight-only.*dtype$"):
        assert scalings(qops.from_pretrained(tmp_path, w8a8=True)) == {None}


def test_a_bad_static_scale_is_refused_and_the_weights_still_load(tmp_path):
    checkpoint(tmp_path, *CASES["modelopt static"][0])
    for scale, message in (
        (torch.zeros(()), "static scale is 0"),
        (torch.ones(2), "has shape"),
        (None, "is missing"),
    ):
        with Edit(tmp_path) as files:
            del files.tensors[f"{Q}.input_scale"]
            files.tensors |= {} if scale is None else {f"{Q}.input_scale": scale}
        with pytest.raises(ValueError, match=f"{Q}: .*{message}"):
            qops.from_pretrained(tmp_path, w8a8=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert scalings(qops.from_pretrained(tmp_path, w8a8=False)) == {None}


@pytest.mark.filterwarnings("ignore:qops opens this", "ignore:.* could not be calibrated")
def test_stacked_experts_stay_weight_only(fixtures, tmp_path):
    with pytest.warns(UserWarning, match="stacked experts weight-only"):
        loaded = qops.from_pretrained(fixtures / "experts/fp8_block_qwen3_moe", w8a8=True)
    qops.quantize_(
        own := mixture(), qops.w8a8_int8(scaling="static"), calibration=[torch.arange(3, 83)[None]]
    )
    for model in loaded, own:
        weights = [w for w in model.parameters() if isinstance(w, qops.MarlinQTensor)]
        assert {(w.ndim, w.scheme.is_w8a8) for w in weights} == {(2, True), (3, False)}
    assert_identical(logits(assert_round_trip(own, tmp_path)), logits(own))


def test_llm_compressors_own_file(fixtures, device, tmp_path):
    folder = fixtures / "checkpoints/ct_fp8_dynamic"
    expected, model = load_file(folder / "expected.safetensors"), qops.from_pretrained(folder, w8a8=True)
    got = logits(model.to(device), expected["input_ids"])
    # Rounding the activations moves the tool's own logits by 5%, and a flipped rounding spreads.
    assert 0.02 < relative_error(got, expected["logits"]) < 0.08
    assert relative_error(got, expected["logits_act_quant"].float()) < 0.08
    assert objections(model, tmp_path) == []
    assert_identical(load_file(tmp_path / "model.safetensors"), load_file(folder / "model.safetensors"))
    ours, theirs = (
        settings_of(each)["config_groups"]["group_0"]["input_activations"] for each in (tmp_path, folder)
    )
    assert ours.items() <= theirs.items()
    assert scalings(qops.from_pretrained(tmp_path, w8a8=False)) == {None}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (qops.w8a8_int8(scaling="static"), []),
        (qops.w8a8_fp8("block"), []),
        (qops.w8a8_fp8("tensor", scaling="tensor"), ["vLLM and SGLang scale activations"]),
        (qops.w8a8_int8("block", scaling="token"), ["refuse .* int8 in blocks", "scale activations"]),
    ],
    ids=repr,
)
def test_compressed_tensors_rounds_a_saved_layer_as_qops_does(config, expected, tmp_path):
    pytest.importorskip("compressed_tensors")
    model, x = tiny(dtype=torch.float32, hidden=256, inner=256), torch.randn(1, 16, 256)
    x[0, 0], x[..., :128] = x[0, 0] * 3, x[..., :128] / 4
    batches = [torch.arange(96).view(4, 24)] if config.scaling == "static" else None
    qops.quantize_(model, config, calibration=batches)
    said = objections(model, tmp_path)
    assert len(said) == len(expected) and all(map(re.search, expected, said)), said

    other, ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), model.get_submodule(Q)
    logits(other)  # decompresses it
    got, theirs, unrounded = ours(x), other.get_submodule(Q)(x), x @ ours.weight.dequantize().T
    # Its dynamic int8 scales are max|x| / 127.5, so there the two roundings are independent.
    share = 2 if config.kind == "int8" and config.scaling != "static" else 0.01
    assert relative_error(got.detach(), theirs.detach()) < share * relative_error(got.detach(), unrounded)
