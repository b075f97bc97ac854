"""All that has no fixture, and float checkpoints that are quantized as they load."""

import json
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers

import qops
from tests.checkpoints.checks import (
    INPUT_IDS,
    assert_identical,
    assert_round_trip,
    logits,
    quantized_weights,
    relative_error,
)
from tests.support import writer
from tests.support.writer import Edit, Q, ct_config, ct_group, tiny, write

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
FP8 = partial(ct_group, num_bits=8, type="float")


def gptq(**options):
    return GPTQ | options, partial(writer.gptq, **options)


def ct(group, layer, format="pack-quantized", **options):
    return ct_config(group, format=format), partial(layer, **options)


# The model's layers have 128 or 192 inputs.
CASES = {
    "gptq short last group": gptq(group_size=128, sym=False),
    "gptq short last group, act-order": gptq(group_size=128, sym=False, desc_act=True),
    "gptq group 16": gptq(group_size=16),
    "gptq group 16, act-order": gptq(group_size=16, desc_act=True),
    "gptq group 48": gptq(group_size=48, sym=False),
    "gptq group 96, act-order": gptq(group_size=96, desc_act=True),
    "gptq group beyond K": gptq(group_size=1024),
    "gptq 8-bit zero points": gptq(bits=8, sym=False),
    **{
        f"gptq int{n} words": (GPTQ | {"sym": False, "pack_dtype": f"int{n}"}, partial(writer.gptq, sym=False, word_bits=n))
        for n in (8, 16, 64)
    },
    "gptq v2 by format": (GPTQ | {"format": "GPTQ_V2", "sym": False}, partial(writer.gptq, sym=False, v2=True)),
    "gptq old keys": ({"w_bit": 8, "q_group_size": 32}, partial(writer.gptq, bits=8, group_size=32)),
    "gptq other keys": ({"method": "GPTQ", "wbits": 4, "group_size": 64, "dynamic": None}, writer.gptq),
    "awq": (AWQ | {"version": "GEMM", "modules_to_not_convert": None}, writer.awq),
    "awq symmetric": (AWQ | {"zero_point": False}, partial(writer.awq, zero_point=False)),
    "awq per channel": (AWQ | {"group_size": -1}, partial(writer.awq, group_size=-1)),
    "marlin by flag": (GPTQ | {"is_marlin_format": True, "group_size": 128}, writer.marlin),
    "marlin by format": (GPTQ | {"checkpoint_format": "marlin", "group_size": -1}, partial(writer.marlin, group_size=-1)),
    "ct per channel": ct(ct_group(strategy="channel", symmetric=False), writer.ct_int, group_size=-1, sym=False),
    "ct 8-bit zero points": ct(ct_group(num_bits=8, group_size=32, symmetric=False), writer.ct_int, bits=8, group_size=32, sym=False),
    "ct unpacked zero points": ct(ct_group(group_size=64, symmetric=False), writer.ct_int, sym=False, packed_zeros=False),
    "ct act-order": ct(ct_group(group_size=128, actorder="dynamic"), writer.ct_int, group_size=128, actorder=True),
    "ct unpacked int4": ct(ct_group(group_size=64), writer.ct_int, "int-quantized", packed=False),
    "ct unpacked int8": ct(ct_group(num_bits=8, group_size=-1), writer.ct_int, "int-quantized", bits=8, group_size=-1, packed=False),
    "ct fp8 per tensor": ct(FP8(strategy="tensor"), writer.ct_fp8, "float-quantized", block=(None, None)),
    "ct fp8 per group": ct(FP8(strategy="group", group_size=64), writer.ct_fp8, "naive-quantized", block=(1, 64)),
    "ct fp8 per block": ct(FP8(strategy="block", block_structure=[128, 128]), writer.ct_fp8, "float-quantized", block=(128, 128)),
    "ct fp8 oblong block": ct(FP8(strategy="block", block_structure="48x32"), writer.ct_fp8, "float-quantized", block=(48, 32)),
}  # fmt: skip


def assert_loads(folder, reference, weights, **options):
    model, info = qops.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values())
    assert_identical(quantized_weights(model), weights)
    assert relative_error(logits(model), logits(reference)) < 5e-3  # two float16 passes
    return model


@pytest.mark.parametrize("case", CASES)
def test_loads_exactly_and_round_trips(case, tmp_path, device):
    """Elsewhere, act-order, QQQ and Marlin files no longer load.

    https://github.com/vllm-project/vllm/issues/54809
    """
    (settings, layer), reference = CASES[case], tiny()
    weights = write(tmp_path, reference, settings, lambda name, n, k: layer(n, k))
    assert_round_trip(assert_loads(tmp_path, reference, weights, device_map=device), tmp_path)


