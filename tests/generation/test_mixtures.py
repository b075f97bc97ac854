"""Mixtures of experts, and the latent, chunked and recurrent attention that they come with."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch._dynamo.testing import CompileCounter

import qops
from qops.generation import session
from qops.generation.cache import cache_keyword
from tests.generation.models import assert_right_logits, prompts
from tests.support.moe import MIXTURES, mixture

# The answers outgrow Llama-4's chunks, and reach the positions at which it scales its queries.
SETTINGS = {"llama4_text": {"attention_chunk_size": 4, "floor_scale": 3}}
OPTIONS = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}


def quantized(family, **settings):
    model = mixture(family, vocab_size=100, **SETTINGS.get(family, {}) | settings)
    qops.quantize_(model, {"experts": qops.marlin_int4(search=False)})
    return model


@pytest.fixture(autouse=True)
def _growing_caches(monkeypatch):
    monkeypatch.setattr(session, "_MIN_CAPACITY", 8)
    monkeypatch.setattr(session, "_ROOM_AT_FIRST", 0)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", "deepseek_v3", "llama4_text"])
def test_two_turns_are_those_of_transformers(family):
    model, turns = quantized(family), []
    for generate in model.generate, functools.partial(qops.generate, model):
        inputs, keyword = prompts(6, 3), cache_keyword(model)
        first = generate(**inputs, **OPTIONS)
        second = generate(
            F.pad(first.sequences, (0, 2), value=7),
            attention_mask=F.pad(inputs["attention_mask"], (0, 6), value=1),
            **{keyword: first[keyword]} | OPTIONS,
        )
        turns.append((second.sequences, torch.stack(first.logits + second.logits)))
    torch.testing.assert_close(*turns, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3", "llama4_text"])
def test_like_blocks_are_one_graph_at_every_size(family, monkeypatch):
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter, fullgraph=True))
    alike = {"first_k_dense_replace": 0, "no_rope_layers": [0, 0]}
    if family == "qwen3_next":
        alike = {"num_hidden_layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"]}
        alike["mlp_only_layers"] = [0, 1]  # which compile sooner
    model = quantized(family, **alike)
    for inputs in prompts(6, 3), prompts(3, 3, 2):
        got = qops.generate(model, **inputs, **OPTIONS, compile_config=transformers.CompileConfig())
        torch.testing.assert_close(got.logits, model.generate(**inputs, **OPTIONS).logits, rtol=0, atol=1e-4)
    assert counter.frame_count == 1 + (family == "qwen3_next")


@pytest.mark.gpu
@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize("compiles", [False, True])
def test_logits_on_the_gpu(family, compiles):
    """With all experts in use, rounding cannot change the routing."""
    settings = {"num_experts_per_tok": 4, "initializer_range": 0.05}
    model = quantized(family, **settings).to("cuda", torch.bfloat16)
    assert_right_logits(model, prompts(9, 2, 6, device="cuda"), disable_compile=not compiles)
