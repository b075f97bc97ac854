"""Adapter files, good and bad."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from qops.lora import AdapterPool
from qops.lora.peft import read_adapter
from tests.lora.adapters import Block, assert_near, write
from tests.lora.test_fixtures import NAMES

Q, OUT = "base_model.model.q_proj", "base_model.model.out"


@pytest.mark.parametrize("name", NAMES)
def test_scales_are_pefts(fixtures, name):
    expected = load_file(fixtures / "adapters" / name / "expected.safetensors")
    scales = {
        f"scaling.{layer}": u.scale for layer, u in read_adapter(fixtures / "adapters" / name).updates.items()
    }
    assert scales == pytest.approx(
        {key: t.item() for key, t in expected.items() if key.startswith("scaling")}
    )


def test_a_pickled_adapter_with_a_bom_in_a_subfolder_of_a_hub_repository(tmp_path, monkeypatch):
    model, ids, folder = Block(), torch.randint(50, (1, 3)), tmp_path / "step-9"
    merged = write(folder, model)
    torch.save(load_file(folder / "adapter_model.safetensors"), folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    (folder / "adapter_config.json").write_text((folder / "adapter_config.json").read_text(), "utf-8-sig")

    def snapshot_download(repo, revision, allow_patterns):
        assert (repo, revision) == ("someone/adapter", "v1") and "step-9/adapter_model.bin" in allow_patterns
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    pool = AdapterPool(model)
    pool.load("a", "someone/adapter", subfolder="step-9", revision="v1")
    with pool.use(["a"]):
        assert_near(model(ids), merged(ids))


def config(**changes):
    def spoil(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return spoil


def tensors(changes):
    def spoil(folder):
        path = folder / "adapter_model.safetensors"
        save_file({key: t.clone() for key, t in (load_file(path) | changes).items() if t is not None}, path)

    return spoil


def factors(layer, n, k, rank=4, value=1.0):
    return tensors(
        {
            f"{layer}.lora_A.weight": torch.ones(rank, k),
            f"{layer}.lora_B.weight": torch.full((n, rank), value),
        }
    )


def pickled_object(folder):
    (folder / "adapter_model.safetensors").unlink()
    torch.save({"layer": Block()}, folder / "adapter_model.bin")


FAULTS = {
    "for another model: its out has 161 inputs": factors(OUT, 50, 161),
    "rank for out is 9": lambda folder: (
        factors(OUT, 50, 160, 9)(folder),
        config(rank_pattern={"out": 9})(folder),
    ),
    "gives out the rank 4, but the factors have rank 2": factors(OUT, 50, 160, rank=2),
    "not all finite": factors(OUT, 50, 160, value=math.nan),
    "o_proj, which this model does not have": factors("base_model.model.o_proj", 8, 8),
    "q_proj has no lora_B": tensors({f"{Q}.lora_B.weight": None}),
    "expected .r, K. and .N, r.": tensors({f"{Q}.lora_B.weight": torch.ones(96, 2)}),
    "q_proj.bias' is no part": tensors({f"{Q}.bias": torch.ones(96)}),
    "its own out.weight": tensors({f"{OUT}.base_layer.weight": torch.ones(50, 160)}),
    "has no lora_magnitude_vector": config(use_dora=True),
    "lora_alpha is None": config(lora_alpha=None),
    "alpha_pattern": config(alpha_pattern={"(": 1}),
    "peft_type to 'IA3'": config(peft_type="IA3"),
    "bias to 'all'": config(bias="all"),
    "use_rslora is 'false', expected true or false": config(use_rslora="false"),
    "use_dora is 'no'": config(use_dora="no"),
    "lora_alpha is True": config(lora_alpha=True),
    "r is '4'": config(r="4"),
    "rank_pattern is": config(rank_pattern={"q_proj": "4"}),
    "target_modules is 7": config(target_modules=7),
    "exclude_modules has '.', which is no regular": config(exclude_modules="("),
    "layers_to_transform is '0'": config(layers_to_transform="0"),
    "needs target_modules to be a list": config(target_modules=".*", layers_to_transform=[0]),
    "select none of its 2 layers": config(target_modules=["out"]),
    "modules_to_save, which is not supported": config(modules_to_save=["out"]),
    "sets bias and has changed out.bias": lambda folder: (
        tensors({f"{OUT}.bias": torch.ones(50)})(folder),
        config(bias="all")(folder),
    ),
    "init_lora_weights": config(init_lora_weights="pissa_niter_4"),
    **{
        option: config(**{option: True})
        for option in (
            *("lora_bias", "layer_replication", "trainable_token_indices"),
            *("target_parameters", "alora_invocation_tokens", "use_qalora", "arrow_config"),
        )
    },
    "cannot be read as JSON": lambda folder: (folder / "adapter_config.json").write_text("{"),
    "truncated": lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"\x10\0\0"),
    "has neither": lambda folder: (folder / "adapter_model.safetensors").unlink(),
    "more than tensors": pickled_object,
    "not a folder": lambda folder: folder.rename(folder.with_name("gone")),
}


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_adapter_leaves_the_pool_as_it_was(served, cause):
    """Elsewhere, an adapter differs from PEFT, or does nothing.

    https://github.com/vllm-project/vllm/issues/10798
    """
    folder = served.folder / "bad"
    write(folder, served.model, ["q_proj", "v_proj"])
    FAULTS[cause](folder)
    with pytest.raises(ValueError, match=f"(?s)cannot load 'bad' from {folder}: .*{cause}"):
        served.pool.load("bad", folder)
    served.pool.load("c", served.folder / "c")
    with served.pool.use(served.pool.names):
        assert_near(served.model(served.ids), served.expected("abdc"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"layers": "*_proj"}, "embed, which the pool does not cover"), ({"dora": False}, "dora=False")],
)
def test_an_adapter_that_needs_what_the_pool_left_out(tmp_path, options, cause):
    write(tmp_path / "a", Block(), dora=True)
    with pytest.raises(ValueError, match=cause):
        AdapterPool(Block(), **options).load("a", tmp_path / "a")
