import copy

import pytest
import torch
from torch import nn

import qops
from qops import marlin_int4, quantize_
from qops.quantize import gptq, outputs, sensitivity
from qops.quantize.batches import read_batches
from qops.quantize.layers import choose
from qops.quantize.shrinkage import shrunk_cholesky
from tests.quantize.test_calibration import K, Tower, same_weights, snapshot
from tests.quantize.test_gptq import CONFIGS, correlated, hessian_of
from tests.quantize.test_model import language_model


def quantized(model, data, config=CONFIGS["int4"], thorough=True):
    model = copy.deepcopy(model)
    quantize_(model, config, calibration=data, thorough=thorough)
    return model


@torch.no_grad()
def error_ratio(model, data, test, config=CONFIGS["int4"], output=lambda y: y):
    """The error of thorough calibration, over that of the usual one."""
    exact = output(model(test)).float()
    ours, usual = ((output(quantized(model, data, config, t)(test)) - exact).norm() for t in (True, False))
    return ours / usual


def measured(model, data):
    return sensitivity.measure(model, read_batches(data), choose(model, marlin_int4())[0])


def narrowed(model):
    """The model, of whose outputs only a few mixtures matter."""
    return nn.Sequential(model, nn.Linear(K, 8, bias=False))


@pytest.mark.parametrize("name", CONFIGS)
def test_every_scheme_gains_on_other_data(name):
    model, config = narrowed(Tower(blocks=2)), {"blocks": CONFIGS[name]}
    assert error_ratio(model, correlated(1024, K).split(512), correlated(256, K), config) < 0.9


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_dtype_gains_from_data_that_is_on_the_cpu(dtype, device):
    model, data = narrowed(Tower(blocks=2)).to(device, dtype), [correlated(1024, K).to(dtype)]
    assert error_ratio(model, data, correlated(256, K).to(device, dtype), {"blocks": marlin_int4()}) < 0.9


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_language_models_gain_and_can_be_saved(family, tmp_path):
    model, ids = language_model(family), torch.randint(2, 100, (48, 48))
    assert error_ratio(model, ids[8:].split(20), ids[:8], output=lambda y: y.logits.log_softmax(-1)) < 1
    assert not quantize_(model, marlin_int4(), calibration=ids, thorough=True).notes
    model.save_pretrained(tmp_path)
    assert same_weights(qops.from_pretrained(tmp_path), model)


def test_a_language_model_inside_another_fills_no_cache():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = language_model("llama", attn_implementation="eager")

        def forward(self, ids, **options):
            return self.inner(ids, **options).logits

    model, ids = Wrapper(), torch.randint(100, (4, 48))
    quantize_(model, marlin_int4(), calibration=[ids, {"ids": ids, "use_cache": True}], thorough=True)
    assert model.inner.config.use_cache


def test_a_mixture_of_experts_calibrates_on_its_own_text():
    model = language_model("mixtral", num_local_experts=4)
    report = quantize_(model, marlin_int4(), calibration="self", thorough=True)
    assert "model.layers.0.mlp.experts.down_proj" in report.quantized
    assert all(scheme.endswith(", calibrated") for scheme in report.quantized.values())
    assert not any("gradients" in note for note in report.notes.values())


@pytest.mark.parametrize("n", [1, 5, 64, 300])  # fewer than the sets, and two bands of which one is padded
def test_each_set_of_outputs_is_rounded_for_the_errors_before_it(n):
    """By elimination in float64: the rows that remain move to where the errors so far cost the least."""
    w, hessian = torch.randn(n, K), outputs.OutputHessian(n)
    hessian.add(correlated(2000, n))
    importance, factor = hessian_of(correlated(1000, K)).shrunk()
    rounded = marlin_int4(32).quantize(w, importance)
    (found,) = outputs.refine([w], [rounded], factor, [hessian])

    expected = torch.empty_like(rounded.codes)
    for band, (order, lower) in enumerate(zip(*shrunk_cholesky(hessian.sums, 2000, 1.5), strict=True)):
        g, rows = lower.double() @ lower.double().T, order + band * len(order)
        errors, size = torch.zeros(len(order), K, dtype=torch.float64), len(order) // 8
        for stop in range(len(order), 0, -size):
            shifts = torch.linalg.solve(g[:stop, :stop], g[:stop, stop:] @ errors[stop:])
            if places := [place for place in range(stop - size, stop) if rows[place] < n]:
                targets = (w[rows[places]] + shifts[places]).float()
                (plain,) = gptq.refine([targets], [rounded.channels(rows[places])], factor)
                errors[places] = w[rows[places]].double() - plain.dequantize()
                expected[rows[places]] = plain.codes
    # A near tie may fall either way in float32, and takes some later codes with it.
    assert (found.codes == expected).float().mean() > 0.98
    assert torch.equal(found.scales, rounded.scales)


def test_the_damping_follows_what_the_other_features_leave_unexplained():
    x = correlated(100_000, 24).double()
    h = x.T @ x
    order, lower = shrunk_cholesky(h.tril().float(), len(x), 2)
    energy = h.diagonal() + h.diagonal().median() * (0.01 + 16 / len(x))
    ridge = energy * (1e-3 + 24 / len(x))
    damped = h + torch.diag(2 / (h + ridge.diag()).inverse().diagonal() + ridge / 10)
    assert torch.equal(order, damped.diagonal().argsort())
    expected = damped[order][:, order] / h.diagonal().max()
    torch.testing.assert_close((lower @ lower.T).double(), expected, rtol=1e-3, atol=1e-5)


