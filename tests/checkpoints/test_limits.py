"""A checkpoint costs what its files hold, whatever it claims."""

import json

import pytest
import torch
import transformers

import qops
from tests.checkpoints.checks import assert_identical, logits
from tests.checkpoints.test_bad_input import GPTQ, assert_refused
from tests.checkpoints.test_saving import quantized, with_weight
from tests.support import writer
from tests.support.work import Allocations, count_steps, small_allocations
from tests.support.writer import Edit, Q, tiny, write

INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("model_type", "claim", "message"),
    [
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, and the limit is 4,096"),
        ("qwen2", {"num_hidden_layers": 10**12, "layer_types": None}, "num_hidden_layers is"),
        ("gpt2", {"n_layer": 4097}, "n_layer is 4097"),
        ("llama", {"text_config": {"num_hidden_layers": 1e9}}, "num_hidden_layers is"),
        ("llama", {"num_labels": 10**9}, "num_labels is"),
        ("llama", {"hidden_size": 2**40}, "hidden_size is"),
        ("llama", {"vocab_size": 10**30}, "vocab_size is"),
        ("llama", {"head_dim": 2**62}, "head_dim is"),
        ("llama", {"hidden_size": 2**20}, r"config makes it \[.*1048576"),
        ("llama", {"vocab_size": 2**24}, r"config makes it \[16777216"),
        ("llama", {"intermediate_size": 2**23}, r"mlp\..*8388608"),
        ("mixtral", {"num_local_experts": 10**9}, "num_local_experts is"),
        ("mixtral", {"intermediate_size": 2**20}, r"experts\.\w+ has shape .*(1048576|2097152)"),
        ("gptj", {"n_positions": 2**28}, "bytes of masks and position tables"),
    ],
)
@pytest.mark.parametrize("stored", ["float", "quantized"])
def test_a_config_that_claims_too_much(model_type, claim, message, stored, tmp_path):
    model, config = tiny(model_type), qops.marlin_int4(search=False)
    if stored == "quantized":
        qops.quantize_(model, config)
    model.save_pretrained(tmp_path)
    with Edit(tmp_path) as files:
        files.config |= claim
    with small_allocations():
        assert_refused(tmp_path, message, config if stored == "float" else None)


def test_claims_are_checked_under_transformers_own_loader(tmp_path):
    tiny().save_pretrained(tmp_path)
    with Edit(tmp_path) as files:
        files.config["num_hidden_layers"] = 5000
    with pytest.raises(ValueError, match="num_hidden_layers is 5000"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=qops.marlin_int4())


@pytest.mark.parametrize(
    ("kind", "claim", "message"),
    [
        ("int4_g64", {"group_size": 2**70}, "group_size is"),
        ("int4_g64", {"group_size": 2**28}, "group_size must be"),
        ("int4_g64", {"observer_kwargs": {"qops_group_size": 2**24}}, "does not repeat each value"),
        ("int4_act_order", {"group_size": 2**22, "qops_extension": 1}, "far too many for 128 inputs"),
        ("fp8_channel", {"strategy": "block", "block_structure": [1, 2**70]}, "block_structure must be"),
    ],
)
def test_groups_that_claim_too_much(kind, claim, message, tmp_path):
    with_weight(kind).save_pretrained(tmp_path)
    with Edit(tmp_path) as files:
        files.settings["config_groups"]["group_0"]["weights"] |= claim
    with small_allocations():
        assert_refused(tmp_path, message)


@pytest.mark.parametrize("fault", ["header length", "shape", "shape and offsets", "strides"])
def test_a_header_that_claims_too_much(fault, tmp_path):
    write(tmp_path, tiny(), GPTQ, lambda name, n, k: writer.gptq(n, k))
    with Edit(tmp_path) as files:
        key, path = f"{Q}.scales", files.weights_path
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    header[key]["shape"] = [2**32, 128]
    if fault == "shape and offsets":
        header[key]["data_offsets"][1] = header[key]["data_offsets"][0] + 2**40
    text = json.dumps(header).encode()
    path.write_bytes(
        (2**60 if fault == "header length" else len(text)).to_bytes(8, "little") + text + content[end:]
    )
    if fault == "strides":
        path.unlink()
        torch.save(files.tensors | {key: torch.ones(1).expand(2**32, 128)}, tmp_path / "pytorch_model.bin")
    with small_allocations():
        assert_refused(tmp_path, "truncated or corrupt|bytes cannot hold")


