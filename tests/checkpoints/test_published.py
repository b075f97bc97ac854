"""Files that other tools wrote, against what those tools make of them. `published/record.py` says how."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import qops
from tests.checkpoints.checks import (
    assert_identical,
    assert_round_trip,
    logits,
    quantized_weights,
    relative_error,
)
from tests.checkpoints.test_bad_input import assert_refused
from tests.support.writer import Edit, Q

PUBLISHED = Path(__file__).parent / "published"
# Some tools round their decoded weights to float16. The others' are exact, as qops's are.
HALF, EXACT = 2e-3, 1e-5
NARROW = ["2-bit weights", "3-bit weights"]
CASES = {  # the tolerance, and all that loading must warn of
    "auto_round_sym": (HALF, NARROW),
    "auto_round_asym": (HALF, NARROW),
    "auto_round_awq": (HALF, []),
    "auto_round_as_gptq": (HALF, NARROW[1:]),
    "modelopt_nvfp4": (EXACT, ["FP4 activations", "quantized KV cache"]),
    "modelopt_mixed_fp8": (EXACT, ["FP8 activations"]),
    "modelopt_mixed_mx": (EXACT, ["FP4 and FP8 activations"]),
    "gptqmodel_2_and_3_bits": (HALF, NARROW),
    "gptqmodel_fp8": (HALF, []),
    "quark_signed": (EXACT, []),
    "quark_in_order": (EXACT, []),
    "fp8_blocks": (EXACT, ["FP8 activations"]),
    "fp8_byte_scales": (EXACT, ["FP8 activations"]),
    "compressed_mxfp8": (EXACT, ["FP8 activations"]),
}
pytestmark = pytest.mark.filterwarnings("ignore:this checkpoint asks|.-bit weights|qops opens this")


def assert_loads(folder, name):
    tolerance, notes = CASES[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        model, info = qops.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    messages = [str(w.message) for w in caught if w.category is UserWarning]
    assert len(messages) == len(notes), messages
    assert all(any(note in message for message in messages) for note in notes), messages
    assert not any(info.values())
    expected = load_file(PUBLISHED / name / "logits.safetensors")["logits"]
    assert relative_error(logits(model), expected) < tolerance
    return model


@pytest.fixture
def edit(tmp_path):
    return lambda name: Edit(shutil.copytree(PUBLISHED / name, tmp_path, dirs_exist_ok=True))


@pytest.mark.parametrize("name", CASES)
def test_loads_and_converts(name, tmp_path):
    model = assert_loads(PUBLISHED / name, name)
    assert len(quantized_weights(model)) == 7 - (name in ("auto_round_sym", "auto_round_asym"))
    assert_round_trip(model, tmp_path)
    assert "qops_extension" not in (tmp_path / "first/config.json").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_on_the_gpu(name, dtype):
    model = qops.from_pretrained(PUBLISHED / name, dtype=dtype, device_map="cuda")
    expected = load_file(PUBLISHED / name / "logits.safetensors")["logits"]
    assert relative_error(logits(model), expected) < 4 * torch.finfo(dtype).eps


def test_modelopt_with_its_own_settings_file_alone(edit, tmp_path):
    with edit("modelopt_nvfp4") as files:
        del files.config["quantization_config"]
    assert_loads(tmp_path, "modelopt_nvfp4")


@pytest.mark.parametrize("scale", ["weight_scale", "scale", "qscale_weight"])
def test_other_names_for_fp8_scales(scale, edit, tmp_path):
    with edit("fp8_byte_scales") as files:
        for key in [key for key in files.tensors if key.endswith("scale_inv")]:
            files.tensors[key.replace("weight_scale_inv", scale)] = files.tensors.pop(key).view(torch.uint8)
    assert_loads(tmp_path, "fp8_byte_scales")


def test_other_names_for_quarks_tensors(edit, tmp_path):
    with edit("quark_signed") as files:
        files.tensors = {
            key.replace("scales", "qscales").replace("qzeros", "qqzeros"): t
            for key, t in files.tensors.items()
        }
    assert_loads(tmp_path, "quark_signed")


def test_mxfp8_as_a_method(edit, tmp_path):
    with edit("compressed_mxfp8") as files:
        files.config["quantization_config"] = {"quant_method": "mxfp8", "activation_scheme": "dynamic"}
    assert_loads(tmp_path, "compressed_mxfp8")


def test_mxfp8_is_saved_as_it_came(tmp_path):
    folder = PUBLISHED / "compressed_mxfp8"
    qops.from_pretrained(folder).save_pretrained(tmp_path)
    assert_identical(*(load_file(each / "model.safetensors") for each in (tmp_path, folder)))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("auto_round_sym", {"data_type": "mx_fp"}, "the data_type 'mx_fp'"),
        ("auto_round_sym", {"extra_config": {"q_proj": {"data_type": "nv_fp"}}}, "'nv_fp' of q_proj"),
        ("auto_round_sym", {"packing_format": "auto_round:mlx"}, "the packing_format 'auto_round:mlx'"),
        ("auto_round_sym", {"packing_format": "auto_round"}, "qzeros gives every zero point as"),
        ("auto_round_sym", {"rotation_config": {"block_size": 32}}, "rotated .* rotation_config is"),
        ("auto_round_sym", {"bits": 5}, "5-bit weights"),
        ("auto_round_asym", {"act_bits": 8}, "act_bits is not supported"),
        ("gptqmodel_2_and_3_bits", {"sym": True, "dynamic": {"-:none": {}}}, "zero points .* span"),
        ("gptqmodel_fp8", {"weight_scale_semantics": "direct"}, "weight_scale_semantics 'direct'"),
        ("modelopt_nvfp4", {"quant_algo": "W4A16_AWQ"}, "the quant_algo 'W4A16_AWQ'"),
        ("modelopt_nvfp4", {"quant_algo": "MXFP4"}, "MXFP4 has groups of 32, but group_size is 16"),
        ("modelopt_mixed_mx", {"quantized_layers": {}}, "the config leaves that layer in float"),
        ("quark_signed", {"pack_method": "zigzag"}, "the pack_method 'zigzag'"),
        ("quark_signed", {"export": {"weight_format": "fake_quantized"}}, "'fake_quantized'"),
        ("fp8_blocks", {"fmt": "e5m2"}, "the fmt 'e5m2'"),
        ("fp8_blocks", {"weight_block_size": [32, 16]}, r"weight_scale_inv \(group size 16.* has shape"),
        ("fp8_blocks", {"weight_block_size": [0, 16]}, "weight_block_size must be"),
    ],
)
def test_settings_that_are_refused(name, settings, message, edit, tmp_path):
    with edit(name) as files:
        files.settings.update(settings)
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("name", "tensor", "value", "message"),
    [
        ("modelopt_nvfp4", "weight_scale_2", None, f"missing {Q}.weight_scale_2"),
        ("modelopt_nvfp4", "weight_scale_2", torch.tensor(torch.nan), "weight_scale_2 gives .* not finite"),
        ("modelopt_nvfp4", "pre_quant_scale", torch.ones(64), f"{Q}.pre_quant_scale changes a layer"),
        ("modelopt_nvfp4", "svdquant_lora_a", torch.ones(4, 64), f"{Q}.svdquant_lora_a changes a layer"),
        ("fp8_blocks", "weight_scale_inv", None, f"{Q}.weight holds 8-bit codes"),
        ("compressed_mxfp8", "weight_scale", torch.full((64, 2), 255).byte(), "scales that are not finite"),
    ],
)
def test_tensors_that_are_refused(name, tensor, value, message, edit, tmp_path):
    with edit(name) as files:
        files.tensors = {
            key: t for key, t in (files.tensors | {f"{Q}.{tensor}": value}).items() if t is not None
        }
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("name", "within"),
    [
        *((name, ()) for name in ("auto_round_as_gptq", "quark_signed", "fp8_blocks", "auto_round_awq")),
        ("quark_signed", ("export",)),
        ("gptqmodel_2_and_3_bits", ("dynamic", ".*attn")),
        ("modelopt_mixed_fp8", ("quantized_layers", Q)),
        ("auto_round_sym", ("extra_config", Q)),
        ("compressed_mxfp8", ("config_groups", "group_0", "weights")),
    ],
)
def test_unknown_settings_and_tensors_are_named(name, within, edit, tmp_path):
    with edit(name) as files:
        settings = files.settings
        for key in within:
            settings = settings[key]
        settings["twist"] = 3
        files.tensors |= {f"{Q}.knot": torch.ones(1), "model.layers.0.self_attn.k_scale": torch.ones(1)}
    with pytest.warns(UserWarning) as caught:
        qops.from_pretrained(tmp_path)
    said = "\n".join(str(w.message) for w in caught)
    assert all(word in said for word in ("twist", f"{Q}.knot", "self_attn.k_scale"))


@pytest.mark.parametrize("file", ["config.json", "quantize_config.json"])
def test_a_rotation_is_refused(file, edit, tmp_path):
    with edit("auto_round_as_gptq") as files:
        beside = dict(files.settings)
        (files.settings if file == "config.json" else beside)["rotation"] = "hadamard"
    (tmp_path / "quantize_config.json").write_text(json.dumps(beside))
    assert_refused(tmp_path, "rotated weights are not supported, and rotation is 'hadamard'")


@pytest.mark.parametrize(("activation", "kind"), [({"mode": "w4afp8"}, "FP8"), ("w4a_nvfp4", "FP4")])
def test_gptq_that_asks_for_rounded_activations(activation, kind, edit, tmp_path):
    with edit("auto_round_as_gptq") as files:
        files.settings["activation"] = activation
    with pytest.warns(UserWarning, match=f"asks for {kind} activations; qops runs it weight-only"):
        qops.from_pretrained(tmp_path)


@pytest.mark.parametrize("weights_too", [True, False])
def test_scales_for_a_quantized_cache_are_dropped(weights_too, edit, tmp_path):
    with edit("compressed_mxfp8") as files:
        if not weights_too:
            files.settings["config_groups"] = {}
            files.tensors = {key: t.bfloat16() for key, t in files.tensors.items() if "scale" not in key}
    expected = files.tensors[f"{Q}.weight"]
    if weights_too:
        expected = quantized_weights(qops.from_pretrained(tmp_path))[Q]
    with Edit(tmp_path) as files:
        files.settings["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor"}
        files.tensors |= {f"model.layers.0.self_attn.{x}_scale": torch.ones(1) for x in "kv"}
    with pytest.warns(UserWarning, match=r"quantized KV cache \(kv_cache_scheme\); qops drops") as caught:
        model = qops.from_pretrained(tmp_path)
    assert not any("k_scale" in str(w.message) for w in caught)
    assert_identical(quantized_weights(model).get(Q, model.get_submodule(Q).weight), expected)