@pytest.mark.parametrize("case", ["gptq short last group, act-order", "ct per channel", "ct fp8 per block"])
def test_sizes_that_fill_no_word(case, tmp_path):
    (settings, layer), reference = CASES[case], tiny(inner=133)
    weights = write(tmp_path, reference, settings, lambda name, n, k: layer(n, k))
    assert_round_trip(assert_loads(tmp_path, reference, weights), tmp_path)


@pytest.mark.parametrize(
    ("name", "settings", "layer"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 64, "model_file_base_name": "old"}, writer.gptq),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True}, writer.awq),
    ],
)
def test_settings_and_weights_under_old_names(name, settings, layer, tmp_path):
    reference = tiny()
    weights = write(tmp_path, reference, None, lambda name, n, k: layer(n, k))
    (tmp_path / name).write_text(json.dumps(settings), encoding="utf-8-sig")
    (tmp_path / "model.safetensors").rename(tmp_path / "old.safetensors")
    assert_round_trip(assert_loads(tmp_path, reference, weights), tmp_path)


def test_old_names_in_the_hub_cache(tmp_path):
    repository, commit, reference = tmp_path / "models--someone--old", "0" * 40, tiny()
    folder = repository / "snapshots" / commit
    weights = write(folder, reference, None, lambda name, n, k: writer.gptq(n, k))
    (folder / "quantize_config.json").write_text(json.dumps(GPTQ))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-64g.safetensors")
    (repository / "refs").mkdir()
    (repository / "refs/4bit").write_text(commit)
    assert_loads(
        "someone/old", reference, weights, cache_dir=tmp_path, revision="4bit", local_files_only=True
    )


def test_v2_named_only_beside_the_config(tmp_path):
    reference = tiny()
    weights = write(tmp_path, reference, GPTQ, lambda name, n, k: writer.gptq(n, k, v2=True))
    (tmp_path / "quantize_config.json").write_text(json.dumps(GPTQ | {"format": "gptq_v2"}))
    assert_loads(tmp_path, reference, weights)


def test_pickled_weights(tmp_path):
    reference = tiny()
    weights = write(tmp_path, reference, GPTQ, lambda name, n, k: writer.gptq(n, k))
    with Edit(tmp_path) as files:
        torch.save(files.tensors, tmp_path / "pytorch_model.bin")
    files.weights_path.unlink()
    assert_loads(tmp_path, reference, weights)


def test_targets_take_names_before_patterns_before_classes(tmp_path):
    settings = ct_config(
        ct_group(group_size=64),
        FP8(["re:.*self_attn"], strategy="channel") | {"format": "float-quantized"},
        ct_group([Q], type="float", group_size=32) | {"format": "mxfp4-pack-quantized"},
        format="mixed-precision",
        ignore=["lm_head", r"re:.*\.up_proj"],
    )

    def layer(name, n, k):
        if "up_proj" not in name:
            return (writer.ct_mxfp4 if name == Q else writer.ct_fp8 if "attn" in name else writer.ct_int)(
                n, k
            )

    reference = tiny()
    assert_round_trip(
        assert_loads(tmp_path, reference, write(tmp_path, reference, settings, layer)), tmp_path
    )


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("format", ["compressed-tensors", "gptq"])
def test_quantized_head(tied, format, tmp_path):
    reference = tiny(tie_word_embeddings=tied)
    weights = write(
        tmp_path, reference, GPTQ | {"lm_head": True}, lambda name, n, k: writer.gptq(n, k), head=True
    )
    model = assert_loads(tmp_path, reference, weights)
    assert_identical(model.model.embed_tokens.weight, reference.model.embed_tokens.weight)
    model.tie_weights()
    assert "lm_head" in quantized_weights(assert_round_trip(model, tmp_path, format=format))


def test_conv1d(tmp_path):
    reference = tiny("gpt2")
    weights = write(tmp_path, reference, GPTQ, lambda name, n, k: writer.gptq(n, k))
    model = assert_loads(tmp_path, reference, weights)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_round_trip(model, tmp_path)


def test_a_bias_that_the_architecture_lacks(tmp_path):
    reference = tiny()
    reference.get_submodule(Q).bias = torch.nn.Parameter(torch.randn(128).half())
    model = assert_loads(
        tmp_path, reference, write(tmp_path, reference, GPTQ, lambda name, n, k: writer.gptq(n, k))
    )
    assert_identical(model.get_submodule(Q).bias, reference.get_submodule(Q).bias)


def test_keys_that_transformers_renames(tmp_path):
    reference = tiny()
    weights = write(tmp_path, reference, GPTQ, lambda name, n, k: writer.gptq(n, k))
    with Edit(tmp_path) as files:
        files.tensors = {k.removeprefix("model.").replace("mlp", "ffn"): t for k, t in files.tensors.items()}
    model = assert_loads(tmp_path, reference, weights, key_mapping={"ffn": "mlp"}, dtype=torch.float32)
    assert {w.dtype for w in model.parameters()} == {torch.float32}


