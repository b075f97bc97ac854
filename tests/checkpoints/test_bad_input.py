"""Each refusal names the file, the tensor and the cause."""

import json
import shutil

import pytest
import torch

import qops
from tests.checkpoints.checks import assert_identical, quantized_weights
from tests.support import writer
from tests.support.writer import Edit, Q, ct_config, ct_group, tiny, write

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True}
KINDS = {
    "gptq": (GPTQ | {"desc_act": True}, lambda n, k: writer.gptq(n, k, desc_act=True)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64}, writer.awq),
    "marlin": (GPTQ | {"format": "marlin", "group_size": -1}, lambda n, k: writer.marlin(n, k, -1)),
    "ct": (
        ct_config(ct_group(group_size=64, symmetric=False, actorder="group")),
        lambda n, k: writer.ct_int(n, k, sym=False, actorder=True),
    ),
    "int": (ct_config(ct_group(group_size=64), format="int-quantized"), lambda n, k: writer.ct_int(n, k, packed=False)),
    "fp8": (ct_config(ct_group(num_bits=8, type="float", strategy="channel"), format="float-quantized"), writer.ct_fp8),
}  # fmt: skip


@pytest.fixture
def checkpoint(tmp_path):
    def make(kind):
        settings, layer = KINDS[kind]
        write(tmp_path, tiny(), settings, lambda name, n, k: layer(n, k))
        return Edit(tmp_path)

    return make


def assert_refused(folder, message, *args, **options):
    with pytest.raises(ValueError, match=message) as error:
        qops.from_pretrained(folder, *args, **options)
    assert str(folder) in str(error.value)


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        *(("gptq", f"{Q}.{name}") for name in ("qweight", "qzeros", "scales", "g_idx")),
        *(("ct", f"{Q}.weight_{name}") for name in ("packed", "scale", "zero_point", "g_idx")),
        ("awq", f"{Q}.qzeros"),
        ("marlin", f"{Q}.s"),
        ("fp8", f"{Q}.weight"),
        ("fp8", f"{Q}.weight_scale"),
        ("int", f"{Q}.weight_scale"),
        ("gptq", "model.norm.weight"),
        ("gptq", "lm_head.weight"),
    ],
)
def test_missing_tensor(kind, key, checkpoint, tmp_path):
    with checkpoint(kind) as files:
        del files.tensors[key]
    assert_refused(tmp_path, rf"model\.safetensors: .*(missing {key}|{key} is missing)")


def put(value):
    return lambda t: t.index_fill(0, torch.tensor([1]), value)


@pytest.mark.parametrize(
    ("kind", "key", "change", "cause"),
    [
        ("gptq", f"{Q}.g_idx", put(2), " spans 0 to 2, out of range"),
        ("gptq", f"{Q}.g_idx", put(-1), " spans -1 to 1, out of range"),
        ("gptq", f"{Q}.g_idx", lambda t: t[:-1], r" has shape \[127\]"),
        ("gptq", f"{Q}.qweight", lambda t: t[:-1], r".* has shape \[15, 128\]"),
        ("gptq", f"{Q}.qweight", lambda t: t[:, :64], r".* has shape \[16, 64\]"),
        ("gptq", f"{Q}.qweight", torch.Tensor.float, ".*float32"),
        ("gptq", f"{Q}.qzeros", lambda t: t[:1], r".* has shape \[1, 16\]"),
        ("gptq", f"{Q}.scales", put(float("nan")), " .*not finite"),
        ("gptq", "model.norm.weight", lambda t: t[:5], r" has shape \[5\]"),
        ("awq", f"{Q}.qweight", lambda t: t.T, r".* has shape \[16, 128\]"),
        ("marlin", f"{Q}.B", lambda t: t[:4], r" has shape \[4, 256\]"),
        ("ct", f"{Q}.weight_g_idx", put(7), " spans 0 to 7, out of range"),
        ("ct", f"{Q}.weight_shape", put(64), r" is \[128, 64\]"),
        ("ct", f"{Q}.weight_zero_point", lambda t: t.T, r" has shape \[2, 16\]"),
        ("int", f"{Q}.weight", put(8), " spans -8 to 8: more than 4 bits"),
        ("fp8", f"{Q}.weight", torch.Tensor.half, " has dtype torch.float16"),
    ],
)
def test_bad_tensor(kind, key, change, cause, checkpoint, tmp_path):
    with checkpoint(kind) as files:
        files.tensors[key] = change(files.tensors[key])
    named = key.replace(f"{Q}.", f"{Q}: ")
    assert_refused(tmp_path, rf"model\.safetensors: {named}{cause}")


