"""`quantize_` on the stacked experts of transformers' models."""

import copy
import io

import accelerate
import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import qops
from qops.quantize import targets
from qops.quantize.experts.form import Gate
from tests.support.models import IDS
from tests.support.moe import MIXTURES, experts_of, mixture

INT4 = qops.marlin_int4(32, search=False)
LAYOUTS = ["qwen3_moe", "gpt_oss", "llama4_text"]
FIRST, SECOND = (f"model.layers.{i}.mlp.experts" for i in range(2))


@torch.no_grad()
def logits(model, ids=IDS):
    return model(ids).logits


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def is_quantized(module):
    return all(isinstance(w, qops.MarlinQTensor) for w in module.parameters() if w.ndim == 3)


def round_in_place(model):
    """The reference: stock modules, in whose own layout each row of each expert is rounded."""
    for module in experts_of(model):
        is_transposed = getattr(module, "is_transposed", True)
        for w in (w.data for w in module.parameters() if w.ndim == 3):
            for matrix in w.mT if is_transposed else w:
                matrix.copy_(qops.MarlinQTensor.from_float(matrix, INT4).dequantize())
    return model


@pytest.mark.parametrize("family", MIXTURES)
def test_experts_are_quantized_and_compute_what_their_class_does(family):
    model, reference = mixture(family), round_in_place(mixture(family))
    kinds = [type(module) for module in model.modules()]
    assert (logits(model) - logits(reference)).abs().max() > 0.01
    report = qops.quantize_(model, {"experts": INT4})
    assert all(map(is_quantized, experts_of(model))) and len(report.quantized) == 2 * len(experts_of(model))
    assert_close(logits(model), logits(reference))

    model.dequantize()
    assert [type(module) for module in model.modules()] == kinds
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits(model), logits(reference))


@pytest.mark.parametrize("family", MIXTURES)
def test_routers_and_gates_are_all_that_stays_in_float_within_a_block(family):
    skipped = qops.quantize_(mixture(family), INT4).skipped
    left = {name.rpartition(".")[2]: why for name, why in skipped.items() if "layers" in name}
    routers = {leaf for leaf, why in left.items() if why.startswith("a router of experts")}
    assert routers == {"router" if family in LAYOUTS[1:] else "gate"} | {"shared_expert_gate"} & left.keys()
    assert left.keys() - routers <= {"conv1d", "gate_up_proj_bias", "down_proj_bias"}


def test_a_shared_expert_as_wide_as_the_experts_are_many_is_no_router():
    report = qops.quantize_(mixture("qwen3_next", num_experts=32, num_hidden_layers=2), INT4)
    assert "model.layers.0.mlp.shared_expert.up_proj" in report.quantized
    assert report.skipped["model.layers.0.mlp.gate"] == "a router of experts"


@pytest.mark.parametrize("family", LAYOUTS[1:])
def test_copies_pickles_casts_and_state_dicts(family):
    model = mixture(family)
    qops.quantize_(model, {"experts": INT4})
    expected, file = logits(model), io.BytesIO()
    torch.save(model, file)
    with torch.device("meta"):
        empty = mixture(family)
    empty.load_state_dict(model.state_dict(), assign=True)
    empty.model.rotary_emb = model.model.rotary_emb
    twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in *twins, empty:
        assert torch.equal(logits(twin), expected) and all(map(is_quantized, experts_of(twin)))
    for twin in twins:
        assert_close(logits(twin.dequantize()), expected)
    (dense := mixture(family)).load_state_dict(model.state_dict())
    assert_close(logits(dense), expected)
    assert logits(model.to(torch.bfloat16)).dtype == torch.bfloat16


@pytest.mark.parametrize("family", LAYOUTS)
def test_a_dequantized_weight_may_take_its_place(family):
    model = mixture(family)
    qops.quantize_(model, {"experts": INT4})
    expected, module = logits(model), experts_of(model)[0]
    module.gate_up_proj = torch.nn.Parameter(module.gate_up_proj.dequantize())
    assert_close(logits(model), expected)


