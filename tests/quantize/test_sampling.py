import copy

import pytest
import torch

from qops import marlin_int4, marlin_int8, quantize_
from qops.quantize import sampling
from qops.quantize.layers import choose
from tests.quantize.test_calibration import Tower, error_ratio, quantized, same_weights, snapshot
from tests.quantize.test_model import language_model

transformers = pytest.importorskip("transformers")

SHORT = {"max_position_embeddings": 16}  # few steps


@pytest.fixture(autouse=True)
def _little_text(monkeypatch):
    monkeypatch.setattr(sampling, "_MIN_TOKENS", 1024)


@torch.no_grad()
def written(model, shape):
    return torch.cat(sampling.write_text(model, shape, None))


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("gpt2", {}), ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2})],
)
def test_a_model_gains_from_its_own_text(family, options, device):
    model, ids = language_model(family, **SHORT, **options).to(device), torch.randint(100, (16, 16))
    assert error_ratio(model, marlin_int4(), "self", ids.to(device), lambda y: y.logits) < 0.95


def test_it_gives_the_same_weights_whatever_the_random_state_and_leaves_that_alone():
    model = language_model("gpt2", **SHORT)
    expected = quantized(model, marlin_int4(), "self")
    model.train()  # with dropout
    model.generation_config.update(do_sample=True, top_k=1, max_new_tokens=2)
    state = torch.manual_seed(123).get_state()
    report = quantize_(model, marlin_int4(), calibration="self")
    assert torch.equal(torch.get_rng_state(), state)
    assert same_weights(model, expected)
    assert model.training
    assert all(scheme.endswith(", calibrated") for scheme in report.quantized.values())


def test_an_offloaded_model_writes_the_same():
    model = language_model("llama", **SHORT)
    expected = quantize_(copy.deepcopy(model), marlin_int4(), calibration="self")
    pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))
    assert quantize_(model, marlin_int4(), calibration="self") == expected


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("gemma3_text", {"sliding_window": 4, "head_dim": 32}), ("mamba", {})],
)
def test_the_cache_changes_no_token(family, options, monkeypatch):
    model, lengths = language_model(family, initializer_range=0.3, **options), []
    model.register_forward_pre_hook(
        lambda _, __, kw: lengths.append(kw["input_ids"].shape[1]), with_kwargs=True
    )
    cached = written(model, (4, 10))
    assert set(lengths) == {1}
    monkeypatch.setattr(sampling, "_CACHES", ())
    assert torch.equal(written(model, (4, 10)), cached)


def test_a_model_that_would_say_one_word_writes_varied_text_without_loops():
    model = language_model("llama")
    model.lm_head.register_forward_hook(lambda _, __, y: y.index_fill(-1, torch.tensor(1), 50))
    rows = written(model, (16, 40))
    assert len(rows[:, :2].unique(dim=0)) > 8
    assert (rows == 1).float().mean() > 0.6  # it is still the model that speaks
    for runs in rows.unfold(1, 6, 1):
        assert len(runs.unique(dim=0)) == len(runs)


@pytest.mark.parametrize(
    ("family", "shape"), [("llama", (215, 256)), ("gpt2", (60, 256)), ("olmoe", (320, 256))]
)
def test_the_text_is_sized_by_the_model(family, shape):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, num_hidden_layers=1)
        model = transformers.AutoModelForCausalLM.from_config(config)
    layers, stacks, _ = choose(model, marlin_int4())
    assert sampling.text_shape(model, [*layers, *stacks]) == shape


def broken():
    model = language_model("llama")
    model.model.norm.weight.data[0] = torch.inf
    return model


def t5():
    config = transformers.T5Config(vocab_size=50, d_model=64, d_kv=16, d_ff=64, num_layers=1, num_heads=4)
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize(
    ("make", "data", "error", "message"),
    [
        (Tower, "self", ValueError, "a Tower cannot write text"),
        (lambda: language_model("llama").model, "self", ValueError, "a LlamaModel cannot write text"),
        (t5, "self", ValueError, "a T5ForConditionalGeneration cannot write text"),
        (broken, "self", ValueError, "logits are not finite"),
        (Tower, "prose.txt", TypeError, "or tokenized inputs, got the str 'prose.txt'"),
    ],
)
def test_a_refusal_changes_nothing(make, data, error, message):
    model = make()
    before = snapshot(model)
    with pytest.raises(error, match=message):
        quantize_(model, marlin_int4(), calibration=data)
    assert snapshot(model) == before


def test_the_report_points_to_it_where_it_would_help():
    def advises(model, config, data=None):
        return 'calibration="self"' in str(quantize_(model, config, calibration=data))

    assert advises(language_model("llama"), marlin_int4())
    assert not advises(language_model("llama"), marlin_int8())
    assert not advises(language_model("llama"), marlin_int4(), torch.randint(100, (8, 48)))
    assert not advises(Tower(), marlin_int4())