def test_another_auto_class(tmp_path):
    weights = write(tmp_path, tiny(), GPTQ, lambda name, n, k: writer.gptq(n, k))
    model = qops.from_pretrained(tmp_path, auto_class=transformers.AutoModel, use_cache=False)
    assert type(model) is transformers.LlamaModel and not model.config.use_cache
    assert_identical(quantized_weights(model), {k.removeprefix("model."): w for k, w in weights.items()})


def test_generate_and_pipeline(tmp_path, device):
    from tokenizers import Tokenizer, models

    write(tmp_path, tiny(), GPTQ, lambda name, n, k: writer.gptq(n, k))
    model = qops.from_pretrained(tmp_path, device_map="auto" if device == "cuda" else {"": "cpu"})
    assert model.device.type == device
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(96)}, unk_token="w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    tokens = model.generate(INPUT_IDS[:1, :1].to(device), **options)[0].tolist()
    placement = {"device": "cpu"} if device == "cpu" else {}
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, **placement)
    (result,) = pipeline("w3", return_tensors=True, **options)
    assert len(tokens) == 5 and result["generated_token_ids"] == tokens


def test_a_device_map_counts_quantized_bytes(tmp_path):
    reference = tiny(num_hidden_layers=8)
    reference.save_pretrained(tmp_path)
    memory = {"cpu": reference.get_memory_footprint() // 2}
    model = qops.from_pretrained(tmp_path, qops.marlin_int4(), device_map="auto", max_memory=memory)
    assert model.get_memory_footprint() < memory["cpu"]
    assert not any(w.is_meta for w in model.parameters())


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", qops.marlin_int4()),
        ("gpt2", qops.marlin_nvfp4()),
        ("gpt_neox", {"mlp.*": qops.marlin_fp8(), "*": qops.marlin_int8()}),
    ],
)
def test_quantizing_while_loading_equals_quantize_(model_type, config, tmp_path, device):
    reference = tiny(model_type)
    reference.save_pretrained(tmp_path, max_shard_size="100KB")
    options = {"dtype": torch.bfloat16, "device_map": device}
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)

    def wanted(module, name):
        return not name.endswith(("o_proj", "lm_head", "embed_out"))

    qops.quantize_(reference, config, wanted)
    model = qops.from_pretrained(tmp_path, config, filter_fn=wanted, **options)
    assert_identical(quantized_weights(model), quantized_weights(reference))
    assert_identical(logits(model), logits(reference))
    assert_round_trip(model, tmp_path)


def test_a_config_is_a_quantization_config_in_a_fresh_process(tmp_path):
    tiny().save_pretrained(tmp_path)
    script = """if True:
        import sys, qops
        config = qops.marlin_int4()
        assert "transformers" not in sys.modules
        from transformers import AutoModelForCausalLM
        model = AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=config)
        model.save_pretrained(sys.argv[1] + "/saved")
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    expected = quantized_weights(qops.from_pretrained(tmp_path, qops.marlin_int4()))
    assert len(expected) == 7
    assert_identical(quantized_weights(qops.from_pretrained(tmp_path / "saved")), expected)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mixtral", {"num_local_experts": 3}),
        ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    ],
)
def test_float_experts_are_kept(model_type, options, tmp_path):
    reference = tiny(model_type, torch.float32, **options)
    reference.save_pretrained(tmp_path)
    qops.quantize_(reference, configs := {"experts": None, "*": qops.marlin_int4()})
    model = qops.from_pretrained(tmp_path, configs)
    assert_identical(logits(assert_round_trip(model, tmp_path)), logits(reference))


def test_float_layers_that_transformers_splits(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    reference = transformers.NomicBertModel(transformers.NomicBertConfig(vocab_size=96, **sizes))
    reference.save_pretrained(tmp_path)
    with Edit(tmp_path) as files:
        assert any("Wqkv" in key for key in files.tensors)
    qops.quantize_(reference, qops.marlin_int4())
    model = qops.from_pretrained(tmp_path, qops.marlin_int4(), auto_class=transformers.AutoModel)
    model.save_pretrained(tmp_path / "saved")
    for loaded in (model, qops.from_pretrained(tmp_path / "saved", auto_class=transformers.AutoModel)):
        assert_identical(quantized_weights(loaded), quantized_weights(reference))


def test_a_float_checkpoint_without_a_config_stays_in_float(tmp_path):
    reference = tiny()
    reference.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="stays in float"):
        model = qops.from_pretrained(tmp_path)
    assert not model.is_quantized and not hasattr(model.config, "quantization_config")
    assert_identical(logits(model), logits(reference))


@pytest.mark.hub
def test_from_the_hub():
    model = qops.from_pretrained("openai-community/gpt2", qops.marlin_int8(search=False))
    assert len(quantized_weights(model)) == 48
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    prompt = tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt").input_ids
    assert tokenizer.decode(logits(model, prompt)[0, -1].argmax()) == " Thursday"
