"""Models that their device cannot hold. Offloaded tensors are on the meta device, so any that is not fetched shows."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn

import qops
from qops import MarlinQTensor, marlin_int4, marlin_int8, quantize_
from qops.quantize import ferry
from qops.quantize.offload import Homes
from tests.quantize.test_calibration import Block, K, Tower, same_weights, snapshot
from tests.quantize.test_gptq import correlated
from tests.quantize.test_model import language_model

accelerate = pytest.importorskip("accelerate")

MIXED = {
    "lm_head": marlin_int8(search=False),
    "1.self_attn.[qkv]_proj": qops.qqq_w4a8(search=False),
    "down_proj": marlin_int4(search=False),
}
OFFLOADS = {
    "cpu": lambda model, folder, device: accelerate.cpu_offload(model, device),
    "disk": lambda model, folder, device: accelerate.disk_offload(
        model, folder, device, offload_buffers=True
    ),
    "whole blocks": lambda model, folder, device: accelerate.cpu_offload(
        model, device, preload_module_classes=["LlamaDecoderLayer"]
    ),
    "a map": lambda model, folder, device: accelerate.dispatch_model(
        model,
        places(model, device),
        offload_dir=folder,
        main_device=device,
    ),
}


def places(model, device):
    """A device map with a block on disk, and one in the CPU's memory."""
    blocks = [name for name, _ in model.named_modules() if name.rpartition(".")[2].isdigit()]
    others = {name.rpartition(".")[0] for name in (*model.state_dict(), *dict(model.named_buffers()))}
    outside = [name for name in others if not name.startswith(tuple(blocks))]
    return dict.fromkeys(outside, device) | dict(zip(blocks, [device, "disk", "cpu"], strict=True))


def fetched(model):
    """The parameters' values, by name."""
    homes = Homes(model)
    slots = {name: name.rpartition(".") for name, _ in model.named_parameters(remove_duplicate=False)}
    return {name: homes.read((model.get_submodule(at), last)).cpu() for name, (at, _, last) in slots.items()}


def with_outliers():
    model = language_model("llama")
    for block in model.model.layers:
        block.input_layernorm.weight.data[5] = 100
    return model


@pytest.mark.parametrize(("how", "thorough"), [*((how, False) for how in OFFLOADS), ("a map", True)])
def test_calibration_gives_an_offloaded_model_the_same_weights(how, thorough, device, tmp_path):
    model, data = with_outliers(), torch.randint(100, (8, 48)).split(4)
    expected = copy.deepcopy(model).to(device)
    wanted = quantize_(expected, MIXED, calibration=data, thorough=thorough)
    assert "smoothed" in wanted.quantized["model.layers.1.self_attn.q_proj"]
    OFFLOADS[how](model, tmp_path, device)
    on_meta = [name for name, w in model.named_parameters() if w.is_meta]
    assert quantize_(model, MIXED, calibration=data, thorough=thorough) == wanted
    assert [name for name, w in model.named_parameters() if w.is_meta] == on_meta != []
    assert all(torch.equal(w, expected.get_parameter(name).cpu()) for name, w in fetched(model).items())


@pytest.mark.parametrize("first", ["offloaded", "quantized"])
@pytest.mark.parametrize("how", OFFLOADS)
@torch.no_grad()
def test_an_offloaded_model_runs_and_saves_quantized(how, first, device, tmp_path):
    model = language_model("llama", tie_word_embeddings=first == "quantized")
    ids = torch.randint(100, (2, 5), device=device)
    expected = copy.deepcopy(model).to(device)
    quantize_(expected, MIXED)
    if first == "quantized":
        model = copy.deepcopy(expected).cpu()
    OFFLOADS[how](model, tmp_path / "offload", device)
    quantize_(model, MIXED)
    for _ in range(2):
        assert torch.equal(model(ids).logits, expected(ids).logits)
    assert (w := model.model.layers[1].mlp.down_proj.weight).is_meta and isinstance(w, MarlinQTensor)
    model.save_pretrained(tmp_path / "saved")
    assert same_weights(qops.from_pretrained(tmp_path / "saved").model.layers, expected.model.layers.cpu())


