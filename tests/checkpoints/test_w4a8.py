"""QQQ checkpoints, and W4A8 in compressed-tensors."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import qops
from tests.checkpoints.checks import assert_identical, assert_round_trip, logits, relative_error, settings_of
from tests.checkpoints.test_bad_input import assert_refused
from tests.checkpoints.test_saving import quantized
from tests.support.writer import Edit, Q

NAMES = ["qqq_w4a8_g128", "qqq_w4a8_channelwise", "ct_w4a8_ignore"]
pytestmark = [
    pytest.mark.filterwarnings("ignore:qops runs w4a8_fp8 weight-only"),
    pytest.mark.filterwarnings("error:this checkpoint asks for"),
]


def schemes(model):
    return {name: w.scheme for name, w in model.named_parameters() if isinstance(w, qops.MarlinQTensor)}


@pytest.fixture
def edit(fixtures, tmp_path):
    def copy(name):
        for file in ("config.json", "model.safetensors"):
            shutil.copyfile(fixtures / "checkpoints" / name / file, tmp_path / file)
        return Edit(tmp_path)

    return copy


@pytest.mark.parametrize("name", NAMES)
def test_weights_and_logits(fixtures, name, device):
    """Elsewhere, act-order, QQQ and Marlin files no longer load.

    https://github.com/vllm-project/vllm/issues/54809
    """
    folder = fixtures / "checkpoints" / name
    expected = load_file(folder / "expected.safetensors")
    input_ids, exact, rounded = map(expected.pop, ("input_ids", "logits", "logits_act_quant"))
    model, info = qops.from_pretrained(folder, device_map=device, output_loading_info=True)

    assert not any(info.values())
    assert [s.activations for s in schemes(model).values()] == ["int8"] * (14 - name.endswith("ignore"))
    for key, w in expected.items():
        assert_identical(model.get_parameter(key).to(w.dtype).dequantize().cpu(), w)
    # Rounding the activations moves the tool's own logits by 2%, and a flipped rounding spreads.
    got = logits(model, input_ids)
    assert 0.005 < relative_error(got, exact) < 0.03
    assert relative_error(got, rounded.float()) < 0.03

    for key in schemes(model):
        layer = model.get_submodule(key.removesuffix(".weight"))
        layer.weight = torch.nn.Parameter(layer.weight.to(w.dtype).dequantize())
    assert relative_error(logits(model.to("cpu", torch.float32), input_ids), exact) < 1e-5


@pytest.mark.parametrize("name", NAMES)
def test_saves_the_tensors_that_the_tool_wrote(fixtures, name, tmp_path):
    folder = fixtures / "checkpoints" / name
    assert_round_trip(qops.from_pretrained(folder), tmp_path)
    assert_identical(load_file(tmp_path / "first/model.safetensors"), load_file(folder / "model.safetensors"))
    ours, theirs = settings_of(tmp_path / "first"), settings_of(folder)
    for key in theirs.keys() & {"quant_method", "bits", "group_size"}:
        assert ours[key] == theirs[key]


QQQ, CT = "qqq", "compressed-tensors"
MIXED_GROUPS = {
    "q_proj": qops.qqq_w4a8(-1),
    "k_proj": None,
    "lm_head": qops.qqq_w4a8(64),
    "*": qops.qqq_w4a8(32),
}
CASES = {
    "groups": (QQQ, qops.qqq_w4a8(64), {}),
    "short last group": (QQQ, qops.qqq_w4a8(), {"inner": 192}),
    "one group": (QQQ, qops.qqq_w4a8(256), {}),
    "per channel": (QQQ, qops.qqq_w4a8(-1), {"dtype": torch.bfloat16}),
    "mixed groups": (QQQ, MIXED_GROUPS, {"vocab_size": 128}),
    "no whole tiles": (CT, qops.qqq_w4a8(64), {"inner": 200}),
    "no whole tiles, per channel": (CT, qops.qqq_w4a8(-1), {"inner": 200}),
    "with weight-only layers": (CT, {"mlp": qops.qqq_w4a8(32), "*": qops.marlin_int4()}, {}),
    "fp8": (CT, qops.w4a8_fp8(), {"inner": 192}),
}


@pytest.mark.parametrize("case", CASES)
def test_round_trip(case, tmp_path):
    method, config, options = CASES[case]
    model = quantized(config, **options)
    loaded = assert_round_trip(model, tmp_path)
    assert settings_of(tmp_path / "first")["quant_method"] == method
    assert [s.activations for s in schemes(loaded).values()] == [
        s.activations for s in schemes(model).values()
    ]
    assert_identical(logits(loaded), logits(model))


@pytest.mark.parametrize("format", [QQQ, CT])
def test_conv1d_layers(format, tmp_path):
    model = quantized(qops.qqq_w4a8(32), "gpt2")
    assert_identical(logits(assert_round_trip(model, tmp_path, format=format)), logits(model))


@pytest.mark.parametrize(
    ("config", "options", "format", "message"),
    [
        (qops.qqq_w4a8(), {"inner": 200}, "qqq", "QQQ's tiles are"),
        (qops.marlin_int4(), {}, "qqq", "only weights that take int8"),
        (qops.qqq_w4a8(-1), {}, "gptq", "GPTQ cannot say"),
    ],
)
def test_a_format_that_cannot_hold_the_model_writes_nothing(config, options, format, message, tmp_path):
    with pytest.raises(ValueError, match=f"cannot save model.layers.0.*{message}"):
        quantized(config, **options).save_pretrained(tmp_path, format=format)
    assert not any(tmp_path.iterdir())


def test_the_spelling_of_the_original_tool(edit, fixtures, tmp_path):
    with edit("qqq_w4a8_channelwise") as files:
        files.config["quantization_config"] = {"quant_method": "qqq", "wbits": 4, "group_size": -1}
        files.tensors[f"{Q}.s_group"] = torch.empty(0).half()
    original = qops.from_pretrained(fixtures / "checkpoints/qqq_w4a8_channelwise")
    assert_identical(logits(qops.from_pretrained(tmp_path)), logits(original))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("s_group", lambda t: t[:0], "s_group is missing or empty"),
        ("s_group", lambda t: t.repeat(2, 1), "s_group has 4 groups"),
        ("s_group", lambda t: t / 0, "s_group reaches inf"),
        ("s_group", lambda t: t.float(), "s_group has dtype"),
        ("s_channel", lambda t: t * torch.nan, "s_channel gives scales that are not finite"),
        ("B", lambda t: t[:8], "B has shape"),
    ],
)
def test_bad_qqq_tensors(edit, name, spoil, message, tmp_path):
    with edit("qqq_w4a8_g128") as files:
        files.tensors[f"{Q}.{name}"] = spoil(files.tensors[f"{Q}.{name}"])
    assert_refused(tmp_path, f"{Q}: {message}")


@pytest.mark.parametrize(
    ("side", "key", "value"),
    [
        ("input_activations", "dynamic", False),
        ("input_activations", "symmetric", False),
        ("input_activations", "strategy", "tensor"),
        ("input_activations", "num_bits", 4),
        ("weights", "symmetric", False),
    ],
)
def test_other_kinds_of_w4a8_run_weight_only(edit, side, key, value, fixtures, tmp_path):
    with edit("ct_w4a8_ignore") as files:
        files.config["quantization_config"]["config_groups"]["group_0"][side][key] = value
        for name in [name for name in files.tensors if side == "weights" and name.endswith("weight_scale")]:
            files.tensors[name.replace("scale", "zero_point")] = files.tensors[name].mul(0).char()
    with pytest.warns(UserWarning, match="asks for (asymmetric )?int[48] activations"):
        model = qops.from_pretrained(tmp_path, dtype=torch.float32)
    expected = load_file(fixtures / "checkpoints/ct_w4a8_ignore/expected.safetensors")
    assert {s.activations for s in schemes(model).values()} == {None}
    assert relative_error(logits(model, expected["input_ids"]), expected["logits"]) < 0.005
