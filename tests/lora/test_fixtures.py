"""Adapters saved by PEFT, against PEFT's own logits."""

import pytest
import torch
from safetensors.torch import load_file

import qops
from qops.lora import AdapterPool
from tests.lora.adapters import assert_near

transformers = pytest.importorskip("transformers")

NAMES = [
    *("r8_qv", "r16_all_linear", "r5_odd", "r64_rslora"),
    *("rank_alpha_pattern", "layers_to_transform", "embed_lm_head", "dora"),
]


def load_base(fixtures, key, device, dtype):
    if key == "logits":
        model = transformers.AutoModelForCausalLM.from_pretrained(fixtures / "adapters/base", dtype=dtype)
        return model.to(device)
    return qops.from_pretrained(fixtures / "checkpoints/gptq_w4_sym_g128", dtype=dtype, device_map=device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("key", ["logits", "logits_quantized_base"])
@torch.no_grad()
def test_every_adapter_alone_and_in_one_batch(fixtures, device, key, dtype):
    """Elsewhere, an adapter differs from PEFT, or does nothing.

    https://github.com/vllm-project/vllm/issues/10798
    """
    model = load_base(fixtures, key, device, dtype)
    expected = {name: load_file(fixtures / "adapters" / name / "expected.safetensors") for name in NAMES}
    ids = expected["dora"]["input_ids"].to(device)
    batch = ids.repeat(len(NAMES) + 1, 1)
    bare = model(batch).logits
    # The quantized logits come from weights rounded to fp16, which moves them by up to 5e-4.
    exact = 1e-5 if key == "logits" else 1e-3
    limit = 5e-3 if dtype == torch.float16 else exact if device == "cpu" else 2e-2

    pool = AdapterPool(model, slots=len(NAMES), max_rank=64)
    for name in NAMES:
        pool.load(name, fixtures / "adapters" / name)
    for name in NAMES:
        with pool.use([name] * len(ids)):
            assert_near(model(ids).logits, expected[name][key], limit)

    with pool.use([name for name in [None, *NAMES] for _ in ids]):
        mixed = model(batch).logits
    assert torch.equal(mixed[: len(ids)], bare[: len(ids)])
    assert_near(mixed[len(ids) :], torch.cat([expected[name][key] for name in NAMES]), limit)
    assert torch.equal(model(batch).logits, bare)


def test_modules_to_save_is_refused(fixtures):
    pool = AdapterPool(load_base(fixtures, "logits", "cpu", torch.float32))
    with pytest.raises(ValueError, match="modules_to_save"):
        pool.load("a", fixtures / "adapters/modules_to_save")
    assert pool.names == []


def test_a_saved_head_must_be_the_models_own(fixtures):
    model = load_base(fixtures, "logits", "cpu", torch.bfloat16)
    pool = AdapterPool(model)
    pool.load("rounded", fixtures / "adapters/embed_lm_head")
    model.model.embed_tokens.weight.data[7] *= 1.1
    with pytest.raises(ValueError, match=r"its own model\.embed_tokens\.weight"):
        pool.load("retrained", fixtures / "adapters/embed_lm_head")
    model.model.embed_tokens.weight.data[7] /= 1.1
    qops.quantize_(model, {"lm_head": qops.marlin_int4()})
    pool.load("quantized", fixtures / "adapters/embed_lm_head")
    assert pool.names == ["rounded", "quantized"]


@torch.no_grad()
def test_a_whole_model_compiles_once(fixtures):
    model = load_base(fixtures, "logits_quantized_base", "cpu", torch.float32)
    pool, compiled = (
        AdapterPool(model, max_rank=64),
        torch.compile(model, fullgraph=True, backend="aot_eager"),
    )
    ids = load_file(fixtures / "adapters/dora/expected.safetensors")["input_ids"]
    compiled(ids)
    with torch.compiler.set_stance("fail_on_recompile"):
        for name in NAMES:
            pool.load(name, fixtures / "adapters" / name)
            with pool.use([name, name]):
                expected = load_file(fixtures / "adapters" / name / "expected.safetensors")
                assert_near(compiled(ids).logits, expected["logits_quantized_base"], 1e-3)
