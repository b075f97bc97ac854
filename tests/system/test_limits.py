"""Whatever is past a limit of docs/reference/limits.md is refused, and before it takes memory."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import qops
from qops import limits
from qops.layout import pack
from qops.lora import AdapterPool
from qops.lora.peft import read_adapter
from qops.scheme import PlainWeight, Scheme
from qops.tensor import from_plain
from tests.lora.adapters import Block, write
from tests.support.weights import random_plain
from tests.support.work import count_steps, small_allocations

MOST = limits.MAX_FEATURES


def test_the_docs_give_each_limit():
    page = (Path(__file__).parents[2] / "docs/reference/limits.md").read_text(encoding="utf-8")
    stated = re.findall(r"^\|[^|]+\| ([\d,]+) \|", page, re.MULTILINE)
    assert stated == [f"{value:,}" for name, value in vars(limits).items() if name.startswith("MAX_")]


@pytest.mark.parametrize("shape", [(MOST, 64), (64, MOST)])
def test_the_largest_weight_is_taken(shape):
    w = qops.MarlinQTensor.from_float(torch.empty(shape, device="meta"), qops.marlin_int4(search=False))
    assert nn.functional.linear(torch.empty(3, shape[1], device="meta"), w).shape == (3, shape[0])


@pytest.mark.parametrize("shape", [(MOST + 1, 64), (64, MOST + 1)])
def test_a_larger_weight_is_refused_and_the_model_kept(shape):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(1, 1))
    model[1].weight = nn.Parameter(torch.zeros(1, 1).expand(shape))
    with small_allocations(), pytest.raises(ValueError, match=r"layer '1' has .*the limit is 16,777,216"):
        qops.quantize_(model, qops.marlin_int4())
    assert type(model[0].weight) is nn.Parameter


@pytest.mark.parametrize("read", [qops.MarlinQTensor.from_gptq, qops.MarlinQTensor.from_awq])
def test_empty_tensors_cannot_claim_inputs(read):
    qweight, scales = torch.empty(2**30, 0, dtype=torch.int32), torch.empty(2, 0)
    with small_allocations(), pytest.raises(ValueError, match="the limit is"):
        read(qweight, None, scales)


def test_padding_counts_towards_the_inputs():
    codes, groups = torch.zeros(1, 4, dtype=torch.uint8), torch.tensor([1, 0, 1, 0])
    plain = PlainWeight(Scheme("int4", MOST), codes, torch.ones(1, 2), group_index=groups)
    with small_allocations(), pytest.raises(ValueError, match="with its groups padded"):
        pack(plain, torch.float32)
    with pytest.raises(ValueError, match="group size is 33,554,432"):
        Scheme("int4", 2 * MOST)


@pytest.mark.parametrize("kind", ["int4_g64", "int4_act_order"])
@pytest.mark.parametrize("shape", [(2**40, 128), (64, 2**40), (64, 2**20)])
def test_a_saved_weight_that_claims_another_size(kind, shape, tmp_path):
    w = from_plain(random_plain(kind, 64, 128), torch.bfloat16)
    w.extent = w.extent.new_empty(*shape, 0)
    torch.save(w, tmp_path / "w.pt")
    with small_allocations(), pytest.raises(ValueError, match=r"the limit is|too few|has shape"):
        torch.load(tmp_path / "w.pt", weights_only=True)


@pytest.mark.parametrize("options", [{"slots": limits.MAX_SLOTS + 1}, {"slots": 10**12}, {"max_rank": 10**9}])
def test_a_pool_past_the_limits(options):
    with small_allocations(), pytest.raises(ValueError, match=next(iter(options))):
        AdapterPool(Block(), **options)


def test_the_largest_pool_serves_its_last_slot(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(1, 8)
    merged = write(tmp_path / "a", model, rank=limits.MAX_RANK)
    pool = AdapterPool(model, slots=limits.MAX_SLOTS, max_rank=limits.MAX_RANK)
    pool._loaded = {str(slot): slot for slot in range(limits.MAX_SLOTS - 1)}
    pool.load("a", tmp_path / "a")
    with pool.use(["a"]), torch.no_grad():
        torch.testing.assert_close(model(x), merged(x))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"r": 10**9}, "the rank 1000000000"),
        ({"rank_pattern": {"out": 10**9}}, "out the rank 1000000000"),
        ({"rank_pattern": {"[kv]_proj": -1}}, "_proj the rank -1"),
        ({"lora_alpha": 10**400}, "lora_alpha is"),
        ({"rank": limits.MAX_RANK + 1}, "is 257, and no pool's max_rank can pass 256"),
    ],
)
def test_an_adapter_whose_config_claims_too_much(config, cause, tmp_path):
    write(tmp_path / "a", Block(), **config)
    pool = AdapterPool(Block())
    with small_allocations(), pytest.raises(ValueError, match=cause):
        pool.load("a", tmp_path / "a")


@pytest.mark.parametrize("pickled", [False, True])
def test_an_adapter_whose_header_claims_too_much(pickled, tmp_path):
    write(folder := tmp_path / "a", Block(), ["out"])
    path, key = folder / "adapter_model.safetensors", "base_model.model.out.lora_A.weight"
    if pickled:
        torch.save(load_file(path) | {key: torch.zeros(1).expand(4, 2**36)}, folder / "adapter_model.bin")
        path.unlink()
    else:
        header = json.dumps({key: {"dtype": "F32", "shape": [4, 2**36], "data_offsets": [0, 2**40]}}).encode()
        path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(64))
    with small_allocations(), pytest.raises(ValueError, match=r"adapter_model\..*(cannot hold|corrupt)"):
        read_adapter(folder)


def test_an_adapter_for_ten_times_the_layers_takes_ten_times_the_steps(tmp_path):
    """Some ways of training write a rank and an alpha for each layer."""

    def steps(count):
        model = nn.ModuleDict({f"layer{i}": nn.Linear(8, 8) for i in range(count)})
        patterns = {"rank_pattern": dict.fromkeys(model, 4), "alpha_pattern": dict.fromkeys(model, 3)}
        write(folder := tmp_path / str(count), model, **patterns)
        return count_steps(lambda: AdapterPool(model).load("a", folder))

    steps(1)
    assert steps(300) < 10.5 * steps(30)
