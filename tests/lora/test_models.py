"""transformers' models, against copies with the adapter merged in."""

import copy
import threading
import types
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
import torch

import qops
from qops.lora import AdapterPool
from tests.lora.adapters import assert_near, write

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
MODELS = {  # each has a tied head
    "llama": (
        {"intermediate_size": 128, "tie_word_embeddings": True, "initializer_range": 0.2},
        ["model.embed_tokens", "model.layers.0.self_attn.v_proj", "model.layers.0.mlp.up_proj", "lm_head"],
    ),
    "gpt2": ({}, ["transformer.wte", "transformer.h.0.attn.c_attn", "transformer.h.0.mlp.c_proj"]),
    "opt": ({"ffn_dim": 128, "word_embed_proj_dim": 64}, ["model.decoder.layers.0.fc1", "lm_head"]),
    "gemma2": ({"intermediate_size": 128, "head_dim": 32, "num_key_value_heads": 2}, ["model.embed_tokens"]),
}


def serve(kind, folder, device):
    options, layers = MODELS[kind]
    config = transformers.AutoConfig.for_model(kind, **SIZES, **TOKENS, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    qops.quantize_(model, qops.marlin_int4(32))
    merged = {
        "a": write(folder / "a", model, layers, fan_in_fan_out=kind == "gpt2"),
        "d": write(folder / "d", model, layers, dora=True),
        None: copy.deepcopy(model),
    }
    pool = AdapterPool(model)
    for name in "ad":
        pool.load(name, folder / name)
    return model, pool, merged


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_logits(kind, device, tmp_path):
    model, pool, merged = serve(kind, tmp_path, device)
    ids = torch.randint(2, 96, (3, 5), device=device)
    with pool.use(merged):
        logits = model(ids).logits
    assert_near(logits, torch.stack([each(ids).logits[i] for i, each in enumerate(merged.values())]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    ],
    ids=str,
)
@torch.no_grad()
def test_generate(tmp_path, options):
    model, pool, merged = serve("llama", tmp_path, "cpu")
    ids, options = torch.randint(2, 96, (3, 4)), {**options, "max_new_tokens": 4}
    expected = torch.cat([each.generate(ids[i, None], **options) for i, each in enumerate(merged.values())])
    with pool.use(merged):
        before = model(ids).logits
        for _ in range(2):
            assert torch.equal(model.generate(ids, **options), expected)
        assert torch.equal(model(ids).logits, before)
        with pytest.raises(ValueError, match="one entry for each sequence"):
            model.generate(ids.repeat(2, 1), **options)


GENERATORS = {"model": lambda model, *args, **kwargs: model.generate(*args, **kwargs), "qops": qops.generate}


@pytest.mark.usefixtures("impatient")
@pytest.mark.filterwarnings("error:qops.generate leaves")
@pytest.mark.parametrize("caller", GENERATORS)
def test_two_threads_generate_token_for_token(caller, device, tmp_path):
    model, pool, _ = serve("llama", tmp_path, device)
    ids, meeting = torch.randint(2, 96, (1, 4), device=device), threading.Barrier(2, timeout=120)

    def answer(name, *processors):
        with pool.use([name]):
            return GENERATORS[caller](model, ids, max_new_tokens=5, logits_processor=[*processors]).tolist()

    alone = [answer(name) for name in "ad"]
    with ThreadPoolExecutor(2) as workers:
        together = [workers.submit(answer, name, lambda _, s: (meeting.wait(), s)[1]) for name in "ad"]
        try:
            next(as_completed(together)).result()
        except Exception:
            meeting.abort()  # or the other thread would hide this error behind its own wait
            raise
        assert [each.result() for each in together] == alone and alone[0] != alone[1]


@pytest.mark.usefixtures("impatient")
@pytest.mark.filterwarnings("ignore:qops.generate leaves")
def test_threads_mix_adapters_steps_and_beams(tmp_path):
    model, pool, merged = serve("llama", tmp_path, "cpu")
    ids, requests = torch.randint(2, 96, (1, 4)), [(name, beams) for name in merged for beams in (1, 2)]

    def answer(name, beams):
        with pool.use([name]):
            return qops.generate(model, ids, max_new_tokens=5, num_beams=beams).tolist()

    alone = [merged[name].generate(ids, max_new_tokens=5, num_beams=n).tolist() for name, n in requests]
    with ThreadPoolExecutor(4) as workers:
        assert list(workers.map(answer, *zip(*requests * 4, strict=True), timeout=120)) == alone * 4


@pytest.mark.parametrize("caller", GENERATORS)
def test_a_thread_that_streams_belongs_to_the_block_that_reads(caller, tmp_path, monkeypatch):
    model, pool, merged = serve("llama", tmp_path, "cpu")
    ids = torch.randint(2, 96, (1, 4))
    tokenizer = types.SimpleNamespace(decode=lambda tokens: "".join(f"{token} " for token in tokens))

    def start(streamer):
        return workers.submit(GENERATORS[caller], model, ids, max_new_tokens=5, streamer=streamer)

    def chat(name):
        with pool.use([name]):
            start(streamer := transformers.TextIteratorStreamer(tokenizer, timeout=120))
            yield from streamer

    with ThreadPoolExecutor(2) as workers:
        texts = map("".join, zip(*zip(chat("a"), chat("d"), strict=True), strict=True))
        for name, text in zip("ad", texts, strict=True):
            assert text == tokenizer.decode(merged[name].generate(ids, max_new_tokens=5)[0].tolist())

        def bystander():
            done = start(streamer := transformers.TextIteratorStreamer(tokenizer, timeout=120))
            assert "".join(streamer) == ""
            done.result()

        monkeypatch.setattr("qops.lora.routes.IDLE_SECONDS", 0)
        with pool.use(["a"]), pytest.raises(RuntimeError, match="outside use"):
            workers.submit(bystander).result()
