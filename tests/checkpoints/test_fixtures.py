"""Checkpoints that the real tools wrote, against the values that those tools computed."""

import pytest
import torch
from safetensors.torch import load_file

import qops
from tests.checkpoints.checks import assert_identical, assert_round_trip, logits, relative_error

NAMES = [
    "gptq_w4_sym_g128",
    "gptq_w4_asym_g32",
    "gptq_v2_w4_asym_g128",
    "gptq_w4_descact_g64",
    "gptq_w4_channelwise",
    "gptq_w8_sym_g128",
    "gptq_dynamic",
    "gptq_autogptq_legacy",
    "awq_gemm_g128",
    "ct_w4a16_sym",
    "ct_w4a16_asym",
    "ct_w8a16_sharded",
    "ct_fp8_dynamic",
    "ct_nvfp4a16",
    "ct_mxfp4a16",
    "ct_w4a16_actorder_group",
]
pytestmark = pytest.mark.filterwarnings("ignore:this checkpoint asks for FP8")


@pytest.mark.parametrize("name", NAMES)
def test_weights_and_logits(fixtures, name, device):
    folder = fixtures / "checkpoints" / name
    expected = load_file(folder / "expected.safetensors")
    input_ids, expected_logits = expected.pop("input_ids"), expected.pop("logits")
    expected.pop("logits_act_quant", None)
    model, info = qops.from_pretrained(folder, device_map=device, output_loading_info=True)

    assert not any(info.values())
    layers = [m for m in model.model.modules() if isinstance(m, torch.nn.Linear)]
    assert sum(isinstance(m.weight, qops.MarlinQTensor) for m in layers) == 14 - (name == "gptq_dynamic")
    assert all(w.device.type == device for w in model.parameters())
    assert_identical({key: model.get_parameter(key).dequantize().cpu() for key in expected}, expected)

    # The tools' own 16-bit passes are off by 1e-3 and 8e-3. A wrong zero point or order gives 0.19 or more.
    tolerance = {torch.float16: 3e-3, torch.bfloat16: 2e-2}[model.dtype]
    assert relative_error(logits(model, input_ids), expected_logits) < tolerance

    # The expected logits are a float32 pass over the rounded weights, so this holds all of them to account.
    for layer in layers:
        if isinstance(layer.weight, qops.MarlinQTensor):
            layer.weight = torch.nn.Parameter(layer.weight.dequantize())
    assert relative_error(logits(model.to("cpu", torch.float32), input_ids), expected_logits) < 1e-5


@pytest.mark.parametrize("name", NAMES)
def test_round_trip(fixtures, name, tmp_path):
    model = qops.from_pretrained(fixtures / "checkpoints" / name)
    assert_identical(logits(assert_round_trip(model, tmp_path)), logits(model))


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("ct_") and "sharded" not in name])
def test_saves_the_tensors_that_compressed_tensors_wrote(fixtures, name, tmp_path):
    folder = fixtures / "checkpoints" / name
    qops.from_pretrained(folder).save_pretrained(tmp_path)
    assert_identical(load_file(tmp_path / "model.safetensors"), load_file(folder / "model.safetensors"))


@pytest.mark.parametrize(
    "name", ["gptq_w4_asym_g32", "gptq_w4_descact_g64", "gptq_dynamic", "gptq_v2_w4_asym_g128"]
)
def test_saves_the_tensors_that_gptqmodel_wrote(fixtures, name, tmp_path):
    folder = fixtures / "checkpoints" / name
    assert_round_trip(qops.from_pretrained(folder), tmp_path, format="gptq_v2" if "v2" in name else "gptq")
    assert_identical(load_file(tmp_path / "first/model.safetensors"), load_file(folder / "model.safetensors"))


def test_says_that_fp8_activations_are_not_quantized(fixtures):
    with pytest.warns(UserWarning, match="asks for FP8 activations; qops runs it weight-only"):
        qops.from_pretrained(fixtures / "checkpoints/ct_fp8_dynamic")