def test_the_probes_covariance_is_the_hessian_of_the_divergence():
    logits, (batch,) = torch.tensor([2.0, 0, -1, 1, -torch.inf]), read_batches(torch.ones(1))
    probe, p = sensitivity._probe(logits.expand(100_000, 5), batch, 0, True), logits.softmax(0)
    torch.testing.assert_close(probe.T @ probe / len(probe), p.diag() - p.outer(p), rtol=0, atol=3e-3)


def test_tokens_count_by_their_squared_gradient_over_all_layers_that_take_them():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(K, 8), nn.Linear(K, 8)

        def forward(self, x, first, second):
            return self.a(x).mul_(first), self.b(x) * second

    first, second = torch.rand(2, 200, 1)
    found = measured(Scaled(), [(torch.randn(200, K), first, second)])
    energy = (first**2 + second**2)[:, 0]
    for name in "ab":
        torch.testing.assert_close(found[name].weights(0, 0, 200), energy / energy.mean() + 0.01)
    assert found["a"].weights(0, 0, 199) is None
    assert found["a"].weights(0, 1, 200) is None


def test_rounding_favours_the_tokens_that_matter():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(K, K)

        def forward(self, x):
            return self.layer(x) * (x.norm(dim=1, keepdim=True) < 30)

    data = torch.cat([correlated(1024, K), correlated(1024, K).flip(1) * 30])[torch.randperm(2048)]
    assert error_ratio(Model(), data.split(512), correlated(256, K)) < 0.8


def test_smoothing_carries_over_to_the_outputs_of_its_source(monkeypatch):
    seen, refine = [], outputs.refine
    monkeypatch.setattr(outputs, "refine", lambda *args: seen.append((args[0], args[3])) or refine(*args))
    model, x = nn.Sequential(nn.Linear(K, K), nn.Linear(K, K)), correlated(1024, K)
    model[0].weight.data[5] *= 200
    before = measured(model, [x])["0"].outputs.sums
    quantized(model, [x], qops.qqq_w4a8())
    (w,), (hessian,) = seen[0]
    divisors = (model[0].weight / w)[:, 0].detach()
    assert divisors[5] > 1
    torch.testing.assert_close(hessian.sums, before * divisors * divisors[:, None])


def test_only_one_block_keeps_its_activations():
    def saved(blocks):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            measured(Tower(blocks=blocks), [correlated(256, K)])
        return sum(sizes)

    assert saved(5) - saved(4) == 256 * K


def test_it_is_seeded_and_leaves_no_trace():
    model, data = Tower(blocks=2), [correlated(256, K)]
    state, first = torch.get_rng_state(), quantized(model, data)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(p.grad is None for p in first.parameters())
    torch.manual_seed(1)
    assert same_weights(quantized(model.requires_grad_(False), data), first)
    with torch.inference_mode():
        assert same_weights(quantized(model, data), first)


def test_padding_has_no_effect():
    model, ids = language_model("llama"), torch.randint(100, (8, 48))
    mask = (torch.arange(48) < torch.randint(24, 48, (8, 1))).long()
    batches = ({"input_ids": ids.where(mask == 1, pad), "attention_mask": mask} for pad in (0, 7))
    assert same_weights(*(quantized(model, [batch]) for batch in batches))


@pytest.mark.parametrize(("tokens", "repeats"), [(64, 1), (64, 20), (200, 1), (400, 1)])
def test_little_data_is_no_worse_than_none(tokens, repeats):
    layer = nn.Linear(256, 256)
    for draw, limit in (correlated, 1), (torch.randn, 1.02):  # independent inputs leave nothing to learn
        test, ours = draw(512, 256), quantized(layer, [draw(tokens, 256)] * repeats)
        errors = [
            (each(test) - layer(test)).norm() for each in (ours, quantized(layer, None, thorough=False))
        ]
        assert errors[0] / errors[1] < limit


@pytest.mark.parametrize("power", [-40, 40])
def test_inputs_of_any_size_calibrate_alike(power):
    model, x = nn.Linear(K, 16), correlated(600, K)
    assert same_weights(quantized(model, [x * 2.0**power]), quantized(model, [x]))


def test_layers_that_no_gradient_reaches_are_calibrated_as_usual_and_named():
    model = Tower(lambda block, x: block(x.detach()), blocks=2)
    data = [correlated(256, K)]
    usual = quantized(model, data, thorough=False)
    report = quantize_(model, CONFIGS["int4"], calibration=data, thorough=True)
    note = "gradients reached under 64 of its tokens, so it is calibrated without them"
    assert report.notes == {f"blocks.0.{name}": note for name in ("gate", "up", "down")}
    assert same_weights(model.blocks[0], usual.blocks[0])
    assert not same_weights(model.blocks[1], usual.blocks[1])


def test_a_stop_on_the_way_back_changes_nothing():
    def stop(_):
        raise KeyboardInterrupt

    model = Tower()
    model.blocks[1].register_forward_hook(lambda _, __, y: y.register_hook(stop) and None)
    before = snapshot(model)
    with pytest.raises(KeyboardInterrupt):
        quantize_(model, marlin_int4(), calibration=[correlated(256, K)], thorough=True)
    assert snapshot(model) == before


def test_bad_input_changes_nothing():
    model = Tower(lambda block, x: x + block(x).mul(0).sqrt(), blocks=2)
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"the gradient at layer 'blocks\.0\.gate' is not finite"):
        quantize_(model, marlin_int4(), calibration=[correlated(256, K)], thorough=True)
    with pytest.raises(ValueError, match='thorough=True is a way to calibrate: pass calibration="self"'):
        quantize_(model, marlin_int4(), thorough=True)
    assert snapshot(model) == before
