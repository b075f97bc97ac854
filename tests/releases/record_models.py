"""Pickles whole models with this version, for later ones to run: `python -m tests.releases.record_models`."""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import qops
from tests.releases.models import IDS, Generator, Pretrained
from tests.releases.record import HERE, version


def quantized():
    model = Generator().eval()
    configs = {"q_proj": qops.marlin_int4(32), "k_proj": qops.marlin_nvfp4(), "v_proj": qops.marlin_fp8()}
    return model, qops.quantize_(model, configs | {"out": qops.marlin_int8(), "*": None})


def loaded(scratch):
    model = Pretrained(transformers.LlamaConfig(vocab_size=8, hidden_size=32, num_attention_heads=2))
    qops.quantize_(model, qops.marlin_int4(32))
    model.save_pretrained(scratch)
    model = qops.from_pretrained(scratch, auto_class=Pretrained)
    model.name_or_path = model.config.name_or_path = "tiny"
    vars(model.save_pretrained.twin)["name_or_path"], model.hf_quantizer.paths = "tiny", []
    return model


def write_adapter(folder, model):
    tensors = {}
    for name in "q_proj", "v_proj", "encoder.linear1", "out":
        n, k = model.get_submodule(name).weight.shape
        tensors[f"base_model.model.{name}.lora_A.weight"] = torch.randn(2, k) / 8
        tensors[f"base_model.model.{name}.lora_B.weight"] = torch.randn(n, 2) / 8
        tensors[f"base_model.model.{name}.lora_magnitude_vector"] = torch.rand(n) + 0.5
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "use_dora": True}
    (folder / "adapter_config.json").write_text(json.dumps(config))


@torch.no_grad()
def record(folder, scratch):
    folder.mkdir()
    torch.manual_seed(0)
    outputs = {}

    def save(name, model):
        torch.save(model, folder / f"{name}.pt")
        outputs[name] = model(IDS).tolist()

    model, report = quantized()
    save("quantized", model)
    save("loaded", loaded(scratch))
    write_adapter(scratch, model)
    pool = qops.lora.AdapterPool(model, slots=2, max_rank=2)
    pool.load("adapter", scratch)
    save("pooled", model)
    tokens = qops.QuantizedTokens(torch.arange(-3, 3, dtype=torch.int8).view(2, 3), torch.tensor([0.5, 2]))
    values = {"report": report, "config": qops.marlin_int4(32), "tokens": tokens}
    torch.save(values, folder / "values.pt")
    lines = (f'"{name}": {json.dumps(output)}' for name, output in outputs.items())
    (folder / "outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(HERE / f"{version()}-models", Path(scratch))