def weights(**args):
    return {"config_groups": {"group_0": ct_group(**{"group_size": 64} | args)}}


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("gptq", {"bits": 5}, "config.json: 5-bit"),
        ("gptq", {"bits": 2}, r"_proj: qweight \(2 bits, \d+ inputs\) has shape"),
        ("gptq", {"dynamic": {".*q_proj": {"bits": 1}}}, "config.json: 1-bit"),
        ("gptq", {"dynamic": {"(": {}}}, "config.json: .*malformed"),
        ("gptq", {"group_size": 0}, "config.json: group_size must be"),
        ("gptq", {"checkpoint_format": "bitblas"}, "config.json: the format 'bitblas'"),
        ("gptq", {"quant_method": "hqq"}, "config.json: the quant_method 'hqq'"),
        ("gptq", {"bits": 8}, r"_proj: qweight \(8 bits, \d+ inputs\) has shape"),
        ("gptq", {"group_size": 32}, r"_proj: scales has \d groups, but .* group_size 32"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, r"_proj: qzeros gives every zero point as 7"),
        ("gptq", {"dynamic": {"-:.*q_proj": {}}}, f"{Q}.* the config leaves that layer in float"),
        ("gptq", {"is_marlin_format": True}, r"missing .*_proj\.B"),
        ("awq", {"version": "gemv"}, "config.json: .*GEMV"),
        ("awq", {"quant_method": "gptq"}, r"_proj: qweight .* has shape"),
        ("marlin", {"group_size": 64}, "has 1 groups, but .* group_size 64"),
        ("ct", weights(num_bits=3), "config.json: 3-bit"),
        ("ct", weights(type="float"), "config.json: 4-bit 'float' weights with group size 64"),
        ("ct", weights(strategy="token"), "config.json: the strategy 'token'"),
        ("ct", weights(qops_extension=2), "config.json: .*upgrade qops"),
        ("ct", weights(num_bits=8), r"_proj: weight_packed \(8 bits"),
        ("ct", weights(group_size=32), r"_proj: weight_scale \(group size 32"),
        ("ct", weights(), r"_proj: weight_zero_point is not 0, but the config says .* symmetric"),
        ("ct", {"format": "marlin-24"}, "config.json: the format 'marlin-24'"),
        ("ct", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "config.json: sparsity"),
        ("ct", {"transform_config": {"config_groups": {"u": {}}}}, "config.json: transforms"),
        ("ct", {"config_groups": {"W4A16": ["Linear"]}}, "config.json: .*malformed"),
    ],
)
def test_bad_settings(kind, settings, message, checkpoint, tmp_path):
    with checkpoint(kind) as files:
        files.settings.update(settings)
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("gptq", {"num_hidden_layers": 2}, r"missing model\.layers\.1\..* and 4 more"),
        ("gptq", {"intermediate_size": 256}, r"mlp\.\w+: qweight .*(256|32)"),
        ("awq", {"intermediate_size": 256}, r"mlp\.\w+: qweight holds .* config makes it .*256"),
        (
            "gptq",
            {"quantization_config": None},
            "is quantized, but the checkpoint has no quantization_config",
        ),
    ],
)
def test_config_of_another_model(kind, config, message, checkpoint, tmp_path):
    with checkpoint(kind) as files:
        files.config.update(config)
    assert_refused(tmp_path, message)