def test_float_experts_keep_their_implementation_and_quantized_ones_ours():
    model, reference = mixture(), mixture()
    bystander = type(model)(model.config)
    before = model.config._experts_implementation
    qops.quantize_(model, {"layers.0.mlp.experts": INT4})
    round_in_place(reference.model.layers[0])
    assert (
        model.config._experts_implementation
        == experts_of(bystander)[0].config._experts_implementation
        == before
    )
    for implementation in before, "batched_mm", "eager", "qops":
        model.set_experts_implementation(implementation)
        assert_close(logits(model), logits(reference))


def test_patterns_reach_each_parameter():
    configs = {"0.mlp.experts.down_proj": None, "down_proj": qops.marlin_int8(32), "*": INT4}
    report = qops.quantize_(model := mixture(), configs)
    assert (
        report.skipped[f"{FIRST}.gate_up_proj"] == "down_proj stays in float, and experts need both quantized"
    )
    assert report.quantized[f"{SECOND}.gate_up_proj"].startswith("int4")
    assert report.quantized[f"{SECOND}.down_proj"].startswith("int8")
    assert_close(logits(model), logits(copy.deepcopy(model).dequantize()))


@pytest.mark.parametrize(
    ("filter_fn", "why"),
    [
        (lambda _, name: name.endswith("experts"), None),
        (lambda module, _: isinstance(module, torch.nn.Linear), "filter_fn left it out"),
        (lambda module, _: module.in_features > 1, "filter_fn raised AttributeError for Qwen3MoeExperts"),
    ],
)
def test_filters_see_the_module_and_may_be_made_for_linear_layers(filter_fn, why):
    report = qops.quantize_(model := mixture(), INT4, filter_fn)
    assert report.skipped.get(f"{FIRST}.down_proj") == why and is_quantized(experts_of(model)[0]) == (not why)


def test_what_8_bit_activations_mean_for_experts():
    report = qops.quantize_(mixture(), qops.w4a8_fp8(32, search=False))
    assert (
        report.quantized[f"{FIRST}.down_proj"]
        == "int4, groups of 32, float activations (experts take no 8-bit ones)"
    )
    report = qops.quantize_(mixture(), qops.qqq_w4a8(32, search=False))
    assert "no 8-bit activations" in report.skipped[f"{FIRST}.down_proj"]


def _gated(function):
    return type(
        "Odd", (Qwen3MoeExperts,), {"_apply_gate": lambda _, h: function(*h.chunk(2, -1)), "limit": 7}
    )


@pytest.mark.parametrize(
    ("kind", "outcome"),
    [
        (_gated(lambda g, u: F.gelu(g, approximate="tanh") * u), Gate("gelu_tanh")),
        (_gated(lambda g, u: F.gelu(g.float()) * u.float()), Gate("gelu")),
        (_gated(lambda g, u: F.silu(g.clamp(max=7)) * (u.clamp(-7, 7) + 1)), Gate(limit=7, up_offset=1)),
        (_gated(lambda g, u: F.silu(g).clamp(max=7) * u.clamp(-7, 7)), "an activation that"),
        (_gated(lambda g, u: F.silu(g.clamp(max=5000)) * u), "an activation that"),
        (_gated(lambda g, u: F.silu(u) * g), "an activation that"),
        (type("Odd", (Qwen3MoeExperts,), {"forward": lambda self, x, *_: x}), "experts interface"),
        (type("Odd", (Qwen3MoeExperts,), {"has_post_expert_norm": property(bool)}), "a norm after"),
    ],
)
def test_a_module_is_run_only_if_qops_computes_the_same(kind, outcome):
    model = mixture(num_hidden_layers=1)
    module = experts_of(model)[0]
    module.__class__ = kind
    report = qops.quantize_(model, {"experts": INT4})
    if isinstance(outcome, Gate):
        assert module._qops_form.gate == outcome
        assert_close(logits(model), logits(copy.deepcopy(model).dequantize()))
    else:
        assert outcome in report.skipped[f"{FIRST}.down_proj"] and not is_quantized(module)


