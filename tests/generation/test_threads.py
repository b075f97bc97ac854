"""Calls that overlap on one model give what they give alone."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import qops
from tests.generation.models import prompts, tiny

pytestmark = pytest.mark.filterwarnings("ignore:qops.generate leaves")

GREEDY, BEAMS = {"max_new_tokens": 4}, {"max_new_tokens": 4, "num_beams": 2}
STRETCHING = {
    "max_position_embeddings": 12,
    "rope_parameters": {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 10000.0},
}


@pytest.fixture(autouse=True)
def _no_silent_fallback():
    """Here some calls are meant to fall back."""


def answer(model, **options):
    return qops.generate(model, **prompts(5, device=model.device), **options).tolist()


def within_a_step(model, other):
    """The answer of a greedy call, and of `other`, which starts while the first step's Python is running."""
    stock, norm, later = model.model.norm.forward, model.model.norm, []

    def pausing(x):
        if x.shape[1] == 1 and not later:
            later.append(None)
            later[0] = workers.submit(other)
            ended = threading.Event()
            later[0].add_done_callback(lambda _: ended.set())
            ended.wait(1)  # its chance to go wrong
        return stock(x)

    with ThreadPoolExecutor(1) as workers, pytest.MonkeyPatch.context() as patch:
        patch.setattr(norm, "forward", pausing)
        return answer(model, **GREEDY, disable_compile=True), later[0].result()


def test_a_call_that_goes_to_transformers_meets_no_step(device):
    model = tiny(device=device)
    alone = answer(model, **GREEDY, disable_compile=True), answer(model, **BEAMS)
    assert within_a_step(model, lambda: answer(model, **BEAMS)) == alone


def test_nor_does_a_model_that_shares_the_config():
    model = tiny()
    twin = transformers.LlamaForCausalLM(model.config).eval()
    assert twin.config is model.config
    alone = answer(model, **GREEDY), answer(twin, **BEAMS)
    assert within_a_step(model, lambda: answer(twin, **BEAMS)) == alone


def test_a_step_does_not_hide_that_a_rotary_embedding_stretches():
    model, twin = tiny(**STRETCHING), tiny(**STRETCHING)
    alone = answer(twin, **GREEDY), twin.generate(**prompts(5), max_new_tokens=40).tolist()
    assert within_a_step(model, lambda: answer(model, max_new_tokens=40)) == alone


@pytest.mark.parametrize("options", [GREEDY, BEAMS], ids=["greedy", "beams"])
def test_like_calls_may_wait_for_each_other(options):
    model, meeting = tiny(), threading.Barrier(2, timeout=60)
    waiting = {"logits_processor": [lambda _, scores: (meeting.wait(), scores)[1]]}
    with ThreadPoolExecutor(2) as workers:
        together = [workers.submit(answer, model, **options, **waiting) for _ in "ab"]
        assert [each.result() for each in together] == [answer(model, **options)] * 2


@pytest.mark.parametrize("inner", [GREEDY, BEAMS], ids=["greedy", "beams"])
@pytest.mark.parametrize("outer", [GREEDY, BEAMS], ids=["greedy", "beams"])
def test_a_logits_processor_may_generate(outer, inner):
    model, drafts = tiny(), []
    drafting = {"logits_processor": [lambda _, scores: (drafts.append(answer(model, **inner)), scores)[1]]}
    with ThreadPoolExecutor(2) as workers:
        together = [workers.submit(answer, model, **outer, **drafting) for _ in "ab"]
        assert [each.result() for each in together] == [answer(model, **outer)] * 2
    assert drafts == [answer(model, **inner)] * 8


def test_a_call_that_fails_keeps_no_other_waiting():
    model = tiny()
    expected = answer(model, **GREEDY)
    with ThreadPoolExecutor(1) as workers:
        for options in GREEDY, BEAMS:
            with pytest.raises(ZeroDivisionError):
                answer(model, **options, logits_processor=[lambda *_: 1 / 0])
            assert workers.submit(answer, model, **GREEDY).result(60) == expected


@pytest.mark.gpu
def test_two_models_sample_and_capture_at_once():
    def only_the_best(_, scores):  # top_k=1 would keep ties, and bf16 has many
        return torch.full_like(scores, -torch.inf).scatter(1, scores.argmax(1, keepdim=True), 0)

    def answers(model):
        # Each batch size takes a new graph, and each token draws random numbers to no effect.
        options = {"do_sample": True, "logits_processor": [only_the_best], "disable_compile": True}
        return [qops.generate(model, **batch, max_new_tokens=40, **options).tolist() for batch in batches]

    batches = [prompts(*[4] * rows, device="cuda") for rows in (1, 2, 4, 8, 16)]
    first, *others = (tiny("llama", "cuda", torch.bfloat16) for _ in range(3))
    with warnings.catch_warnings(), ThreadPoolExecutor(2) as workers:
        warnings.filterwarnings("error", "qops.generate leaves")
        assert list(workers.map(answers, others)) == [answers(first)] * 2