def move_a_shard(folder, name, index=INDEX):
    """Moves one shard to `name`, and has the index, now called `index`, list it there."""
    content = json.loads((folder / INDEX).read_text())
    (folder / INDEX).unlink()
    old = min(content["weight_map"].values())
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / old).rename(folder / name)
    content["weight_map"] = {
        key: name if file == old else file for key, file in content["weight_map"].items()
    }
    (folder / index).write_text(json.dumps(content))


@pytest.mark.parametrize(
    "name", ["../x.safetensors", "a/../../x.safetensors", "..\\x.safetensors", "{}/x.safetensors"]
)
@pytest.mark.parametrize(
    ("index", "options"),
    [
        (INDEX, {}),
        ("pytorch_model.bin.index.json", {}),
        ("gptq_model.safetensors.index.json", {}),
        ("model.safetensors.index.fp16.json", {"variant": "fp16"}),
    ],
)
def test_an_index_cannot_point_outside_its_folder(name, index, options, tmp_path):
    quantized(qops.marlin_int4(search=False)).save_pretrained(
        folder := tmp_path / "model", max_shard_size="50KB"
    )
    (folder / "a").mkdir()
    move_a_shard(folder, name.format(tmp_path), index)
    assert_refused(folder, f"{index}: .* is not a file inside the checkpoint's folder", **options)


def test_nor_can_it_under_transformers_own_loader(tmp_path):
    tiny().save_pretrained(folder := tmp_path / "model", max_shard_size="50KB")
    move_a_shard(folder, "../x.safetensors")
    with pytest.raises(ValueError, match=r"x\.safetensors"):
        transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=qops.marlin_int4())


@pytest.mark.parametrize("key", ["transformers_weights", "model_file_base_name"])
def test_nor_can_the_config(key, tmp_path):
    write(folder := tmp_path / "model", tiny(), GPTQ, lambda name, n, k: writer.gptq(n, k))
    with Edit(folder) as files:
        files.config |= {key: "../x.safetensors"} if key == "transformers_weights" else {}
        files.settings |= {key: "../x"}
    files.weights_path.rename(tmp_path / "x.safetensors")
    (folder / ("model.safetensors" if key == "transformers_weights" else "unused")).touch()
    assert_refused(folder, r"'\.\./x\.safetensors' is not a file inside")


def test_a_shard_may_be_a_link_or_lie_in_a_subfolder(tmp_path):
    model, folder = quantized(qops.marlin_int4(search=False)), tmp_path / "model"
    model.save_pretrained(folder, max_shard_size="50KB")
    move_a_shard(folder, "more/x.safetensors")
    (folder / "more/x.safetensors").rename(tmp_path / "blob")
    (folder / "more/x.safetensors").symlink_to(tmp_path / "blob")
    assert_identical(logits(qops.from_pretrained(folder)), logits(model))


@pytest.mark.parametrize(
    "index", [{}, {"metadata": {}, "weight_map": []}, {"metadata": {}, "weight_map": {"a": 1}}]
)
def test_a_malformed_index_is_named(index, tmp_path):
    quantized(qops.marlin_int4(search=False)).save_pretrained(tmp_path, max_shard_size="50KB")
    (tmp_path / INDEX).write_text(json.dumps(index))
    assert_refused(tmp_path, f"{INDEX}.* is (no index|not a file)")


@pytest.mark.parametrize("format", ["float", "compressed-tensors", "gptq"])
def test_ten_times_the_layers_take_ten_times_the_steps_and_memory(format, tmp_path):
    """With mixed schemes, the config has a rule for most layers."""
    configs = {"mlp": qops.marlin_int8(search=False), "o_proj": None, "*": qops.marlin_int4(search=False)}

    def cost(layers):
        model, folder = tiny(hidden=32, inner=32, num_hidden_layers=layers), tmp_path / str(layers)
        if format != "float":
            qops.quantize_(model, configs)
        model.save_pretrained(
            folder, max_shard_size="50KB", **({} if format == "float" else {"format": format})
        )

        def load():
            qops.from_pretrained(folder, configs if format == "float" else None)

        with Allocations() as allocations:
            load()
        return torch.tensor([count_steps(load), allocations.total])

    base, few, many = cost(1), cost(1 + 4), cost(1 + 40)
    assert ((many - base) / (few - base)).max() < 10.5
