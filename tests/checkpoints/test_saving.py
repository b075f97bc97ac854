import copy
import gc
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import qops
from qops.tensor import from_plain
from tests.checkpoints.checks import (
    INPUT_IDS,
    assert_identical,
    assert_round_trip,
    logits,
    quantized_weights,
    relative_error,
    settings_of,
)
from tests.support.weights import KINDS, random_plain
from tests.support.writer import Edit, Q, tiny

PUBLISHED = Path(__file__).parent / "published"
CONFIGS = {
    "int4": qops.marlin_int4(),
    "int4 short last group": qops.marlin_int4(128),
    "int4 symmetric per channel": qops.marlin_int4(-1, symmetric=True),
    "int8 zero points": qops.marlin_int8(32, symmetric=False),
    "fp8": qops.marlin_fp8(),
    "fp8 blocks": qops.marlin_fp8(per="block"),
    "nvfp4": qops.marlin_nvfp4(),
    "mxfp4": qops.marlin_mxfp4(),
    "mixed": {
        "q_proj": qops.marlin_fp8(),
        "k_proj": qops.marlin_nvfp4(),
        "v_proj": None,
        "lm_head": qops.marlin_int8(),
        "*": qops.marlin_int4(),
    },
}


def quantized(config, *args, **options):
    model = tiny(*args, **options)
    qops.quantize_(model, config)
    return model


def with_weight(kind, name=Q):
    model = tiny(dtype=torch.bfloat16)
    layer = model.get_submodule(name)
    w = from_plain(random_plain(kind, *layer.weight.shape), torch.bfloat16)
    layer.weight = torch.nn.Parameter(w, requires_grad=False)
    qops.quantize_(model, qops.marlin_int4())
    return model


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(("dtype", "inner"), [(torch.bfloat16, 192), (torch.float32, 133)])
def test_round_trip_of_each_config(name, dtype, inner, tmp_path, device):
    model = tiny(dtype=dtype, inner=inner).to(device)
    qops.quantize_(model, CONFIGS[name])
    loaded = assert_round_trip(model, tmp_path)
    assert_identical(logits(loaded), logits(model))
    assert loaded.get_memory_footprint() == model.get_memory_footprint()


