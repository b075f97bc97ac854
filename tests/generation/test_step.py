"""The compiled and captured step: what it computes, what it fuses, and when it is made anew."""

import functools

import peft
import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounter
from torch._inductor.utils import run_and_get_code

import qops
from qops.fuse import nodes
from qops.generation import session
from tests.fuse.models import calls_in
from tests.generation.models import FAMILIES, assert_right_logits, prompts, tiny

COMPILE = {"compile_config": transformers.CompileConfig()}  # which a CPU needs to be asked for


@pytest.fixture
def counter(monkeypatch):
    """Counts compilations, which give eager kernels, and steps that are made."""
    counter, make = CompileCounter(), session.Step
    counter.steps = 0

    def counted(*arguments):
        counter.steps += 1
        return make(*arguments)

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter, fullgraph=True))
    monkeypatch.setattr(session, "Step", counted)
    return counter


def half_on_gpu(device):
    return torch.bfloat16 if device == "cuda" else torch.float32


def test_one_block_is_compiled_and_serves_every_prompt(device, counter):
    model = tiny("llama", device, half_on_gpu(device), num_hidden_layers=3, initializer_range=0.05)
    for lengths in (5, 3), (9, 9), (2, 7):
        assert_right_logits(model, prompts(*lengths, device=device), **COMPILE)
    assert (counter.frame_count, counter.steps) == (1, 1)
    assert_right_logits(model, prompts(600, 3, 5, device=device), tokens=3, **COMPILE)
    assert (counter.frame_count, counter.steps) == (1, 2)


def test_a_step_follows_the_model(device, counter):
    model = tiny("llama", device, half_on_gpu(device), initializer_range=0.05)
    layer, other = model.model.layers[0].mlp.down_proj, model.model.layers[1].mlp.down_proj
    inputs = prompts(4, device=device)

    def steps_after(change):
        with torch.no_grad():
            change()
        assert_right_logits(model, inputs, tokens=4, disable_compile=True)
        return counter.steps

    assert steps_after(lambda: None) == 1
    assert steps_after(lambda: layer.weight.copy_(other.weight)) == 1
    assert (
        steps_after(lambda: setattr(layer, "weight", torch.nn.Parameter(layer.weight.dequantize() * 3))) == 2
    )
    assert steps_after(lambda: setattr(model.model.layers[1].self_attn, "scaling", 1.0)) == 3
    assert steps_after(lambda: model.to(torch.float16 if device == "cuda" else torch.bfloat16)) == 4
    with qops.batch_invariant():
        assert steps_after(lambda: None) == 5


def test_under_peft(device, counter):
    model = tiny("llama", device, half_on_gpu(device), initializer_range=0.05)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    adapted = assert_right_logits(model, prompts(4, device=device), **COMPILE)
    with model.disable_adapter():
        bare = assert_right_logits(model, prompts(4, device=device), **COMPILE)
    assert counter.frame_count == 2 and not torch.equal(adapted.sequences, bare.sequences)


def test_with_an_adapter_for_each_row(device, counter, tmp_path):
    model = tiny("llama", device, half_on_gpu(device), initializer_range=0.05)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(tiny("llama"), config).save_pretrained(tmp_path)
    pool = qops.lora.AdapterPool(model, slots=2, max_rank=8)
    pool.load("a", tmp_path)
    answers = []
    for names in ["a", None, "a"], [None, "a", None]:
        with pool.use(names):
            answers.append(assert_right_logits(model, prompts(4, 2, 3, device=device), **COMPILE).sequences)
    assert (counter.frame_count, counter.steps) == (1, 1)
    assert (answers[0] != answers[1]).any(1).all()


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_block_is_seven_calls_of_ours(device, monkeypatch, family):
    monkeypatch.setattr(nodes, "on_hopper", lambda device: True)
    model = tiny(family, device, torch.bfloat16, initializer_range=0.05)
    _, (code,) = run_and_get_code(assert_right_logits, model, prompts(4, 2, device=device), **COMPILE)
    assert calls_in(code) == "linear_many attend linear rms_norm linear_many linear rms_norm"
    assert "async_compile." not in code.replace("async_compile.wait", "")  # Inductor wrote no kernel


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_logits_on_the_gpu(family, dtype):
    # With all experts in use, rounding cannot change the routing.
    experts = {"num_experts_per_tok": 4} if family == "gpt_oss" else {}
    model = tiny(family, "cuda", dtype, initializer_range=0.05, **experts)
    assert_right_logits(model, prompts(9, 2, 6, device="cuda"), disable_compile=dtype == torch.float32)


@pytest.mark.gpu
def test_an_early_end_and_a_growing_cache_on_the_gpu(monkeypatch):
    monkeypatch.setattr(session, "_MIN_CAPACITY", 4)
    monkeypatch.setattr(session, "_ROOM_AT_FIRST", 0)
    model, inputs = (
        tiny("gemma3_text", "cuda", torch.float16, initializer_range=0.05),
        prompts(3, device="cuda"),
    )
    options = {"disable_compile": True, "repetition_penalty": 5.0}
    free = assert_right_logits(model, inputs, tokens=20, **options).sequences[0].tolist()
    ended = qops.generate(model, **inputs, max_new_tokens=20, eos_token_id=free[12], **options)
    assert ended[0].tolist() == free[: free.index(free[12], 3) + 1]


@pytest.mark.gpu
def test_a_step_that_waits_for_the_gpu_goes_to_transformers():
    model = tiny("llama", "cuda")
    norm = model.model.norm.forward
    model.model.norm.forward = lambda x: norm(x) * x.isfinite().all().item()
    with pytest.warns(match="goes through the host"):
        assert_right_logits(model, prompts(4, device="cuda"))