def test_zero_points_that_contradict_sym_are_reported_and_used(tmp_path):
    """Elsewhere, GPTQ v1 and v2 are mixed up: https://github.com/vllm-project/vllm/issues/26092"""
    expected = write(tmp_path, tiny(), GPTQ, lambda name, n, k: writer.gptq(n, k, sym=False))
    with pytest.warns(
        UserWarning, match=r"sym: true, but the zero points in .*qzeros span 0 to 15"
    ) as caught:
        assert_identical(quantized_weights(qops.from_pretrained(tmp_path)), expected)
    assert len(caught) == 1


@pytest.mark.parametrize("keep", [0, 100, -100])
@pytest.mark.parametrize("dtype", ["float16", None])
def test_truncated_file(keep, dtype, checkpoint, tmp_path):
    with checkpoint("gptq") as files:
        files.config["dtype"] = dtype
    files.weights_path.write_bytes(files.weights_path.read_bytes()[:keep])
    assert_refused(tmp_path, r"safetensors.* is truncated or corrupt")


def test_missing_shard(tmp_path):
    model = tiny()
    qops.quantize_(model, qops.marlin_int4())
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    (shard,) = tmp_path.glob("model-00002-*")
    shard.unlink()
    assert_refused(tmp_path, f"{shard.name} is missing")


def test_several_weights_files_or_none(checkpoint, tmp_path):
    checkpoint("gptq").weights_path.rename(tmp_path / "a.safetensors")
    shutil.copy(tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    assert_refused(tmp_path, "a.safetensors, b.safetensors: choose one with weights_file=")
    assert len(quantized_weights(qops.from_pretrained(tmp_path, weights_file="b.safetensors"))) == 7
    for path in tmp_path.glob("*.safetensors"):
        path.unlink()
    assert_refused(tmp_path, "no safetensors file")


def test_a_pickle_of_more_than_tensors(checkpoint, tmp_path):
    checkpoint("gptq").weights_path.unlink()
    torch.save({"weight": json.JSONDecoder}, tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, r"pytorch_model\.bin .*Weights only load failed")


def test_settings_that_are_not_json(tmp_path):
    tiny().save_pretrained(tmp_path)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4,')
    assert_refused(tmp_path, r"quantize_config\.json is not valid JSON")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("\ufeff{}", "BOM"), ('{"a": 1,}', "line 1"), ("[" * 10**5, "recursion")],
    ids=lambda text: ascii(text[:9]),
)
def test_a_config_that_is_not_json(text, cause, tmp_path):
    (tmp_path / "config.json").write_text(text, encoding="utf-8")
    assert_refused(tmp_path, rf"config\.json is not a JSON object: .*{cause}")


def test_float_weights_under_a_quantized_config(tmp_path):
    write(tmp_path, tiny(), GPTQ, lambda name, n, k: None)
    assert_refused(tmp_path, "has no quantized layer")


def test_a_config_for_a_quantized_checkpoint(checkpoint, tmp_path):
    checkpoint("gptq")
    assert_refused(tmp_path, "is already quantized", qops.marlin_int8())


def test_a_float_weight_that_is_not_finite(tmp_path):
    tiny().save_pretrained(tmp_path)
    with Edit(tmp_path) as files:
        files.tensors[f"{Q}.weight"][3, 4] = float("inf")
    assert_refused(tmp_path, f"{Q}.weight is not finite", qops.marlin_int4())
    with pytest.raises(TypeError, match="expected a config such as"):
        qops.from_pretrained(tmp_path, "int4")


def test_an_activation_that_awq_scaled(checkpoint, tmp_path):
    with checkpoint("awq") as files:
        files.tensors["model.layers.0.mlp.act_fn.scales"] = torch.rand(192)
    assert_refused(tmp_path, r"act_fn\.scales scales an activation")