@pytest.mark.parametrize("kind", KINDS)
def test_round_trip_of_each_kind_of_weight(kind, tmp_path):
    assert_round_trip(with_weight(kind, "model.layers.0.mlp.down_proj"), tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_gptq_round_trip(model_type, dtype, tmp_path):
    config = {"mlp.*": qops.marlin_int4(128), "*.[co]_proj": None, "*": qops.marlin_int8(-1)}
    assert_round_trip(quantized(config, model_type, dtype), tmp_path, format="gptq")
    assert settings_of(tmp_path / "first")["quant_method"] == "gptq"
    assert (tmp_path / "first/quantize_config.json").exists()


@pytest.mark.parametrize("kind", ["int4_other_scales", "int4_act_order"])
def test_gptq_keeps_every_bit(kind, tmp_path):
    assert_round_trip(with_weight(kind), tmp_path, format="gptq")


@pytest.mark.parametrize(
    ("kind", "format", "message"),
    [
        ("nvfp4", "gptq", f"cannot save {Q}: GPTQ holds integer weights, not nvfp4"),
        ("int4_offsets", "gptq", f"cannot save {Q}: GPTQ has no place for float zero points"),
        ("int4_g64", "awq", "unknown format 'awq'"),
    ],
)
def test_a_refused_save_writes_nothing(kind, format, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        with_weight(kind).save_pretrained(tmp_path / "saved", format=format)
    assert not (tmp_path / "saved").exists()


def test_saving_changes_nothing(tmp_path):
    model = quantized(qops.marlin_int4(), tie_word_embeddings=True)

    def snapshot():
        return copy.deepcopy(vars(model.config)), set(vars(model)), [id(w) for w in model.parameters()]

    before, expected = snapshot(), logits(model)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    model.save_pretrained(tmp_path / "gptq", format="gptq")
    assert snapshot() == before
    assert_identical(logits(model), expected)
    loaded = qops.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_saving_over_the_source(tmp_path):
    model = quantized(qops.marlin_int4())
    model.save_pretrained(tmp_path, format="gptq")
    qops.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert_identical(logits(qops.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_copy_saves_its_own_weights(how, tmp_path):
    tiny().save_pretrained(tmp_path)
    model = qops.from_pretrained(tmp_path, qops.marlin_int4(), filter_fn=lambda module, name: name == Q)
    torch.save(model, tmp_path / "model.pt")
    other = (
        copy.deepcopy(model) if how == "deepcopy" else torch.load(tmp_path / "model.pt", weights_only=False)
    )
    qops.quantize_(other, qops.marlin_int8())
    assert len(quantized_weights(assert_round_trip(other, tmp_path / "other"))) == 7
    assert len(quantized_weights(assert_round_trip(model, tmp_path / "own"))) == 1


def test_a_model_is_freed_without_the_garbage_collector(tmp_path):
    quantized(qops.marlin_int4()).save_pretrained(tmp_path)
    gc.disable()
    try:
        weight = weakref.ref(qops.from_pretrained(tmp_path).get_submodule(Q).weight)
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq"])
def test_keys_keep_the_names_that_they_came_with(format, tmp_path):
    tiny().save_pretrained(tmp_path)
    with Edit(tmp_path) as files:
        files.tensors = {key.replace("mlp", "ffn"): t for key, t in files.tensors.items()}
    config, renaming = {"up_proj": None, "*": qops.marlin_int4()}, {"key_mapping": {"ffn": "mlp"}}
    model = qops.from_pretrained(tmp_path, config, **renaming)
    model.save_pretrained(tmp_path / "saved", format=format)
    layers = {key.rpartition(".")[0] for key in load_file(tmp_path / "saved/model.safetensors")}
    assert layers == {key.rpartition(".")[0] for key in files.tensors}
    assert_identical(logits(qops.from_pretrained(tmp_path / "saved", **renaming)), logits(model))


def test_transformers_opens_it_without_qops(tmp_path):
    """What the format cannot express must fail there, rather than load wrongly."""
    pytest.importorskip("compressed_tensors")
    bf16 = torch.bfloat16
    models = {name: quantized(config, "qwen2", bf16) for name, config in CONFIGS.items()}
    models |= {
        "float16, tied": quantized(qops.marlin_int4(), tie_word_embeddings=True),
        "groups of 8": quantized(qops.marlin_int4(), inner=200),
        "float32": quantized(qops.marlin_int4(), dtype=torch.float32),
        "float experts": quantized(
            {"experts": None, "*": qops.marlin_int4()}, "mixtral", bf16, num_local_experts=2
        ),
    }
    beyond = {"conv1d": quantized(qops.marlin_int4(), "gpt2"), "offsets": with_weight("int4_offsets")}
    models["a global scale in float64"] = qops.from_pretrained(PUBLISHED / "modelopt_nvfp4")
    beyond["qqq without whole tiles"] = quantized(qops.qqq_w4a8(32), inner=200)
    a8 = {
        "int8 activations": quantized(qops.qqq_w4a8(-1), inner=200),
        "fp8 activations": quantized(qops.w4a8_fp8()),
    }
    qqq = {"qqq": quantized(qops.qqq_w4a8(), inner=256)}
    for name, model in (models | beyond | a8 | qqq).items():
        model.save_pretrained(tmp_path / name)
    script = f"""if True:
        import pathlib, sys, torch, transformers
        sys.modules["qops"] = None
        for folder in pathlib.Path(sys.argv[1]).iterdir():
            try:
                model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
            except ValueError as error:
                (folder / "error").write_text(str(error))
                continue
            assert not any(info.values()), (folder, info)
            torch.save(model(torch.tensor({INPUT_IDS.tolist()})).logits.detach().float(), folder / "logits")
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    for name, model in models.items():
        error = relative_error(torch.load(tmp_path / name / "logits"), logits(model))
        assert error < 2 * torch.finfo(model.dtype).eps + 1e-6, name
    for name, model in a8.items():  # it rounds activations in its own way, and fp8 ones on a CPU too
        assert relative_error(torch.load(tmp_path / name / "logits"), logits(model)) < 0.05, name
    for name in beyond:
        assert "qops_extension" in (tmp_path / name / "error").read_text()
    assert (tmp_path / "qqq/error").exists()