@pytest.mark.parametrize("folder", ["offload", None])
@pytest.mark.parametrize("stored", [False, True])
@torch.no_grad()
def test_a_device_map_offloads_as_it_loads(stored, folder, device, tmp_path):
    model, ids = language_model("gpt2"), torch.randint(100, (2, 5), device=device)
    model.save_pretrained(tmp_path / "float")
    config = marlin_int4(search=False)
    quantize_(model.to(device), config)
    model.save_pretrained(tmp_path / "stored")
    source = (tmp_path / "stored",) if stored else (tmp_path / "float", config)
    folder = folder and tmp_path / folder
    loaded = qops.from_pretrained(*source, device_map=places(model, device), offload_folder=folder)
    assert (w := loaded.transformer.h[1].mlp.c_fc.weight).is_meta and isinstance(w, MarlinQTensor)
    assert torch.equal(loaded(ids).logits, model(ids).logits)


@pytest.mark.gpu
def test_a_weight_can_be_pinned_and_sent_on_a_stream():
    w, stream = MarlinQTensor.from_float(torch.randn(64, 64), marlin_int4()), torch.cuda.Stream()
    pinned = w.pin_memory()
    assert pinned.is_pinned() and not w.is_pinned()
    with torch.cuda.stream(stream):
        moved = pinned.to("cuda", non_blocking=True)
    moved.record_stream(torch.cuda.current_stream())
    stream.synchronize()
    assert torch.equal(moved.cpu(), w)


def test_a_block_is_fetched_once_for_all_batches_and_two_are_held_at_most(monkeypatch):
    model, reads, held, copy_of = Tower(blocks=6), Counter(), [], ferry.Ferry._copy

    def counted(self, slot):
        reads[slot] += slot not in self._copies
        result = copy_of(self, slot)
        held.append(sum(t.nbytes for t in self._copies.values()))
        return result

    monkeypatch.setattr(ferry.Ferry, "_copy", counted)
    monkeypatch.setattr(ferry, "_MIN_BUDGET", 0)
    accelerate.cpu_offload(model, "cpu")
    # The last block's turn takes each batch through five others, which are too many to keep.
    quantize_(model, {"blocks.[05]": marlin_int4()}, calibration=correlated(256, K).split(64))
    assert [reads[block.up, "weight"] for block in model.blocks] == [1, 4, 4, 4, 4, 4]
    assert max(held) == 2 * sum(p.nbytes for p in Block().parameters())


def test_a_failure_leaves_an_offloaded_model_as_it_was():
    model, x = Tower(), correlated(256, K)
    before = model(x)
    accelerate.cpu_offload(model, "cpu")
    with pytest.raises(ValueError, match="is not finite"):
        quantize_(model, marlin_int4(), calibration=[x, x * torch.nan])
    assert all(p.is_meta for p in model.parameters())
    assert torch.equal(model(x), before)


def test_a_bad_offloaded_weight_is_refused_first():
    model = Tower()
    model.blocks[-1].down.weight.data[3, 4] = torch.inf
    accelerate.cpu_offload(model, "cpu")
    with pytest.raises(ValueError, match=r"'blocks\.3\.down' is not finite"):
        quantize_(model, marlin_int4())
    assert not any(isinstance(w, MarlinQTensor) for w in fetched(model).values())


def test_a_device_that_is_not_there_changes_nothing():
    model = Tower()
    before = snapshot(model)
    with pytest.raises(RuntimeError, match="gpu"):
        quantize_(model, marlin_int4(), device="gpu")
    assert snapshot(model) == before


@pytest.mark.gpu
@pytest.mark.parametrize("data", [None, torch.arange(384).view(8, 48) % 97], ids=["plain", "calibrated"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_another_device_does_the_work_and_the_model_stays(family, data):
    model, configs = language_model(family), {"lm_head": marlin_int8(), "mlp": qops.qqq_w4a8(search=False)}
    expected = copy.deepcopy(model).cuda()
    quantize_(expected, configs, calibration=data)
    quantize_(model, configs, calibration=data, device="cuda")
    assert all(t.is_cpu for t in (*model.parameters(), *model.buffers()))
    assert same_weights(model, expected.cpu())


@pytest.mark.gpu
def test_the_peak_does_not_grow_with_the_model():
    def peak(blocks):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()) for _ in range(blocks)))
        torch.cuda.reset_peak_memory_stats()
        quantize_(model, marlin_int4(), calibration=[torch.randn(2048, 1024)], device="cuda")
        return torch.cuda.max_memory_allocated()

    assert peak(3) + 1024 * 1024 * 4 > peak(8)
