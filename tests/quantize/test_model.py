import copy
import weakref

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

from qops import MarlinQTensor, marlin_fp8, marlin_int4, marlin_int8, quantize_

SIZES = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 2}


def language_model(family, **options):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        family, vocab_size=100, intermediate_size=96, bos_token_id=0, eos_token_id=1, **SIZES, **options
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def stack(count=3):
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(count)))


def quantized_names(model):
    return {n for n, m in model.named_modules() if isinstance(getattr(m, "weight", None), MarlinQTensor)}


@pytest.mark.parametrize(("family", "count"), [("llama", 21), ("gpt2", 12)])
@torch.no_grad()
def test_a_language_model_matches_its_dequantized_twin(family, count, device):
    model = language_model(family, tie_word_embeddings=True).to(device)
    twin, classes = copy.deepcopy(model), [type(m) for m in model.modules()]
    report = quantize_(model, marlin_int4())
    assert len(report.quantized) == count
    assert set(report.quantized) == quantized_names(model)
    assert [type(m) for m in model.modules()] == classes
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert model.get_memory_footprint() == pytest.approx(report.bytes_after)
    for name in report.quantized:
        w, dense = twin.get_submodule(name).weight, model.get_submodule(name).weight.dequantize()
        assert (dense - w).norm() < 0.11 * w.norm()
        w.copy_(dense)
    ids = torch.randint(100, (2, 9), device=device)
    tolerance = {} if device == "cpu" else {"rtol": 0.02, "atol": 0.02}  # a GPU multiplies in bfloat16
    torch.testing.assert_close(model(ids).logits, twin(ids).logits, **tolerance)


def test_the_report_names_all_that_stays_in_float():
    """Elsewhere, experts silently stay in float.

    https://github.com/bitsandbytes-foundation/bitsandbytes/issues/1849
    """
    model = language_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    report = quantize_(model, marlin_int4())
    matrices = {n.removesuffix(".weight") for n, p in model.named_parameters() if p.ndim > 1}
    assert set(report.quantized) | set(report.skipped) == set(report.sizes) == matrices
    assert (
        report.sizes["model.layers.0.mlp.experts.down_proj"]
        == model.model.layers[0].mlp.experts.down_proj.nbytes
    )
    assert_expected_inline(
        str(report),
        """\
Quantized 18 layers: 548kB -> 138kB
  model.layers.{0-2}.self_attn.q_proj           6.72kB  int4, groups of 64, zero points
  model.layers.{0-2}.self_attn.k_proj           6.72kB  int4, groups of 64, zero points
  model.layers.{0-2}.self_attn.v_proj           6.72kB  int4, groups of 64, zero points
  model.layers.{0-2}.self_attn.o_proj           6.72kB  int4, groups of 64, zero points
  model.layers.{0-2}.mlp.experts.gate_up_proj   26.9kB  int4, groups of 64, zero points
  model.layers.{0-2}.mlp.experts.down_proj      26.9kB  int4, groups of 32, zero points
Left alone:
  model.embed_tokens            25.6kB  an embedding
  model.layers.{0-2}.mlp.gate   3.07kB  a router of experts
  lm_head                       25.6kB  the model's head; a pattern or filter_fn can ask for it
For a better model of the same size, pass calibration="self". It needs no data.""",
    )


@pytest.mark.parametrize(
    ("config", "filter_fn", "taken"),
    [
        (marlin_int4(), None, False),
        ({"*": marlin_int4()}, None, False),
        ({"re:.*": marlin_int4()}, None, False),
        ({"lm_head": marlin_int8(), "*": marlin_int4()}, None, True),
        (marlin_int4(), lambda module, name: isinstance(module, nn.Linear), True),
    ],
)
@pytest.mark.parametrize("tied", [False, True])
def test_the_head_is_taken_only_when_asked_for_and_ties_hold(config, filter_fn, taken, tied):
    model = language_model("llama", tie_word_embeddings=tied)
    report = quantize_(model, config, filter_fn)
    assert isinstance(model.lm_head.weight, MarlinQTensor) == (taken and not (tied and filter_fn))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    if tied and filter_fn:
        assert "tied to model.embed_tokens; a pattern" in report.skipped["lm_head"]


def test_the_first_pattern_that_matches_wins():
    model = nn.ModuleDict({"a": stack(12), "b": stack()})
    report = quantize_(
        model, {"a.1": marlin_fp8(), "b.2": None, r"re:a\.\d\d": marlin_int8(), "b": marlin_int4()}
    )
    types = {name: model.get_submodule(name).weight.scheme.weight_type for name in quantized_names(model)}
    assert types == {"a.1": "fp8", "a.10": "int8", "a.11": "int8", "b.0": "int4", "b.1": "int4"}
    assert report.skipped["b.2"] == "the pattern 'b.2' leaves it out"
    assert report.skipped["a.0"] == "no pattern matches it"