def test_a_refusal_changes_nothing_and_an_interrupt_leaves_a_model_that_runs(monkeypatch):
    model = mixture("gpt_oss")
    experts_of(model)[1].down_proj.data[2, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=rf"expert 2 of .*{SECOND}\.down_proj.* not finite"):
        qops.quantize_(model, INT4)
    assert not any(isinstance(w, qops.MarlinQTensor) for w in model.parameters())

    def interrupted(stack, *args):
        if stack.name == f"{SECOND}.down_proj":
            raise KeyboardInterrupt
        return whole(stack, *args)

    model, reference, whole = mixture("gpt_oss"), mixture("gpt_oss"), targets.Stack.quantize_whole
    monkeypatch.setattr(targets.Stack, "quantize_whole", interrupted)
    with pytest.raises(KeyboardInterrupt):
        qops.quantize_(model, {"experts": INT4})
    round_in_place(reference.model.layers[0])
    assert_close(logits(model), logits(reference))


@pytest.mark.parametrize("family", LAYOUTS[1:])
def test_an_offloaded_model(family):
    model, reference = mixture(family), round_in_place(mixture(family))
    accelerate.cpu_offload(model.model.layers[0], "cpu")
    qops.quantize_(model, {"experts": INT4})
    assert_close(logits(model), logits(reference))
    assert_close(logits(model.dequantize()), logits(reference))


def tokens(rows, seed=0):
    return torch.randint(3, 96, (rows, 32), generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("family", LAYOUTS[1:])
def test_calibration_brings_a_model_closer(family):
    exact, errors = mixture(family), []
    for block in exact.model.layers:
        block.post_attention_layernorm.weight.data[::8] = 6
    for data in None, [tokens(16)]:
        report = qops.quantize_(model := copy.deepcopy(exact), {"experts": INT4}, calibration=data)
        assert all(map(is_quantized, experts_of(model)))
        errors.append((logits(model, tokens(8, 1)) - logits(exact, tokens(8, 1))).norm(dim=-1).median())
    assert errors[1] < 0.9 * errors[0]
    assert not report.notes and all(text.endswith("calibrated") for text in report.quantized.values())


def test_calibration_gives_each_expert_its_own_tokens():
    """Each expert's tokens span a quarter of the inputs. All tokens together have no direction to favour."""
    exact = experts_of(mixture())[0]
    ids = torch.arange(4).repeat(256)[:, None]
    x = (torch.randn(1024, 1, 16) @ torch.linalg.qr(torch.randn(64, 64))[0].view(4, 16, 64)[ids[:, 0]])[:, 0]
    errors = []
    for routing in ids, ids[torch.randperm(1024)]:
        qops.quantize_(module := copy.deepcopy(exact), INT4, calibration=[(x, routing, torch.ones(1024, 1))])
        misses = (module.gate_up_proj.dequantize() - exact.gate_up_proj)[ids[:, 0]]
        errors.append((misses @ x[:, :, None]).norm())
    assert errors[0] < 0.6 * errors[1]


def test_an_expert_with_too_few_tokens_is_rounded_to_nearest():
    model, nearest = mixture("gpt_oss"), mixture("gpt_oss")
    model.model.layers[0].mlp.router.bias.data[3] = -1e4
    qops.quantize_(nearest, {"experts": INT4})
    with pytest.warns(UserWarning, match="2 of 4 layers could not be calibrated"):
        report = qops.quantize_(model, {"experts": INT4}, calibration=[tokens(16)])
    assert report.notes.keys() == {f"{FIRST}.gate_up_proj", f"{FIRST}.down_proj"}
    assert report.notes[f"{FIRST}.down_proj"].startswith(
        "1 of its 4 experts (3) saw under 64 distinct tokens"
    )
    pairs = zip(*(experts_of(each)[0].gate_up_proj.dequantize() for each in (model, nearest)), strict=True)
    assert [torch.equal(a, b) for a, b in pairs] == [False, False, False, True]


def test_calibration_counts_no_padding_and_takes_experts_that_it_never_reaches():
    model = mixture("llama4_text")
    spare = model.model.layers[1].spare = copy.deepcopy(model.model.layers[0].feed_forward)
    mask = (torch.arange(32) < 2).long().expand(16, -1)
    with pytest.warns(UserWarning, match="could not be calibrated"):
        report = qops.quantize_(model, INT4, calibration=[{"input_ids": tokens(16), "attention_mask": mask}])
    assert report.notes["model.layers.0.feed_forward.experts.down_proj"].startswith("4 of its 4")
    assert "never reached" in report.notes["model.layers.1.spare.experts.down_proj"]
    assert is_quantized(spare.experts)
