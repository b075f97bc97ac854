import functools
import re
from pathlib import Path

import pytest
import torch
import transformers

import qops
from qops.generation import decoding

PROMPT = [[5, 9, 2]]


@pytest.fixture(autouse=True)
def _trace_only(monkeypatch):
    """Eager kernels make the tokens comparable exactly, on a GPU too."""
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))


def tiny(device, family="llama", **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(family, **sizes, eos_token_id=None, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    qops.quantize_(model, {"lm_head": qops.marlin_int8(), "*": qops.marlin_int4()})
    return model


def answer(model, length=12, ours=False, **options):
    cache = transformers.StaticCache(model.config, max_cache_len=3 + length)
    options[decoding.cache_keyword(model)] = cache
    if ours:
        options["custom_generate"] = decoding.GraphDecoder.if_possible(model, cache)
        assert options["custom_generate"] is not None
    torch.manual_seed(1)
    prompt = torch.tensor(PROMPT, device=model.device)
    return model.generate(prompt, max_new_tokens=length, disable_compile=True, **options)[0, 3:].tolist()


@pytest.mark.parametrize(
    "options", [{}, {"length": 1}, {"repetition_penalty": 3.0}, {"do_sample": True, "top_k": 5}], ids=str
)
def test_gives_the_tokens_of_transformers_loop(device, options):
    model = tiny(device, tie_word_embeddings=True)
    assert answer(model, ours=True, **options) == answer(model, **options)


def test_stops_at_the_end_of_the_answer(device):
    model = tiny(device)
    tokens = answer(model)
    end = tokens.index(tokens[5])
    assert answer(model, ours=True, eos_token_id=tokens[end]) == tokens[: end + 1]


def test_leaves_a_sliding_window_to_transformers():
    model = tiny("cpu", "mistral", sliding_window=4)
    assert decoding.GraphDecoder.if_possible(model, transformers.StaticCache(model.config, 8)) is None


@pytest.mark.gpu
def test_leaves_a_step_that_waits_for_the_gpu_to_transformers():
    model = tiny("cuda")
    model.model.norm.register_forward_hook(lambda module, args, y: y * y.isfinite().all().item())
    assert decoding.GraphDecoder.if_possible(model, transformers.StaticCache(model.config, 8)) is None


@pytest.mark.gpu
def test_the_loop_in_the_docs():
    manual = (Path(__file__).parents[2] / "docs/guide/quantizing.md").read_text(encoding="utf-8")
    code = re.search(r"## Decoding fast.*?```python\n(.*?)```", manual, re.DOTALL)[1]
    model = tiny("cuda")
    code = code.replace("past_key_values", decoding.cache_keyword(model))
    names = {"torch": torch, "transformers": transformers, "prompt": torch.tensor(PROMPT, device="cuda")}
    exec(code, names := names | {"model": model})
    assert torch.cat(names["answer"]).flatten().tolist() == answer(model, length=509)[:102]
