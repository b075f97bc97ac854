"""The whole models that each release pickled still open, and compute what they did."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import qops
from tests.releases.models import IDS, Pretrained

FOLDERS = sorted(Path(__file__).parent.glob("*-models"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def load(folder, name):
    return torch.load(folder / f"{name}.pt", weights_only=False)


def assert_recorded(output, folder, name):
    expected = torch.tensor(json.loads((folder / "outputs.json").read_text())[name])
    torch.testing.assert_close(output, expected)


def test_the_first_release_is_kept():
    assert "0.1.0-models" in [folder.name for folder in FOLDERS]


@pytest.mark.parametrize("name", ["quantized", "loaded", "pooled"])
@torch.no_grad()
def test_it_computes_the_same(folder, name):
    model = load(folder, name)
    assert_recorded(model(IDS), folder, name)
    quantized = {key for key, w in model.named_parameters() if isinstance(w, qops.MarlinQTensor)}
    assert quantized and quantized <= set(model._ddp_params_and_buffers_to_ignore)
    assert all(isinstance(model.get_submodule(key.removesuffix(".weight")), nn.Linear) for key in quantized)


@torch.no_grad()
def test_a_loaded_model_still_saves(folder, tmp_path):
    load(folder, "loaded").save_pretrained(tmp_path)
    assert_recorded(qops.from_pretrained(tmp_path, auto_class=Pretrained)(IDS), folder, "loaded")


@torch.no_grad()
def test_a_pooled_model_generates_and_takes_a_new_pool(folder):
    model = load(folder, "pooled")
    assert_recorded(model.generate(IDS, samples=2)[::2], folder, "pooled")
    qops.lora.AdapterPool(model).close()
    assert_recorded(model(IDS), folder, "quantized")


def test_reports_configs_and_tokens_open(folder):
    report, config, tokens = load(folder, "values").values()
    assert list(report.quantized) == ["q_proj", "k_proj", "v_proj", "out"]
    assert "Quantized 4 layers" in str(report)
    assert config == qops.marlin_int4(32)
    assert qops.quantize_(nn.Linear(32, 8), config).quantized
    assert (tokens.values.tolist(), tokens.scales.tolist()) == ([[-3, -2, -1], [0, 1, 2]], [0.5, 2])
