"""`qops.generate` gives what `model.generate` gives."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import qops
from qops.generation import session
from qops.generation.cache import cache_keyword
from tests.generation.models import (
    FAMILIES,
    VOCABULARY,
    assert_right_logits,
    assert_same_answer,
    prompts,
    tiny,
)


@pytest.fixture(scope="module")
def model():
    return tiny()


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_and_logits_of_a_padded_batch(family):
    assert_same_answer(model := tiny(family), **prompts(9, 2, 6), max_new_tokens=14)
    assert_right_logits(model, prompts(9, 2, 6))


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 1},
        {"max_length": 11},
        {"max_new_tokens": 9, "repetition_penalty": 3.0, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 9, "do_sample": True, "top_k": 5, "temperature": 2.0, "num_return_sequences": 2},
        {"max_new_tokens": 9, "prefix_allowed_tokens_fn": lambda row, ids: [row + len(ids), 50]},
        {"max_new_tokens": 9, "stopping_criteria": [lambda ids, scores: ids[:, -1] % 3 == 0]},
        {"max_new_tokens": 9, "cache_implementation": "static"},
        {"max_new_tokens": 9, "use_cache": False},
        {"generation_config": transformers.GenerationConfig(max_new_tokens=5, do_sample=True)},
    ],
    ids=lambda options: list(options)[-1],
)
def test_options(model, options):
    assert_same_answer(model, **prompts(5, 3), **options)


def test_a_prompt_without_a_mask_or_as_embeddings(model):
    ids = prompts(1)["input_ids"]
    assert torch.equal(qops.generate(model, ids, max_new_tokens=6), model.generate(ids, max_new_tokens=6))
    embeddings = model.get_input_embeddings()(prompts(4)["input_ids"])
    assert_same_answer(model, inputs_embeds=embeddings, max_new_tokens=6)


@pytest.mark.parametrize("pad", [None, 7])
def test_rows_end_at_different_times(model, pad):
    free = model.generate(**prompts(4, 4, 2), max_new_tokens=12)[:, 4:]
    ends = [free[0, 2].item(), free[1, 5].item(), free[2, 8].item()]
    answer = assert_same_answer(
        model, **prompts(4, 4, 2), max_new_tokens=12, eos_token_id=ends, pad_token_id=pad
    )
    assert answer.shape[1] < 16 and answer[0, -1] == (ends[0] if pad is None else pad)


def test_a_streamer_gets_the_same_calls(model, device):
    class Recorder(list):
        def __bool__(self):
            return False  # as a streamer that is an empty queue may be

        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    model, ours = copy.deepcopy(model).to(device), Recorder()
    answer = qops.generate(
        model, **prompts(4, 2, device=device), max_new_tokens=5, streamer=ours, disable_compile=True
    )
    assert ours == [answer[:, :4].tolist(), *answer[:, 4:].T.tolist(), "end"]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_whole_result_and_a_second_turn_on_its_cache(family):
    model, results = tiny(family), []
    keyword = cache_keyword(model)
    options = {
        "max_new_tokens": 8,
        "return_dict_in_generate": True,
        "output_scores": True,
        "output_logits": True,
    }
    for generate in model.generate, lambda **arguments: qops.generate(model, **arguments):
        first = generate(**prompts(6, 3), **options, repetition_penalty=2.0)
        ids = torch.cat([first.sequences, prompts(2, 2)["input_ids"]], dim=1)
        mask = torch.nn.functional.pad(prompts(6, 3)["attention_mask"], (0, 10), value=1)
        second = generate(input_ids=ids, attention_mask=mask, **{keyword: first[keyword]}, **options)
        assert second[keyword].get_seq_length() == 23
        layers = [(layer.keys[0], layer.values[0]) for layer in second[keyword].layers]
        results.append(
            [
                list(first),
                first.sequences,
                first.scores,
                first.logits,
                second.sequences,
                second.logits,
                layers,
            ]
        )
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[1][1:], results[0][1:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_cache_grows(monkeypatch, family):
    monkeypatch.setattr(session, "_MIN_CAPACITY", 4)
    monkeypatch.setattr(session, "_ROOM_AT_FIRST", 0)
    assert_same_answer(tiny(family), **prompts(3, 2), max_new_tokens=20)


def test_a_rotary_embedding_that_has_stretched_before():
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 16, **factors}
    model = tiny(
        "phi3", rope_parameters=rope, original_max_position_embeddings=16, max_position_embeddings=64
    )
    expected = model.generate(**prompts(4), max_new_tokens=10)
    model.generate(**prompts(20), max_new_tokens=1)
    assert torch.equal(qops.generate(model, **prompts(4), max_new_tokens=10), expected)
    with pytest.warns(match="rotary embedding may stretch"):
        qops.generate(model, **prompts(4), max_new_tokens=13)


def hooked(model):
    model.model.norm.register_forward_hook(lambda module, args, y: -y)
    return model


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (tiny, {"num_beams": 2}, "the mode is beam search"),
        (tiny, {"prompt_lookup_num_tokens": 2}, "the mode is assisted generation"),
        (tiny, {"output_hidden_states": True}, "output_hidden_states is set"),
        (tiny, {"attention_mask": torch.tensor([[1, 0, 1, 1]])}, "pad on the left"),
        (lambda: tiny(attention_dropout=0.5).train(), {}, "training mode"),
        (lambda: hooked(tiny()), {}, "model.norm has a hook"),
        (lambda: tiny("gpt2"), {"token_type_ids": torch.ones(1, 4).long()}, "would need token_type_ids"),
        (lambda: tiny("diffllama"), {}, "its step failed"),
    ],
)
def test_what_it_cannot_speed_up_goes_to_transformers(make, options, reason):
    with pytest.warns(match="qops.generate leaves") as caught:
        assert_same_answer(make(), **prompts(4) | options, max_new_tokens=5)
    assert [reason in str(w.message) for w in caught if "qops" in str(w.message)] == [True]


def test_training_mode_without_dropout_is_served():
    assert_same_answer(tiny().train(), **prompts(4), max_new_tokens=5)


def test_stop_strings():
    words = {f"w{i}": i for i in range(VOCABULARY)} | {"abcdef": VOCABULARY}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel(words, "w0")))
    model = tiny()
    word = f"w{model.generate(**prompts(4), max_new_tokens=4)[0, -1]}"
    answer = assert_same_answer(
        model, **prompts(4), max_new_tokens=9, stop_strings=[word], tokenizer=tokenizer
    )
    assert answer.shape[1] <= 8


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match="got Linear"):
        qops.generate(torch.nn.Linear(2, 2), torch.ones(1, 1))


def test_the_model_is_left_as_it_was_and_can_be_freed():
    def fail(ids, scores):
        if ids.shape[1] > 5:
            raise KeyboardInterrupt
        return scores

    model = tiny()
    before = pickle.dumps([model.config, *(sorted(vars(module)) for module in model.modules())])
    with torch.inference_mode():
        answer = qops.generate(model, **prompts(4), max_new_tokens=4)
    with pytest.raises(KeyboardInterrupt):
        qops.generate(model, **prompts(4), max_new_tokens=4, logits_processor=[fail])
    assert pickle.dumps([model.config, *(sorted(vars(module)) for module in model.modules())]) == before
    assert torch.equal(qops.generate(model, **prompts(4), max_new_tokens=4), answer)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight.codes)
    del model
    gc.collect()
    assert weight() is None
