import copy
import json
import pickle
import re
from pathlib import Path

import accelerate
import pytest
import torch
from safetensors.torch import load_file, save_file

import qops
from tests.quantize.test_calibration import same_weights
from tests.quantize.test_model import quantized_names

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.filterwarnings("ignore:diffusers opens this checkpoint only")

CONFIG = qops.marlin_int4(search=False)
WEIGHTS = "diffusion_pytorch_model.safetensors"


def flux():
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (8, 12, 12)}
    widths = {"in_channels": 16, "joint_attention_dim": 64, "pooled_projection_dim": 32}
    return diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes, **widths).eval()


@torch.no_grad()
def run(model, device="cpu"):
    shapes = {
        "hidden_states": (1, 9, 16),
        "encoder_hidden_states": (1, 5, 64),
        "pooled_projections": (1, 32),
        "timestep": (1,),
        "img_ids": (9, 3),
        "txt_ids": (5, 3),
    }
    generator = torch.Generator().manual_seed(0)
    return model(
        **{name: torch.rand(shape, generator=generator).to(device) for name, shape in shapes.items()}
    )[0]


def same_results(loaded, model):
    """Float weights stay mapped from their file, and on some processors a product's last bit depends on their alignment."""
    return torch.equal(run(copy.deepcopy(loaded)), run(model))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A float transformer in a pipeline's folder, and that transformer quantized."""
    folder, model = tmp_path_factory.mktemp("flux"), flux()
    model.save_pretrained(folder / "transformer", max_shard_size="300KB")
    qops.quantize_(model, CONFIG)
    return folder, model


def test_it_is_quantized_as_it_loads(source):
    folder, model = source
    assert {"x_embedder", "transformer_blocks.0.attn.to_q"} <= quantized_names(model)
    assert "proj_out" not in quantized_names(model)
    for loaded in (
        type(model).from_pretrained(folder, subfolder="transformer", quantization_config=CONFIG),
        qops.from_pretrained(folder, {"*": CONFIG}, subfolder="transformer"),
    ):
        assert quantized_names(loaded) == quantized_names(model) and same_results(loaded, model)
        assert same_weights(pickle.loads(pickle.dumps(loaded)), model)


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "20KB", "variant": "int4"}])
def test_it_saves_and_reloads(source, options, tmp_path):
    model = source[1]
    for folder in tmp_path / "first", tmp_path / "second":
        with pytest.warns(UserWarning, match="only through qops"):
            model.save_pretrained(folder, **options)
        assert "quantization_config" not in model.config
        model = type(model).from_pretrained(folder, variant=options.get("variant"))
        assert quantized_names(model) == quantized_names(source[1]) and same_weights(model, source[1])
    with pytest.raises(ValueError, match="already quantized"):
        qops.from_pretrained(folder, CONFIG)


def test_a_missing_tensor_is_refused(source, tmp_path):
    source[1].save_pretrained(tmp_path)
    tensors = load_file(tmp_path / WEIGHTS)
    save_file({key: t.clone() for key, t in tensors.items() if key != "proj_out.bias"}, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=r"missing proj_out\.bias"):
        qops.from_pretrained(tmp_path)


def test_dequantize_gives_a_float_model(source, tmp_path):
    model = copy.deepcopy(source[1]).dequantize()
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert not quantized_names(model) and same_weights(type(model).from_pretrained(tmp_path), source[1])


OFFLOADS = {
    "sequential": lambda model, device: accelerate.cpu_offload(model, device),
    "model": lambda model, device: accelerate.cpu_offload_with_hook(model, device),
    "blocks": lambda model, device: model.enable_group_offload(device, num_blocks_per_group=1),
    "leaves": lambda model, device: model.enable_group_offload(
        device, offload_type="leaf_level", use_stream=device.type == "cuda"
    ),
}


@pytest.mark.parametrize("how", OFFLOADS)
def test_it_can_be_offloaded(source, how, device):
    expected = run(copy.deepcopy(source[1]).to(device), device)
    OFFLOADS[how](model := copy.deepcopy(source[1]), torch.device(device))
    assert all(torch.equal(run(model, device), expected) for _ in range(2))


def test_a_device_map_sends_a_block_to_disk(source, tmp_path):
    folder, model = source
    places = {name: "disk" if name == "transformer_blocks" else "cpu" for name, _ in model.named_children()}
    loaded = qops.from_pretrained(folder / "transformer", CONFIG, device_map=places, offload_folder=tmp_path)
    assert loaded.transformer_blocks[0].attn.to_q.weight.is_meta and torch.equal(run(loaded), run(model))


def test_a_pipeline_quantizes_saves_and_reloads_its_transformer(source, tmp_path):
    kind = diffusers.FluxPipeline
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    floats = type(source[1]).from_pretrained(source[0] / "transformer")
    kind(diffusers.FlowMatchEulerDiscreteScheduler(), transformer=floats, **absent).save_pretrained(tmp_path)
    mapping = diffusers.PipelineQuantizationConfig(quant_mapping={"transformer": CONFIG})
    kind.from_pretrained(tmp_path, quantization_config=mapping, **absent).save_pretrained(tmp_path / "int4")
    assert same_results(kind.from_pretrained(tmp_path / "int4", **absent).transformer, source[1])


def test_the_example_in_the_docs(source, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/guide/models.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(import diffusers.*?)```", page, re.DOTALL)[1], scope := {"name": source[0]})
    assert quantized_names(scope["transformer"]) == quantized_names(source[1])
    assert scope["transformer"].dtype == torch.bfloat16