def test_tied_layers_stay_tied():
    model = stack(4)
    model[1].weight, model[3].weight = model[0].weight, model[2].weight
    model.append(model[0])
    report = quantize_(model, marlin_int4(), lambda module, name: name != "3")
    assert set(report.quantized) == {"0", "1", "4"}
    assert model[1].weight is model[0].weight
    assert model[3].weight is model[2].weight
    assert report.bytes_before - report.bytes_after == 64 * 64 * 4 - model[0].weight.nbytes


def test_a_second_call_changes_nothing():
    model = nn.Linear(64, 8)
    assert list(quantize_(model, marlin_int4()).quantized) == [""]
    w = model.weight
    report = quantize_(model, marlin_int8())
    assert model.weight is w
    assert (report.quantized, report.skipped) == ({}, {"": "already quantized"})
    assert report.bytes_before == report.bytes_after


class Masked(nn.Linear):
    def forward(self, x):
        return x @ self.weight.tril().T


class Gated(nn.Linear):
    def forward(self, x, gate=1):
        return x @ self.weight.T * gate


def test_a_subclass_that_only_multiplies_is_quantized():
    model = Gated(8, 8)
    assert quantize_(model, marlin_int4()).quantized
    torch.testing.assert_close(model(torch.eye(8)), model.weight.dequantize().T)


def test_a_head_is_known_outside_transformers():
    model = nn.ModuleDict(
        {"tokens": nn.Embedding(50, 8), "mix": nn.Linear(8, 50), "output": nn.Linear(8, 50)}
    )
    assert list(quantize_(model, marlin_int4()).quantized) == ["mix"]


def test_layers_that_cannot_be_served_are_reported():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    model = nn.Sequential(normed, nn.LazyLinear(8), nn.Conv1d(8, 8, 1), Masked(8, 8))
    report = quantize_(model, marlin_int4(), lambda module, name: True)
    assert not report.quantized
    assert_expected_inline(
        str(report),
        """\
Quantized 0 layers: 896B -> 896B
Left alone:
  0.parametrizations.weight.original0    32.0B  the layer computes its weight from it
  0.parametrizations.weight.original1     256B  the layer computes its weight from it
  1                                      0.00B  it has no weights
  2                                       256B  Conv1d is not a linear layer
  3                                       256B  Masked.forward does more with the weight than multiply by it""",
    )


@pytest.mark.parametrize(
    ("spoil", "config", "kind", "message"),
    [
        (
            lambda m: m[2].weight.data[5].fill_(torch.nan),
            marlin_int4(),
            ValueError,
            "layer '2' is not finite",
        ),
        (lambda m: m[2].double(), marlin_int4(), TypeError, "layer '2' has dtype torch.float64"),
        (id, marlin_int4, TypeError, "expected a config"),
        (id, {"0": marlin_int4(), "1": "int8"}, TypeError, "'1': 'int8'"),
        (id, {"0": marlin_int4(), "q_porj": None}, ValueError, "'q_porj' matches no linear layer"),
        (id, {"re:(": marlin_int4()}, ValueError, "not a regular expression"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(spoil, config, kind, message):
    model = stack()
    spoil(model)
    before = list(model.parameters())
    with pytest.raises(kind, match=message):
        quantize_(model, config)
    assert all(p is q for p, q in zip(model.parameters(), before, strict=True))


def test_each_float_weight_is_freed_before_the_next_is_quantized(monkeypatch):
    model, alive, from_float = stack(), [], MarlinQTensor.from_float
    weights = [weakref.ref(layer.weight) for layer in model]

    def counting(w, config):
        alive.append(sum(ref() is not None for ref in weights))
        return from_float(w, config)

    monkeypatch.setattr(MarlinQTensor, "from_float", counting)
    quantize_(model, marlin_int4())
    assert alive == [3, 2, 1]


def test_it_equals_from_float_and_leaves_no_trace(capsys):
    model = stack(1)
    expected, state = MarlinQTensor.from_float(model[0].weight, marlin_int4()), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        quantize_(model, marlin_int4())
    assert torch.equal(model[0].weight, expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert not model[0].weight.is_inference()
    assert not capsys.readouterr().out


def test_long_work_shows_progress(capsys, monkeypatch):
    monkeypatch.setattr("qops.quantize.model._SECONDS_BEFORE_PROGRESS", 0)
    quantize_(stack(), marlin_int4())
    assert "0/3" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_largest_layer_of_an_8b_model_needs_little_memory():
    model = nn.Linear(4096, 14336, device="cuda", dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    quantize_(model, marlin_int4())
    assert torch.cuda.max_memory_allocated() - before < 2**30
